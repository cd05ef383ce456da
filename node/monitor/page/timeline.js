// The round under way, from its boundary to the next: the run's schedule, and this node's phases.

import { byId, duration, fill, html, whole } from "./dom.js";

function schedule({ round, run }, end) {
  if (round.number === 0) return [{ name: "Train for round 1", start: round.boundary, end }];
  // The first slot begins at the boundary, for a coordinator to whom all have announced early.
  const slots = round.slots.map(({ uid, start, end }, rank) => ({
    name: `${rank ? "Standby" : "Close and seal"}${uid === null || round.slots.length === 1 ? "" : ` (UID ${uid})`}`,
    start: Math.max(start, round.close),
    end,
  }));
  const rest = round.number === run.last_round ? "End" : "Train on";
  return [
    { name: "Announce", start: round.boundary, end: round.close },
    ...slots,
    { name: rest, start: slots.at(-1).end, end },
  ].filter(({ start, end }) => end > start);
}

function outcome({ round, block, head }) {
  if (round.number === 0) return block < round.boundary ? "the run has not started" : "training";
  if (head >= round.number) return "sealed; syncs go on";
  if (block >= round.slots.at(-1).end) return "skipped; its syncs go into the next seal";
  return block < round.close ? "miners announce their work" : "waiting for the seal";
}

function ownPhases({ round: { phases }, block }) {
  return phases.map(({ name, block: start, seconds }, n) => {
    const next = phases[n + 1];
    return { name, start, end: next?.block ?? block + 0.01, seconds: next ? next.seconds - seconds : null };
  });
}

export function drawTimeline(now, { hasCountdown }) {
  byId("round").hidden = !hasCountdown;
  if (!hasCountdown) return;
  const { round, block, run } = now;
  const end = round.boundary + run.blocks_per_round;
  const place = (at) =>
    (100 * (Math.min(Math.max(at, round.boundary), end) - round.boundary)) / run.blocks_per_round;
  const when = ({ start, end }) => (block < start ? "future" : block < end ? "current" : "past");
  const span = (each) => {
    const style = { left: `${place(each.start)}%`, width: `${place(each.end) - place(each.start)}%` };
    return html("div", { class: `span ${when(each)}`, title: each.name, style }, html("span", {}, each.name));
  };
  // A short phase has no room for its name in the lane, so all are listed below it too.
  const listed = (each) =>
    html("li", { class: when(each) }, html("b", {}, each.name), each.seconds === null ? "" : ` ${duration(each.seconds)}`);
  const lane = (name, spans) => [
    html("span", { class: "lane-name" }, name),
    html(
      "div",
      { class: "lane" },
      spans.filter((each) => each.end > each.start).map(span),
      html("div", { class: "cursor", style: { left: `${place(block)}%` } }),
    ),
    html("ul", { class: "phases" }, spans.length ? spans.map(listed) : html("li", {}, now.node.phase)),
  ];
  const planned = schedule(now, end).map((each) => ({ ...each, seconds: (each.end - each.start) * run.block_seconds }));

  fill(byId("timeline-title"), `Round ${whole(round.number)} `, html("small", {}, `block ${whole(block)}`));
  fill(byId("timeline-note"), outcome(now));
  fill(byId("timeline"), lane("Schedule", planned), now.node ? lane("This node", ownPhases(now)) : []);
}
