// Who has what, largest first: a host's guests by name, or else UIDs, with this node's own on top.
// A private run shows each one's share of the work so far, and a subnet its share of the pay.

import { byId, compact, counted, empty, fill, html, percent, withCode } from "./dom.js";
import { nameOf, searched } from "./people.js";

const MOST_ROWS = 256;
const STATES = { invited: "has not joined", expired: "invitation expired", revoked: "revoked", joined: "joined" };

const doing = (guest, state) => (state.isKnown && guest.activity) || STATES[guest.state];

function row(each, { most, ownUid, state, unit }) {
  const { uid, share, tokens } = each;
  const status = each.state && doing(each, state);
  const bar = html("span", { class: "fill", style: { width: percent(share ? share / most : 0) } });
  return html(
    "li",
    { class: `share${!each.state && uid === ownUid ? " own" : ""}${share ? "" : " none"}` },
    html("span", { class: "who", title: uid === null ? each.name : `UID ${uid}` }, nameOf(each)),
    status ? html("span", { class: "doing", "data-doing": status }, status) : null,
    html("span", { class: "bar" }, bar),
    status ? html("span", { class: "figure" }, tokens ? `${compact(tokens)} ${unit}s` : "") : null,
    html("span", { class: "figure" }, share ? percent(share) : share === null ? "" : "0%"),
  );
}

function standing(each, all, { state, of }) {
  const who = each.state ? `${each.name} (${doing(each, state)})` : nameOf(each);
  if (each.state === "invited") return `${each.name} is invited, and has not joined.`;
  if (!each.share) return `${who} has no share of ${of}.`;
  const place = 1 + all.filter((other) => other.share > each.share).length;
  return `${who} has ${percent(each.share)} of ${of}: place ${place} of ${all.filter(({ share }) => share).length}.`;
}

function heading({ guests, run }, all) {
  if (guests) {
    const count = (wanted) => guests.filter(({ state }) => state === wanted).length;
    const waiting = count("invited") ? `, ${count("invited")} yet to join` : "";
    return ["Members", "and their shares of the work", `${count("joined")} joined${waiting}`];
  }
  const some = all.filter(({ share }) => share).length;
  if (run?.is_private) return ["Members", "and their shares of the work", ""];
  const note = all.length ? `${some} of ${counted(all.length, "UID")} earn${all.length > 8 ? "; search below" : ""}` : "";
  return run ? ["Pay", "the chain's weights", note] : ["Shares", "", ""];
}

export function drawShares(now, peers, state, unread) {
  const { guests, run } = now;
  const [all, wanted, ownUid] = [guests ?? peers, searched(), guests ? undefined : now.node?.uid];
  const most = Math.max(0, ...all.map(({ share }) => share));
  const shown = (wanted ? all.filter(wanted) : all).toSorted(
    (a, b) => (b.uid === ownUid) - (a.uid === ownUid) || b.share - a.share,
  );
  const context = { most, ownUid, state, unit: run?.unit ?? "token", of: run?.is_private ? "the work" : "the pay" };
  const [title, subtitle, note] = heading(now, all);
  const none = guests
    ? withCode("Nobody is invited yet. Run `node invite NAME`, and send the line that it prints.")
    : (unread ?? (run.is_private ? "No work is merged yet." : "Nobody has earned yet."));
  const hasAny = guests ? all.length : most;
  const rows = hasAny ? shown.slice(0, MOST_ROWS).map((each) => row(each, context)) : [];
  byId("shares").classList.toggle("guests", Boolean(guests));
  fill(byId("shares-title"), title, " ", html("small", {}, subtitle));
  fill(byId("shares-note"), note);
  fill(byId("shares"), rows.length ? rows : empty(hasAny ? "Nobody matches the search." : none, "li"));
  fill(byId("found"), wanted && shown.length === 1 ? standing(shown[0], all, context) : "");
}
