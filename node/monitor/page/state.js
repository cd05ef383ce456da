// Whether what the page shows is happening now. If not, a banner that stays in view says why.

import { byId, fill, withCode } from "./dom.js";

const LABELS = {
  live: "Live",
  checking: "Waiting for a block",
  starting: "Starting",
  waiting: "Waiting for a member",
  stalled: "Stalled",
  stopped: "Stopped",
  ended: "Ended",
  disconnected: "Disconnected",
  outdated: "Out of date",
  closed: "Not connected",
};
const COUNTING = ["live", "checking", "stalled", "outdated"];
const UNKNOWN = ["starting", "disconnected", "closed"];
const CALM = ["checking", "starting", "waiting", "ended"];
const CLOSED =
  "This page's server does not answer, so nothing here is current. The page goes on when it is " +
  "back. If its node or demo has ended, run `node dashboard` to see the run again.";

function find(now, answers) {
  // A run that is over, like a demo, is meant to take its server with it.
  if (!answers) return { name: "closed", text: CLOSED, isCalm: now?.state?.name === "ended" || now?.run?.network === "devnet" };
  if (!now?.run) return { name: "starting", text: "" };
  const { name, text } = now.state;
  if (name === "stopped" && !now.node) return { name, text, isCalm: true };
  if (!now.problem || name === "disconnected") return now.state;
  const problem = `The verdicts, shares and loss may be out of date: ${now.problem}`;
  return text ? { name, text: `${text} ${problem}` } : { name: "outdated", text: problem };
}

export function stateOf(now, answers) {
  const { name, text, isCalm = CALM.includes(name) } = find(now, answers);
  return {
    name,
    text,
    label: LABELS[name],
    tone: name === "live" ? "live" : isCalm ? "calm" : "warning",
    hasCountdown: COUNTING.includes(name),
    isKnown: !UNKNOWN.includes(name),
  };
}

export function drawState({ label, text, tone }) {
  byId("link").dataset.tone = byId("state").dataset.tone = tone;
  fill(byId("link"), label);
  fill(byId("state"), withCode(text));
  byId("state").hidden = !text;
}
