// The panel with one verdict in full, and its reason.

import { ask, byId, facts, fill, html, percent, whole, withCode } from "./dom.js";
import { nameOf } from "./people.js";

export const STATUSES = { S: "SUCCESS", F: "FAIL", N: "NON_PARTICIPATING", A: "NOT_ALIVE" };
const PATIENCE_SECONDS = 5;

let shown = null; // the round, the peer and the run, and whether asking for its verdict has failed

const OUTCOMES = { passed: "Passed", inconclusive: "Showed nothing", failed: "Failed" };

function vesting({ waiting, unvested, vested, barred }) {
  const held = Object.values(waiting).reduce((sum, tokens) => sum + tokens, 0);
  const parts = [
    held && `${whole(held)} tokens wait for a replay`,
    `${whole(unvested)} tokens vesting, ${whole(vested)} vested`,
    barred && `barred for ${whole(barred)} more rounds`,
  ];
  return parts.filter(Boolean).join("; ");
}

function describe({ verdict, share, audit, account, advice, round }, run) {
  const letter = Object.keys(STATUSES).find((key) => STATUSES[key] === verdict.status);
  const rows = facts({
    "To change": advice && withCode(advice),
    Merged: verdict.merged && `${whole(verdict.tokens)} ${run.unit}s`,
    Pay: !run.is_private && `${percent(share)} of the chain's weights`,
    Account: !run.is_private && account && vesting(account),
    Audit: audit && `${OUTCOMES[audit.outcome]}: ${audit.reason}`,
    Hotkey: html("code", {}, verdict.hotkey),
    More: html("code", {}, `node explain ${verdict.uid} --round ${round}`),
  });
  return [
    html("p", { class: "status" }, html("span", { class: `mark ${letter}` }), verdict.status),
    html("p", { class: "reason" }, verdict.reason),
    html("dl", { class: "facts" }, rows),
  ];
}

async function load() {
  const asked = Object.assign(shown, { hasFailed: false });
  const found = await ask(`api/rounds/${asked.round}/${asked.peer.uid}`, PATIENCE_SECONDS).catch(() => null);
  if (shown !== asked) return;
  asked.hasFailed = !found;
  // The UID may have been another's in that round.
  if (found) fill(byId("detail-title"), `${nameOf(found.verdict)}, round ${asked.round}`);
  fill(byId("verdict"), found ? describe(found, asked.run) : html("p", {}, "This verdict cannot be read now."));
}

// The last peer's verdict goes at once, however long the next one takes.
export async function showDetail(round, peer, run) {
  if (shown?.round === round && shown.peer.uid === peer.uid) return;
  shown = { round, peer, run };
  fill(byId("detail-title"), `${nameOf(peer)}, round ${round}`);
  fill(byId("verdict"), html("p", {}, "Reading…"));
  byId("detail").hidden = false;
  await load();
}

export function retryDetail() {
  if (shown?.hasFailed) load();
}

export function hideDetail() {
  shown = null;
  byId("detail").hidden = true;
}

// The panel lies over the page, which gets as much room at its end.
new ResizeObserver(() => {
  document.documentElement.style.setProperty("--panel", `${byId("detail").offsetHeight}px`);
}).observe(byId("detail"));
