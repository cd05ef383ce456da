// What the page calls a peer, and the search box, which takes a peer in any way that it is written.

import { byId } from "./dom.js";

const HOST_UID = 0; // a host's own validator is the first to register
let names = new Map(); // by hotkey
let isHost = false;

// Only a host knows names. Returns whether they have changed.
export function learnNames(now) {
  const before = JSON.stringify([...names]);
  isHost = Boolean(now?.guests);
  names = new Map((now?.guests ?? []).map(({ name, hotkey }) => [hotkey ?? name, name]));
  byId("search").placeholder = isHost ? "Name, UID or hotkey" : "UID or hotkey";
  return JSON.stringify([...names]) !== before;
}

export const givenName = ({ name, uid, hotkey }) =>
  name ?? names.get(hotkey) ?? (isHost && uid === HOST_UID ? "host" : null);

export const nameOf = (peer) => givenName(peer) ?? `UID ${peer.uid}`;

// A test for peers and guests, or null while the box is empty.
export function searched() {
  const text = byId("search").value.trim().toLowerCase();
  if (!text) return null;
  const number = text.match(/^(?:uid)?[\s#:]*(\d+)$/)?.[1];
  if (number) return (peer) => peer.uid === Number(number) || givenName(peer) === text;
  // A few letters of a name are in many a hotkey too.
  const known = isHost ? [...names.values(), "host"] : [];
  if (known.some((name) => name.includes(text))) return (peer) => givenName(peer)?.includes(text);
  const pieces = text.split(/\s*(?:…|\.{2,})\s*/);
  return ({ hotkey }) => hotkey && pieces.every((piece) => hotkey.toLowerCase().includes(piece));
}
