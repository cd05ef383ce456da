// Peers by rounds. Many peers are dealt into tables side by side, so that 256 fit on a screen or two.
// The chosen square, the search and the filter are in the page's address, and outlast a reload.

import { STATUSES, hideDetail, showDetail } from "./detail.js";
import { byId, empty, fill, html, whole } from "./dom.js";
import { givenName, nameOf, searched } from "./people.js";

const ROOMY_ROWS = 24;
const ROWS_AT_ONCE = 256;
const TABLE_WIDTH = 240;
const WORDS_WIDTH = 520;
const SIZES = { finger: { cell: 40, gap: 4 }, roomy: { cell: 26, gap: 4 }, dense: { cell: 13, gap: 3 } };
const FINGERS = matchMedia("(pointer: coarse), (max-width: 640px)");
const FILTERS = { all: /^/, alive: /[SFN]/, failed: /F/ };
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

const view = { rounds: [], peers: [], now: null, unread: null, until: null, rows: ROWS_AT_ONCE, shown: null };
let cursor = null; // the square that was chosen last
let isOpen = false; // whether its verdict is wanted

function measure(peers) {
  const width = byId("grid").clientWidth;
  const fit = Math.floor(width / (FINGERS.matches ? 2 * TABLE_WIDTH : TABLE_WIDTH));
  const tables = Math.max(Math.min(Math.ceil(peers.length / ROOMY_ROWS), fit), 1);
  const worded = tables === 1 && width > 800;
  const { cell, gap } = SIZES[FINGERS.matches ? "finger" : tables === 1 ? "roomy" : "dense"];
  const label = peers.some(givenName) ? 76 : 32;
  const room = (width - 16 * (tables - 1)) / tables - label - 2 * gap - (worded ? WORDS_WIDTH : 0);
  return { tables, worded, cell, gap, label, columns: Math.max(Math.floor(room / (cell + gap)), 1) };
}

function matching() {
  const [wanted, filter] = [searched() ?? (() => true), FILTERS[byId("filter").value]];
  const letters = (uid) => view.rounds.map((round) => round.verdicts?.[uid] ?? "").join("");
  return view.peers.filter((peer) => wanted(peer) && filter.test(letters(peer.uid)));
}

function mark({ round, verdicts }, peer) {
  if (verdicts === null) return html("span", { class: "mark skipped", title: "no verdicts" });
  const letter = verdicts[peer.uid];
  if (!STATUSES[letter]) return html("span", { class: "mark" });
  const label = `${nameOf(peer)}, round ${round}: ${STATUSES[letter]}`;
  const where = { "data-round": round, "data-uid": peer.uid };
  return html("button", { class: `mark ${letter}`, title: label, tabindex: -1, ...where });
}

function table(peers, rounds, { worded, cell, gap }) {
  const every = Math.ceil((7 * String(rounds.at(-1).round).length + 8) / (cell + gap));
  const label = ({ round }, n) => ((rounds.length - 1 - n) % every ? "" : round);
  const head = html(
    "tr",
    {},
    html("th", { scope: "col" }, peers.some(givenName) ? "" : "UID"),
    worded && html("td", { class: "hotkey" }),
    rounds.map((each, n) => html("th", { scope: "col" }, html("span", {}, label(each, n)))),
    worded && html("td", { class: "why" }),
  );
  const row = (peer) =>
    html(
      "tr",
      peer.uid === view.now.node?.uid ? { class: "own" } : {},
      html("th", { scope: "row", title: `${nameOf(peer)}: ${peer.hotkey}` }, givenName(peer) ?? peer.uid),
      worded && html("td", { class: "hotkey mono" }, givenName(peer) ? `UID ${peer.uid}` : `${peer.hotkey.slice(0, 8)}…`),
      rounds.map((round) => html("td", {}, mark(round, peer))),
      worded && html("td", { class: "why" }, view.until === null ? peer.reason : ""),
    );
  const body = html("tbody", {}, peers.map(row));
  return html("table", worded ? { class: "roomy" } : {}, html("thead", {}, head), body);
}

function drawLegend() {
  const last = view.rounds.findLast((round) => round.verdicts)?.verdicts ?? "";
  const entry = (kind, ...words) => html("li", {}, html("span", { class: `mark ${kind}` }), ...words);
  const counted = ([letter, name]) => entry(letter, name, html("b", {}, last.split(letter).length - 1));
  const skipped = view.rounds.some((round) => round.verdicts === null);
  fill(byId("legend"), Object.entries(STATUSES).map(counted), skipped && entry("skipped", "skipped"));
}

function drawControls({ peers, rounds }, found) {
  // A button that is `disabled` would lose the focus.
  byId("earlier").ariaDisabled = String(!rounds.length || rounds[0] === view.rounds[0]);
  byId("later").ariaDisabled = String(rounds.at(-1) === view.rounds.at(-1));
  byId("more").hidden = found.length === peers.length;
  fill(byId("more"), `Show more: these are ${whole(peers.length)} of ${whole(found.length)}`);
  const span = rounds.length > 1 ? `Rounds ${rounds[0].round} to ${rounds.at(-1).round}. ` : "";
  fill(byId("grid-note"), peers.length && rounds.length ? `${span}Choose a square for its reason.` : "");
}

function drawTables({ peers, rounds }, layout) {
  const grid = byId("grid");
  const limits = [searched() && "the search", byId("filter").value !== "all" && "the filter"].filter(Boolean);
  if (!view.peers.length) return fill(grid, empty(view.unread ?? "No round has been judged yet."));
  if (!peers.length) return fill(grid, empty(`No verdict matches ${limits.join(" and ")}.`));
  const length = Math.ceil(peers.length / layout.tables);
  const dealt = Array.from({ length: layout.tables }, (_, n) => peers.slice(n * length, (n + 1) * length));
  for (const size of ["cell", "gap", "label"]) grid.style.setProperty(`--${size}`, `${layout[size]}px`);
  grid.replaceChildren(...dealt.filter((some) => some.length).map((some) => table(some, rounds, layout)));
}

