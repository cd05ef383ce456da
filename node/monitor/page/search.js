// The search box. It takes a peer in any way in which the page writes one.

import { byId } from "./dom.js";

// A test for peers, or null while the box is empty.
export function searched() {
  const text = byId("search").value.trim().toLowerCase();
  if (!text) return null;
  const number = text.match(/^(?:uid)?[\s#:]*(\d+)$/)?.[1];
  if (number) return ({ uid }) => uid === Number(number);
  const pieces = text.split(/\s*(?:…|\.{2,})\s*/);
  return ({ hotkey }) => pieces.every((piece) => hotkey.toLowerCase().includes(piece));
}
