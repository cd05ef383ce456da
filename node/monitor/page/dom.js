// Building elements and wording figures. Strings only ever become text nodes, never markup.

export const NOTHING = "–";

export const byId = (id) => document.getElementById(id);

function build(element, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  Object.assign(element.style, style);
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const empty = (text, tag = "p") => html(tag, { class: "empty" }, text);

// Commands and flags stay on one line, in the type in which they are typed.
export const withCode = (text) =>
  text
    .split(/(`[^`]+`|--[a-z-]+)/)
    .map((piece, n) => (n % 2 ? html("code", { class: "typed" }, piece.replaceAll("`", "")) : piece));

// The rows of a <dl>, without those that have nothing to say.
export const facts = (byName) =>
  Object.entries(byName).flatMap(([name, fact]) => (fact ? [html("dt", {}, name), html("dd", {}, fact)] : []));

// Leaves equal content alone, so that a selection survives and a screen reader is not told twice.
export function fill(element, ...children) {
  const fresh = build(element.cloneNode(false), {}, children);
  if (!fresh.isEqualNode(element)) element.replaceChildren(...fresh.childNodes);
}

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const whole = (value) => Math.round(value).toLocaleString("en");
export const rounded = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
export const compact = (value) => (value < 1e4 ? rounded(value) : COMPACT.format(value));
export const counted = (count, noun) => `${rounded(count)} ${noun}${rounded(count) === "1" ? "" : "s"}`;
export const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 2 : 1)}%`;

function scaled(count, unit) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T"][power]}${unit}`;
}

export const bytes = (count) => scaled(count, "B");
export const bits = (bytesASecond) => scaled(8 * bytesASecond, "bit/s");

export function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toFixed(seconds < 1 ? 2 : seconds < 10 ? 1 : 0))} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export async function ask(path, seconds = 30) {
  const response = await fetch(path, { signal: AbortSignal.timeout(1000 * seconds) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response.json();
}
