// UIDs by rounds. Many UIDs are dealt into tables side by side, so that 256 fit on a screen or two.

import { STATUSES, hideDetail, showDetail } from "./detail.js";
import { byId, empty, fill, html } from "./dom.js";
import { searched } from "./search.js";

const ROOMY_ROWS = 24;
const TABLE_WIDTH = 240;
const UID_WIDTH = 40;
const WORDS_WIDTH = 520;
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

const view = { rounds: [], peers: [], ownUid: null, unread: null, until: null, shown: null };
let cursor = null; // the square that had the focus last
let isOpen = false; // whether that square's verdict is shown

function measure(rows) {
  const width = byId("grid").clientWidth;
  const tables = Math.max(Math.min(Math.ceil(rows / ROOMY_ROWS), Math.floor(width / TABLE_WIDTH)), 1);
  const worded = tables === 1 && width > 800;
  const cell = tables === 1 ? 22 : 13;
  const room = (width - 16 * (tables - 1)) / tables - UID_WIDTH - (worded ? WORDS_WIDTH : 0);
  return { tables, worded, cell, columns: Math.max(Math.floor(room / (cell + (worded ? 4 : 3))), 1) };
}

function passesFilter({ uid }) {
  const letters = view.rounds.map((round) => round.verdicts?.[uid] ?? "").join("");
  return { all: /^/, alive: /[SFN]/, failed: /F/ }[byId("filter").value].test(letters);
}

function mark({ round, verdicts }, uid) {
  if (verdicts === null) return html("span", { class: "mark skipped", title: "no verdicts" });
  const letter = verdicts[uid];
  if (!STATUSES[letter]) return html("span", { class: "mark" });
  const label = `UID ${uid}, round ${round}: ${STATUSES[letter]}`;
  const where = { "data-round": round, "data-uid": uid };
  return html("button", { class: `mark ${letter}`, title: label, tabindex: -1, ...where });
}

function table(peers, rounds, { worded, cell }) {
  const every = Math.ceil((7 * String(rounds.at(-1).round).length + 8) / (cell + 3));
  const label = ({ round }, n) => ((rounds.length - 1 - n) % every ? "" : round);
  const head = html(
    "tr",
    {},
    html("th", { scope: "col" }, "UID"),
    worded && html("td", { class: "hotkey" }),
    rounds.map((each, n) => html("th", { scope: "col" }, html("span", {}, label(each, n)))),
    worded && html("td", { class: "why" }),
  );
  const row = ({ uid, hotkey, reason }) =>
    html(
      "tr",
      uid === view.ownUid ? { class: "own" } : {},
      html("th", { scope: "row", title: hotkey }, uid),
      worded && html("td", { class: "hotkey mono", title: hotkey }, `${hotkey.slice(0, 8)}…`),
      rounds.map((round) => html("td", {}, mark(round, uid))),
      worded && html("td", { class: "why" }, view.until === null ? reason : ""),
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

function redraw() {
  const grid = byId("grid");
  const peers = view.peers.filter(searched() ?? passesFilter);
  const layout = measure(peers.length);
  const before = view.rounds.filter(({ round }) => round <= (view.until ?? Infinity)).length;
  const rounds = view.rounds.slice(Math.max(before - layout.columns, 0)).slice(0, layout.columns);
  view.shown = { peers, rounds };
  byId("earlier").disabled = !rounds.length || rounds[0] === view.rounds[0];
  byId("later").disabled = rounds.at(-1) === view.rounds.at(-1);
  drawLegend();
  if (!peers.length || !rounds.length) {
    fill(byId("grid-note"));
    return fill(grid, empty(view.peers.length ? "No UID matches." : (view.unread ?? "No round has been judged yet.")));
  }
  const span = `Rounds ${rounds[0].round} to ${rounds.at(-1).round}`;
  fill(byId("grid-note"), `${span}. Choose a square for its reason.`);
  const length = Math.ceil(peers.length / layout.tables);
  const dealt = Array.from({ length: layout.tables }, (_, n) => peers.slice(n * length, (n + 1) * length));
  const hadFocus = grid.contains(document.activeElement);
  grid.style.setProperty("--cell", `${layout.cell}px`);
  grid.replaceChildren(...dealt.filter((some) => some.length).map((some) => table(some, rounds, layout)));
  const entrance = highlight();
  if (hadFocus) entrance?.focus({ preventScroll: true });
}

const square = (place) =>
  place && byId("grid").querySelector(`[data-round="${place.round}"][data-uid="${place.uid}"]`);
const placeOf = ({ dataset }) => ({ round: Number(dataset.round), uid: Number(dataset.uid) });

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
  highlight().focus();
  await showDetail(place.round, place.uid, close);
  if (isOpen) reveal();
}

// Scrolls until the chosen square is clear of the banner above and the verdict below.
function reveal() {
  const { style } = document.documentElement;
  style.scrollPaddingTop = `${byId("state").offsetHeight + 16}px`;
  style.scrollPaddingBottom = `${byId("detail").offsetHeight + 32}px`;
  square(cursor)?.scrollIntoView({ block: "nearest" });
  style.scrollPaddingBottom = "";
}

function close() {
  isOpen = false;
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

function turnPage(direction) {
  const until = view.shown.rounds.at(-1).round + direction * view.shown.rounds.length;
  view.until = until >= view.rounds.at(-1).round ? null : until;
  redraw();
}

export function drawGrid({ rounds, peers }, ownUid, unread) {
  Object.assign(view, { rounds, peers, ownUid, unread });
  redraw();
}

byId("filter").addEventListener("change", redraw);
byId("earlier").addEventListener("click", () => turnPage(-1));
byId("later").addEventListener("click", () => turnPage(1));
byId("grid").addEventListener("click", ({ target }) => target.dataset.uid && choose(placeOf(target)));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && isOpen) close();
  if (MOVES[event.key] && event.target.dataset?.uid) {
    event.preventDefault();
    move(placeOf(event.target), MOVES[event.key]);
  }
});
