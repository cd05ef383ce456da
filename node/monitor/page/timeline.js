// The round under way, from its boundary to the next: the run's schedule, and this node's phases.

import { byId, duration, fill, html, whole } from "./dom.js";

function schedule({ round, run }, end) {
  if (round.number === 0) return [{ name: "Train for round 1", start: round.boundary, end }];
  const slots = round.slots.map((slot, rank) => ({
    ...slot,
    name: `${rank ? "Standby" : "Close and seal"}${slot.uid === null ? "" : ` (UID ${slot.uid})`}`,
  }));
  const rest = round.number === run.last_round ? "End" : "Train on";
  return [
    { name: "Announce", start: round.boundary, end: round.close },
    ...slots,
    { name: rest, start: slots.at(-1).end, end },
  ];
}

function outcome({ round, block, head }) {
  if (round.number === 0) return block < round.boundary ? "the run has not started" : "training";
  if (head >= round.number) return "sealed and anchored";
  if (block >= round.slots.at(-1).end) return "skipped, which changes no score";
  return block < round.close ? "manifests are open" : "waiting for the seal";
}

export function drawTimeline(now, { hasCountdown, label }) {
  const { round, block, run } = now;
  const end = round.boundary + run.blocks_per_round;
  const place = (at) =>
    (100 * (Math.min(Math.max(at, round.boundary), end) - round.boundary)) / run.blocks_per_round;
  const span = ({ name, start, end }) => {
    const state = block < start ? "future" : block < end ? "current" : "past";
    const style = { left: `${place(start)}%`, width: `${place(end) - place(start)}%` };
    return html("div", { class: `span ${state}`, title: name, style }, html("span", {}, name));
  };
  const lane = (name, spans) => [
    html("span", { class: "lane-name" }, name),
    html(
      "div",
      { class: "lane" },
      spans.filter((each) => each.end > each.start).map(span),
      html("div", { class: "cursor", style: { left: `${place(block)}%` } }),
    ),
  ];
  const phases = round.phases.map((phase, n) => {
    const next = round.phases[n + 1];
    const seconds = next ? next.seconds - phase.seconds : null;
    return { name: phase.name, start: phase.block, end: next?.block ?? block + 0.01, seconds };
  });
  const timing = ({ name, seconds }) =>
    html("li", {}, html("b", {}, name), seconds === null ? "" : ` ${duration(seconds)}`);
  const ends = [`block ${whole(round.boundary)}`, `block ${whole(end)}`];

  fill(byId("timeline-title"), hasCountdown ? `Round ${round.number}` : "Timeline");
  fill(byId("timeline-note"), hasCountdown ? outcome(now) : label.toLowerCase());
  fill(
    byId("timeline"),
    !hasCountdown
      ? []
      : [
          ...lane("Schedule", schedule(now, end)),
          ...(now.node ? lane("This node", phases) : []),
          html("div", { class: "axis" }, ends.map((text) => html("span", {}, text))),
          now.node && html("ul", { class: "phases" }, phases.length ? phases.map(timing) : "\u00a0"),
        ],
  );
}
