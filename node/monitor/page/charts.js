// The loss curve and the traffic bars.

import { byId, bytes, empty, fill, html, svg } from "./dom.js";

const BOTTOM = 22;
const TOP = 8;
const MOST_DOTS = 40;

// Round numbers that span low to high in about `count` steps.
function ticks(low, high, count, leastStep = 0) {
  const rough = Math.max((high - low || Math.abs(high) / 10 || 1) / count, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / step);
  const length = Math.max(Math.ceil(high / step) - first + 1, 2);
  return Array.from({ length }, (_, place) => Number(((first + place) * step).toPrecision(12)));
}

function frame(box, { rounds: [first, last], values: [low, high], label, title, left, inset }) {
  const { clientWidth: width, clientHeight: height } = box;
  const levels = ticks(low, high, 4);
  const room = width - left - 2 * inset;
  const x = (round) => left + inset + room * (last > first ? (round - first) / (last - first) : 0.5);
  const y = (value) =>
    TOP + ((height - TOP - BOTTOM) * (levels.at(-1) - value)) / (levels.at(-1) - levels[0]);
  const marks = ticks(first, last, width / 55, 1).filter((round) => round >= first && round <= last);
  const plot = svg(
    "svg",
    { width, height, role: "img", "aria-label": title },
    levels.flatMap((level) => [
      svg("line", { class: "rule", x1: left, x2: width, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, label(level, levels)),
    ]),
    marks.map((round) => svg("text", { x: x(round), y: height - 3, "text-anchor": "middle" }, round)),
  );
  return { plot, x, y, floor: height - BOTTOM };
}

const decimals = (level, levels) =>
  level.toFixed(Math.min(Math.max(Math.ceil(-Math.log10(levels[1] - levels[0]) - 1e-6), 1), 4));

export function drawLoss(losses, unit, unread) {
  const box = byId("loss");
  fill(byId("loss-note"));
  if (!losses.length) return fill(box, empty(unread ?? "The first sealed round will be measured here."));
  const values = losses.map(([, loss]) => loss);
  const { plot, x, y, floor } = frame(box, {
    rounds: [losses[0][0], losses.at(-1)[0]],
    values: [Math.min(...values), Math.max(...values)],
    label: decimals,
    title: `Held-out loss by round, from ${values[0].toFixed(3)} to ${values.at(-1).toFixed(3)}`,
    left: 38,
    inset: 10,
  });
  const line = losses.map(([round, loss]) => `${x(round)},${y(loss)}`).join(" ");
  const base = `${x(losses.at(-1)[0])},${floor} ${x(losses[0][0])},${floor}`;
  const dot = ([round, loss]) => svg("circle", { class: "point", cx: x(round), cy: y(loss), r: 3 });
  const chosen = svg("circle", { class: "point chosen", r: 4 });
  const choose = ([round, loss]) => {
    chosen.setAttribute("cx", x(round));
    chosen.setAttribute("cy", y(loss));
    fill(byId("loss-note"), `round ${round}: ${loss.toFixed(4)}${unit}`);
  };
  plot.append(
    svg("polygon", { class: "area", points: `${line} ${base}` }),
    svg("polyline", { class: "curve", points: line }),
    ...(losses.length <= MOST_DOTS ? losses.map(dot) : []),
    chosen,
  );
  plot.addEventListener("pointermove", (event) => {
    const away = ([round]) => Math.abs(x(round) + plot.getBoundingClientRect().x - event.clientX);
    choose(losses.reduce((best, point) => (away(point) < away(best) ? point : best)));
  });
  plot.addEventListener("pointerleave", () => choose(losses.at(-1)));
  choose(losses.at(-1));
  box.replaceChildren(plot);
}

// Each row is a round, and then a number of bytes for each name.
export function drawTraffic(everyRow, names, unread) {
  const box = byId("traffic");
  const keys = names.flatMap((name, n) => [html("span", { class: `key key-${n}` }), name]);
  fill(byId("traffic-note"), keys);
  if (!everyRow.length) return fill(box, empty(unread ?? "Nothing has moved yet."));
  const left = 52;
  const last = everyRow.at(-1)[0];
  const rows = everyRow.filter(([round]) => round > last - (box.clientWidth - left) / 14);
  const pitch = Math.min((box.clientWidth - left) / (last - rows[0][0] + 1), 56);
  const { plot, x, y, floor } = frame(box, {
    rounds: [rows[0][0], last],
    values: [0, Math.max(...rows.flatMap(([, ...counts]) => counts), 4)],
    label: bytes,
    title: `Bytes by round: ${names.join(" and ")}`,
    left,
    inset: (box.clientWidth - left) / (last - rows[0][0] + 1) / 2,
  });
  const width = (0.72 * pitch) / names.length;
  for (const [round, ...counts] of rows) {
    counts.forEach((count, n) => {
      const shape = { x: x(round) - 0.36 * pitch + n * width, width: width - 1, rx: 1.5 };
      const size = { y: y(count), height: floor - y(count) };
      const tip = svg("title", {}, `round ${round}, ${names[n]}: ${bytes(count)}`);
      plot.append(svg("rect", { class: `bar-${n}`, ...shape, ...size }, tip));
    });
  }
  fill(box, plot);
}
