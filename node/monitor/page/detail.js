// One verdict in full, with its reason.

import { ask, byId, fill, html, percent, whole } from "./dom.js";

export const STATUSES = { S: "SUCCESS", F: "FAIL", N: "NON_PARTICIPATING", A: "NOT_ALIVE" };

let wanted = null;

// Commands and flags stay on one line, in the type in which they are typed.
const withCode = (text) =>
  text
    .split(/(`[^`]+`|--[a-z-]+)/)
    .map((piece, n) => (n % 2 ? html("code", { class: "typed" }, piece.replaceAll("`", "")) : piece));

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

function describe({ verdict, share, audit, account, advice, round }) {
  const letter = Object.keys(STATUSES).find((key) => STATUSES[key] === verdict.status);
  const facts = {
    "To change": advice && withCode(advice),
    Tokens: verdict.merged && whole(verdict.tokens),
    Pay: `${percent(share)} of the chain's weights`,
    Account: account && vesting(account),
    Audit: audit && `${OUTCOMES[audit.outcome]}: ${audit.reason}`,
    Hotkey: html("code", {}, verdict.hotkey),
    More: html("code", {}, `node explain ${verdict.uid} --round ${round}`),
  };
  const rows = Object.entries(facts).filter(([, fact]) => fact);
  return [
    html("p", { class: "status" }, html("span", { class: `mark ${letter}` }), verdict.status),
    html("p", { class: "reason" }, verdict.reason),
    html("dl", {}, rows.flatMap(([name, fact]) => [html("dt", {}, name), html("dd", {}, fact)])),
  ];
}

export async function showDetail(round, uid, onClose) {
  const path = (wanted = `api/rounds/${round}/${uid}`);
  const body = await ask(path).then(describe, () => html("p", {}, "This verdict cannot be read now."));
  if (wanted !== path) return;
  const close = html("button", { type: "button" }, "Close");
  close.addEventListener("click", onClose);
  const title = html("h2", {}, `UID ${uid}, round ${round}`);
  fill(byId("detail"), html("div", { class: "heading" }, title, close), body);
  byId("detail").hidden = false;
}

export function hideDetail() {
  wanted = null;
  byId("detail").hidden = true;
}
