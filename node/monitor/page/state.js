// Whether what the page shows is happening now. If not, a banner that stays in view says why.

import { byId, fill } from "./dom.js";

const LABELS = {
  live: "Live",
  checking: "Waiting for a block",
  starting: "Starting",
  stalled: "Stalled",
  stopped: "Stopped",
  ended: "Ended",
  disconnected: "Disconnected",
  outdated: "Out of date",
  closed: "Not connected",
};
const COUNTING = ["live", "checking", "stalled", "outdated"];
const CLOSED =
  "This page's server does not answer, so nothing here is current. If its node or demo has " +
  "ended, run “node dashboard” to see the run again.";

function find(now, answers) {
  if (!answers) return { name: "closed", text: CLOSED };
  if (!now?.run) return { name: "starting", text: "" };
  const { name, text } = now.state;
  if (!now.problem || name === "disconnected") return now.state;
  const problem = `The verdicts, pay and loss may be out of date: ${now.problem}`;
  return text ? { name, text: `${text} ${problem}` } : { name: "outdated", text: problem };
}

export function stateOf(now, answers) {
  const state = find(now, answers);
  return { ...state, label: LABELS[state.name], hasCountdown: COUNTING.includes(state.name) };
}

export function drawState({ name, label, text }) {
  byId("link").dataset.state = byId("state").dataset.state = name;
  fill(byId("link"), label);
  fill(byId("state"), text);
  byId("state").hidden = !text;
}
