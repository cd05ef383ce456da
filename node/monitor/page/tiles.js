// The figures at the top. Each says which round it is from, and a rate shows only while it holds.

import { NOTHING, byId, compact, counted, duration, fill, html, percent, rounded, whole } from "./dom.js";

function roundTile({ run, head }) {
  const planned = run.last_round ?? (head <= run.schedule_end ? run.schedule_end : null);
  const total = planned === null ? "" : ` of ${whole(planned)}`;
  const estimate = run.is_end_estimated ? "the total is an estimate" : "";
  const end = run.last_round !== null ? estimate : planned ? "as scheduled; it may go on" : "no end is set";
  const skipped = run.skipped ? `${whole(run.skipped)} skipped` : "";
  return ["Last sealed round", `${whole(head)}${total}`, [skipped, end].filter(Boolean).join("; ") || "none skipped"];
}

function boundaryTile({ run, round, block }, state) {
  const left = round.boundary + run.blocks_per_round - block;
  if (run.last_round !== null && round.number >= run.last_round) return ["Next boundary", NOTHING, "no round follows"];
  if (!state.hasCountdown || state.name === "checking") return ["Next boundary", NOTHING, state.label.toLowerCase()];
  return ["Next boundary", duration(left * run.block_seconds), `in ${counted(left, "block")}`];
}

function lossTile(losses, last) {
  if (!losses.length) return ["Held-out loss", NOTHING, "not measured yet"];
  const [[round, loss], earlier] = losses.slice(-2).reverse();
  const change = earlier && `${loss > earlier[1] ? "up" : "down"} ${Math.abs(loss - earlier[1]).toFixed(3)}`;
  const note = last?.round > round ? "; none measured since" : earlier ? `, ${change} since round ${earlier[0]}` : "";
  return ["Held-out loss", loss.toFixed(3), `in round ${round}${note}`];
}

function stepsTile(last) {
  if (!last) return ["Outer steps", NOTHING, "no round is judged yet"];
  const steps = last.outer_steps === null ? NOTHING : rounded(last.outer_steps);
  return ["Outer steps", steps, `in round ${last.round}, by ${counted(last.members, "miner")}`];
}

function rateTile({ run, rates }, state) {
  const name = run.unit === "step" ? "Steps a second" : "Tokens a second";
  if (state.name !== "live" || !rates) return [name, NOTHING, "by all"];
  return [name, compact(rates.tokens_per_second), `by all, in round ${rates.round}`];
}

function ownTile({ run, node }, state, last) {
  if (node?.role !== "miner") {
    const name = run.unit === "step" ? "Steps merged" : "Tokens merged";
    return [name, last ? compact(last.tokens) : NOTHING, last ? `in round ${last.round}` : "in a round"];
  }
  const rate = state.hasCountdown ? node.tokens_per_second : null;
  const pace = rate === null ? (state.hasCountdown ? node.phase : state.label.toLowerCase()) : `${run.unit}s a second`;
  if (run.is_private) return ["This member", rate === null ? NOTHING : compact(rate), pace];
  const pay = node.share === null ? NOTHING : percent(node.share);
  return ["This miner's pay", pay, rate === null ? pace : `${compact(rate)} ${pace}`];
}

// `last` is the last judged round.
export function drawTiles(now, state, losses, last) {
  const tiles = [
    roundTile(now),
    boundaryTile(now, state),
    lossTile(losses, last),
    stepsTile(last),
    rateTile(now, state),
    ownTile(now, state, last),
  ];
  const tile = ([name, value, note]) =>
    html("div", {}, html("dt", {}, name), html("dd", { class: "value" }, value), html("dd", { class: "note" }, note));
  fill(byId("tiles"), tiles.map(tile));
  byId("tiles").hidden = false;
}
