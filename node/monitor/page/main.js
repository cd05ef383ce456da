// Asks the server what is new, for as long as the page is in view, and draws it.

import { drawLoss, drawTraffic } from "./charts.js";
import { retryDetail } from "./detail.js";
import { ask, byId, fill, html } from "./dom.js";
import { drawGrid, forgetChoice } from "./grid.js";
import { learnNames } from "./people.js";
import { drawShares } from "./shares.js";
import { drawState, stateOf } from "./state.js";
import { drawSyncs } from "./syncs.js";
import { drawTiles } from "./tiles.js";
import { drawTimeline } from "./timeline.js";

const NO_ROUNDS = { losses: [], rounds: [], peers: [] };
const NOW_PATIENCE_SECONDS = 3; // the answer is small, and comes from memory

let now = null; // the last answer, with the run as we last knew it if the node is starting
let state = stateOf(null, true);
let history = NO_ROUNDS;
let historyKey = null; // of the rounds that we have, or have asked for

const judgedRounds = () => history.rounds.filter((round) => round.verdicts !== null);

// What to say in place of "nothing yet" while the chain shows rounds that we have not got.
const unread = () => (!now?.run || (now.head > 0 && history === NO_ROUNDS) ? "Not read yet." : null);

function drawHeader() {
  const { run, node } = now;
  const where = run && (run.is_private ? "a private run" : `${run.repo} · subnet ${run.netuid} on ${run.network}`);
  const role = node && `${node.role}${node.uid === null ? "" : `, UID ${node.uid}`}`;
  document.title = run ? `${run.name} · round ${now.head} · swarm-node` : "swarm-node";
  fill(byId("title"), run?.name ?? "swarm-node");
  fill(byId("subtitle"), [where, now.guests ? "hosted here" : role].filter(Boolean).join(" · "));
  const disputes = judgedRounds().flatMap(({ round, disputes }) =>
    disputes.slice(0, 1).map((text) => `Round ${round}'s seal is disputed: ${text}`),
  );
  const trouble = state.hasCountdown && node?.trouble;
  const alerts = [trouble && `This node is not ready: ${trouble}.`, ...disputes.slice(-3)];
  fill(byId("alerts"), alerts.filter(Boolean).map((text) => html("p", { class: "alert" }, text)));
}

function drawNow() {
  if (!now) return;
  drawHeader();
  drawShares(now, history.peers, state, unread());
  if (!now.run) return;
  const judged = judgedRounds();
  drawTiles(now, state, history.losses, judged.at(-1));
  drawTimeline(now, state);
  drawSyncs(now, state, judged.at(-1));
  const results = judged.filter((round) => round.result_bytes !== null);
  if (now.node) drawTraffic(now.traffic, ["sent", "received"], null);
  else drawTraffic(results.map((each) => [each.round, each.result_bytes]), ["results, to each peer"], unread());
}

function drawAll() {
  drawLoss(history.losses, now?.run?.unit === "step" ? "" : " nats a token", unread());
  drawGrid(history, now, unread());
  drawNow();
}

// Apart from `update`, so that a long answer does not delay the news of a server that hangs.
async function updateHistory({ run, head, judged, revision }) {
  const key = `${run.id} ${judged} ${revision}`;
  const isRereading = head > 0 && judged === 0 && history !== NO_ROUNDS; // after a restart
  if (key === historyKey || isRereading) return;
  historyKey = key;
  const fresh = await ask("api/rounds").catch(() => null);
  if (key !== historyKey) return;
  if (!fresh) historyKey = null;
  else if (fresh.rounds.length || !head) history = fresh;
  drawAll();
}

async function update() {
  const fresh = await ask("api/now", NOW_PATIENCE_SECONDS).catch(() => null);
  const [wasUnread, before] = [unread(), now?.run?.id];
  if (fresh?.run && before && fresh.run.id !== before) {
    history = NO_ROUNDS;
    forgetChoice();
  }
  if (fresh) now = fresh.run || !now?.run ? fresh : { ...now, node: fresh.node };
  state = stateOf(fresh?.run === null ? fresh : now, fresh !== null);
  drawState(state);
  if (fresh?.run) {
    updateHistory(fresh);
    retryDetail();
  } else historyKey = null; // a restarted server counts its revisions anew
  if (learnNames(now) || unread() !== wasUnread || now?.run?.id !== before) drawAll();
  else drawNow();
}

async function follow() {
  try {
    if (!document.hidden) await update();
  } finally {
    setTimeout(follow, now?.run?.block_seconds < 3 ? 500 : 1000);
  }
}

let drawnWidth = 0;
new ResizeObserver(([{ contentRect }]) => {
  if (contentRect.width === drawnWidth) return;
  drawnWidth = contentRect.width;
  requestAnimationFrame(drawAll);
}).observe(document.body);

byId("search").addEventListener("input", drawNow);
follow();
