// Conversations in localStorage. Each has a key of its own, so that damage to one, or another tab, spares the rest.

import { button, download, notify } from "./dom.js";

const PREFIX = "outcrop.chat.", VERSION = 1;
const unsaved = new Map();

export function create() {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { version: VERSION, id, updated: Date.now(), messages: [] };
}

function parse(key) {
  const sound = ({ role, content, reasoning = "", note = "", error = "" }) =>
    ["user", "assistant"].includes(role) && [content, reasoning, note, error].every((text) => typeof text === "string");
  try {
    const chat = JSON.parse(localStorage.getItem(key));
    const known = chat.version === VERSION && PREFIX + chat.id === key && Number.isFinite(chat.updated);
    return known && chat.messages.length && chat.messages.every(sound) ? chat : null;
  } catch {
    return null;
  }
}

function keys() {
  try {
    return Object.keys(localStorage).filter((key) => key.startsWith(PREFIX));
  } catch {
    return []; // storage is blocked, which the first save reports
  }
}

/** Newest first. What cannot be read stays where it is, and is reported. */
export function all() {
  const found = keys().map((key) => [key, parse(key)]), bad = found.filter(([, chat]) => !chat).map(([key]) => key);
  const raw = () => JSON.stringify(Object.fromEntries(bad.map((key) => [key, localStorage.getItem(key)])));
  const discard = () => confirm("Delete them for good?") && (bad.forEach((key) => localStorage.removeItem(key)), all());
  notify(
    "unreadable",
    bad.length &&
      `Stored conversations that are damaged or from a newer Outcrop: ${bad.length}. They are left as they are.`,
    button("Download", () => download("outcrop-unreadable.json", raw())),
    button("Delete", discard),
  );
  const stored = found.map(([, chat]) => chat).filter((chat) => chat && !unsaved.has(chat.id));
  return [...stored, ...unsaved.values()].sort((a, b) => b.updated - a.updated);
}

function flush() {
  const before = unsaved.size;
  for (const [id, chat] of unsaved) {
    try {
      localStorage.setItem(PREFIX + id, JSON.stringify(chat));
      unsaved.delete(id);
    } catch {} // it stays in `unsaved`
  }
  if (unsaved.size === before && before && document.getElementById("notice-unsaved")) return;
  notify(
    "unsaved",
    unsaved.size &&
      "The browser's storage is full or blocked, so your latest messages are not saved. " +
      "Delete old conversations under History.",
    button("Download them", () => download("outcrop-unsaved.json", JSON.stringify([...unsaved.values()]))),
  );
}

export function save(chat) {
  unsaved.set(chat.id, Object.assign(chat, { updated: Date.now() }));
  flush();
}

export function remove(chat) {
  unsaved.delete(chat.id);
  if (keys().includes(PREFIX + chat.id)) localStorage.removeItem(PREFIX + chat.id);
  flush();
}

/** Tells `changed` of each conversation that another tab saves. */
export function watch(changed) {
  addEventListener("storage", ({ key }) => {
    const chat = key?.startsWith(PREFIX) && parse(key);
    if (chat && !unsaved.has(chat.id)) changed(chat);
  });
}

addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());
