// Asks the server what is new, for as long as the page is in view, and draws it.

import { drawLoss, drawTraffic } from "./charts.js";
import { ask, byId, compact, duration, fill, html, percent, whole } from "./dom.js";
import { drawGrid } from "./grid.js";
import { drawPay } from "./pay.js";
import { drawState, stateOf } from "./state.js";
import { drawTimeline } from "./timeline.js";

const NO_ROUNDS = { revision: null, losses: [], rounds: [], peers: [] };
const NOTHING = "–";

let now = null;
let history = NO_ROUNDS;
let state = stateOf(now, true);

const judgedRounds = () => history.rounds.filter((round) => round.verdicts !== null);

// What to say in place of "nothing yet" while the chain shows rounds that we have not got.
const unread = () => (!now?.run || (now.head > 0 && now.judged === 0) ? "Not read yet." : null);

function runTiles() {
  const { run, round, block, head } = now;
  const [last, earlier] = judgedRounds().reverse();
  const [loss, lossBefore] = history.losses.map(([, value]) => value).reverse();
  const left = round.boundary + run.blocks_per_round - block;
  const ends = run.last_round !== null && round.number >= run.last_round;
  const rounds = earlier ? last.round - earlier.round : 1;
  const seconds = rounds * run.blocks_per_round * run.block_seconds;
  const change = loss - lossBefore;
  const steps = last?.outer_steps ? `, in ${Number(last.outer_steps.toFixed(1))} outer steps` : "";
  return [
    ["Last sealed round", whole(head), run.last_round ? `of ${whole(run.last_round)}` : `now at block ${whole(block)}`],
    state.hasCountdown && state.name !== "checking" && !ends
      ? ["Next boundary", duration(left * run.block_seconds), `in ${whole(left)} blocks`]
      : ["Next boundary", NOTHING, ends ? "no round follows" : state.label.toLowerCase()],
    [
      "Held-out loss",
      loss?.toFixed(3) ?? NOTHING,
      Number.isNaN(change) ? "nats a token" : `${change > 0 ? "up" : "down"} ${Math.abs(change).toFixed(3)} in a round`,
    ],
    ["Merged", last ? whole(last.members) : NOTHING, last ? `miners in round ${last.round}${steps}` : "miners"],
    state.name === "live" && last
      ? ["Tokens a second", compact(last.tokens / seconds), `by all, in round ${last.round}`]
      : ["Tokens a second", NOTHING, "by the whole swarm"],
  ];
}

function ownTile({ role, phase, share, tokens_per_second: rate }) {
  const isKnown = state.name !== "closed";
  if (role !== "miner") return ["This validator", isKnown ? phase : NOTHING, "is its phase now"];
  const pace = !isKnown ? "as last seen" : rate === null ? phase : `${compact(rate)} tokens a second`;
  return ["This miner's pay", share === null ? NOTHING : percent(share), pace];
}

function drawTiles() {
  const last = judgedRounds().at(-1);
  const other = ["Tokens merged", last ? compact(last.tokens) : NOTHING, "in the last judged round"];
  const tile = ([name, value, note]) =>
    html("div", {}, html("dt", {}, name), html("dd", { class: "value" }, value), html("dd", { class: "note" }, note));
  fill(byId("tiles"), [...runTiles(), now.node ? ownTile(now.node) : other].map(tile));
}

function drawHeader() {
  const { run, node } = now;
  const who = node && `${node.role}${node.uid === null ? "" : `, UID ${node.uid}`}`;
  const where = run && `${run.repo} · subnet ${run.netuid} on ${run.network}`;
  document.title = run ? `${run.name} · round ${now.head} · swarm-node` : "swarm-node";
  fill(byId("title"), run?.name ?? "swarm-node");
  fill(byId("subtitle"), [where, who].filter(Boolean).join(" · "));
  const disputes = judgedRounds().flatMap(({ round, disputes }) =>
    disputes.slice(0, 1).map((text) => `Round ${round}'s seal is disputed: ${text}`),
  );
  const alerts = [
    node?.trouble && `This node is not ready: ${node.trouble}.`,
    ...disputes.slice(-3),
  ];
  fill(byId("alerts"), alerts.filter(Boolean).map((text) => html("p", { class: "alert" }, text)));
}

function drawNow() {
  drawHeader();
  if (!now.run) return;
  drawTiles();
  drawTimeline(now, state);
  const results = judgedRounds().filter((round) => round.result_bytes !== null);
  if (now.node) drawTraffic(now.traffic, ["sent", "received"], null);
  else drawTraffic(results.map((each) => [each.round, each.result_bytes]), ["results, to each peer"], unread());
}

function drawHistory() {
  drawLoss(history.losses, unread());
  drawPay(history.peers, now?.node?.uid, unread());
  drawGrid(history, now?.node?.uid, unread());
}

async function update() {
  const [before, wasUnread] = [history, unread()];
  let answers = true;
  try {
    const fresh = await ask("api/now");
    const isSameFeed = fresh.run?.id === now?.run?.id && fresh.judged === now?.judged;
    if (fresh.run && (fresh.revision !== history.revision || !isSameFeed)) {
      history = await ask("api/rounds");
    }
    now = fresh;
  } catch {
    history.revision = null; // a restarted server counts its revisions anew
    answers = false;
  }
  state = stateOf(now, answers);
  drawState(state);
  if (history !== before || unread() !== wasUnread) drawHistory();
  if (now) drawNow();
}

async function follow() {
  try {
    if (!document.hidden) await update();
  } finally {
    setTimeout(follow, now?.run?.block_seconds < 3 ? 500 : 1500);
  }
}

let drawnWidth = 0;
new ResizeObserver(([{ contentRect }]) => {
  if (contentRect.width === drawnWidth) return;
  drawnWidth = contentRect.width;
  requestAnimationFrame(() => {
    drawHistory();
    if (now) drawNow();
  });
}).observe(document.body);

byId("search").addEventListener("input", drawHistory);
follow();
