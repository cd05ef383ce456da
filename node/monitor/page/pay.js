// Each UID's share of the pay, largest first. This node's own comes before all.

import { byId, empty, fill, html, percent } from "./dom.js";
import { searched } from "./search.js";

export function drawPay(peers, ownUid, unread) {
  const earning = peers.filter((peer) => peer.share > 0).toSorted((a, b) => b.share - a.share);
  const wanted = searched();
  const shown = (wanted ? peers.filter(wanted) : peers).toSorted(
    (a, b) => (b.uid === ownUid) - (a.uid === ownUid) || b.share - a.share,
  );
  const row = ({ uid, share }) =>
    html(
      "li",
      { class: `weight${uid === ownUid ? " own" : ""}${share ? "" : " unpaid"}` },
      html("span", {}, `UID ${uid}`),
      html("span", { class: "fill", style: { width: `${(100 * share) / earning[0].share}%` } }),
      html("span", {}, share ? percent(share) : "0%"),
    );
  const standing = ({ uid, share }) => {
    if (!share) return `UID ${uid} has no share of the pay.`;
    const place = 1 + earning.filter((other) => other.share > share).length;
    return `UID ${uid} has ${percent(share)} of the pay: place ${place} of ${earning.length}.`;
  };
  const nothing = earning.length ? "No UID matches." : (unread ?? "Nobody has earned yet.");
  byId("weights").classList.toggle("many", shown.length > 8);
  fill(byId("weights"), earning.length && shown.length ? shown.map(row) : empty(nothing, "li"));
  const hint = peers.length > 8 ? "; search below" : "";
  fill(byId("weights-note"), peers.length ? `${earning.length} of ${peers.length} UIDs earn${hint}` : "");
  fill(byId("found"), wanted && shown.length === 1 ? standing(shown[0]) : "");
}