function redraw() {
  const [found, hadFocus] = [matching(), byId("grid").contains(document.activeElement)];
  const peers = found.slice(0, view.rows);
  const layout = measure(peers);
  const before = view.rounds.filter(({ round }) => round <= (view.until ?? Infinity)).length;
  const rounds = view.rounds.slice(Math.max(before - layout.columns, 0)).slice(0, layout.columns);
  view.shown = { peers, rounds };
  drawLegend();
  drawControls(view.shown, found);
  drawTables(view.shown, layout);
  followChoice(found);
  const entrance = highlight();
  if (hadFocus) entrance?.focus({ preventScroll: true });
}

// The panel never shows a peer that the grid does not. It passes to the only one that is left.
function followChoice(found) {
  const judged = ({ uid }) => view.rounds.filter(({ verdicts }) => STATUSES[verdicts?.[uid]]).map(({ round }) => round);
  const peer = isOpen && (found.length === 1 ? found[0] : found.find(({ uid }) => uid === cursor.uid));
  const rounds = peer ? judged(peer) : [];
  if (!rounds.length) return hideDetail();
  cursor = { uid: peer.uid, round: rounds.includes(cursor.round) ? cursor.round : rounds.at(-1) };
  return showDetail(cursor.round, peer, view.now.run);
}

const square = (place) =>
  place && byId("grid").querySelector(`[data-round="${place.round}"][data-uid="${place.uid}"]`);
const placeOf = ({ uid, round }) => ({ round: Number(round), uid: Number(uid) });

// One square is in the tab order, and the arrow keys lead from it to the rest.
function highlight() {
  for (const old of byId("grid").querySelectorAll('[tabindex="0"]')) {
    old.tabIndex = -1;
    old.classList.remove("chosen");
  }
  // A new round may have pushed the cursor's out of the grid; it then stays in its row.
  const inRow = cursor && byId("grid").querySelector(`[data-uid="${cursor.uid}"]`);
  const entrance = square(cursor) ?? inRow ?? byId("grid").querySelector("button");
  if (isOpen) square(cursor)?.classList.add("chosen");
  if (entrance) entrance.tabIndex = 0;
  return entrance;
}

async function choose(place) {
  [cursor, isOpen] = [place, true];
  remember();
  const reading = followChoice(view.shown.peers);
  highlight().focus({ preventScroll: true });
  await reading;
  if (isOpen) reveal();
}

// Scrolls until the chosen square is clear of the banner above and the verdict below.
function reveal() {
  const { style } = document.documentElement;
  style.setProperty("--panel", `${byId("detail").offsetHeight}px`);
  style.scrollPaddingTop = `${byId("state").offsetHeight + 16}px`;
  square(cursor)?.scrollIntoView({ block: "nearest" });
}

function close() {
  isOpen = false;
  remember();
  hideDetail();
  highlight()?.focus();
}

function move(from, [down, right]) {
  const { peers, rounds } = view.shown;
  let row = peers.findIndex(({ uid }) => uid === from.uid);
  let column = rounds.findIndex(({ round }) => round === from.round);
  while (peers[(row += down)] && rounds[(column += right)]) {
    const place = { uid: peers[row].uid, round: rounds[column].round };
    if (square(place)) return choose(place);
  }
}

function turnPage({ target }, direction) {
  if (target.ariaDisabled === "true") return;
  const until = view.shown.rounds.at(-1).round + direction * view.shown.rounds.length;
  view.until = until >= view.rounds.at(-1).round ? null : until;
  redraw();
}

function remember() {
  const [search, filter] = [byId("search").value, byId("filter").value];
  const kept = new URLSearchParams({ ...(isOpen && cursor), ...(search && { search }), ...(filter !== "all" && { filter }) });
  history.replaceState(null, "", String(kept) ? `#${kept}` : location.pathname);
}

function recall() {
  const kept = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  byId("search").value = kept.search ?? "";
  byId("filter").value = Object.hasOwn(FILTERS, kept.filter) ? kept.filter : "all";
  if (/^\d+ \d+$/.test(`${kept.uid} ${kept.round}`)) [cursor, isOpen] = [placeOf(kept), true];
}

function narrow() {
  redraw();
  remember();
}

export function drawGrid({ rounds, peers }, now, unread) {
  const isFirst = !view.peers.length && peers.length;
  Object.assign(view, { rounds, peers, now, unread });
  redraw();
  if (isFirst && isOpen && document.activeElement === document.body) square(cursor)?.focus();
}

// For another run, whose UIDs are other peers'.
export function forgetChoice() {
  [cursor, isOpen, view.until] = [null, false, null];
  remember();
}

recall();
byId("search").addEventListener("input", narrow);
byId("filter").addEventListener("change", narrow);
byId("earlier").addEventListener("click", (event) => turnPage(event, -1));
byId("later").addEventListener("click", (event) => turnPage(event, 1));
byId("close").addEventListener("click", close);
byId("more").addEventListener("click", () => {
  view.rows += ROWS_AT_ONCE;
  redraw();
});
byId("grid").addEventListener("click", ({ target }) => target.dataset.uid && choose(placeOf(target.dataset)));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !byId("detail").hidden) close();
  if (MOVES[event.key] && event.target.dataset?.uid) {
    event.preventDefault();
    move(placeOf(event.target.dataset), MOVES[event.key]);
  }
});
