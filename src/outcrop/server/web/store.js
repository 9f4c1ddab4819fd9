// Conversations in localStorage, each under a key of its own, so that damage to one spares the rest.
//
// Tabs share that storage and cannot lock it. Nothing is lost all the same, because of three rules:
// - A conversation only grows. A deleted message leaves an empty one in its place, and an edited one is deleted and
//   followed by a new one.
// - A message is changed only by the tab that made it, which keeps it in memory too. Any tab may delete it, for good.
// - A tab never writes its own copy of a conversation. It reads the stored one, puts its own messages in, and writes
//   that. If another tab's write crosses its own, it does so again.

import { button, downloadJson, hideNotice, showNotice } from "./dom.js";
import { parseJson, shared } from "./storage.js";

const PREFIX = "outcrop.chat.";
const VERSION = 1;
const REPAIR_DELAY_MS = 200; // Without it, two tabs that are both writing would answer each other's every write.

/** For each conversation that this tab has added to: its own `messages` by id, when it `updated` them, and `saved`. */
const contributions = new Map();
/** These are the conversations that this tab has seen in storage. If one is missing now, it has been deleted. */
const seenStored = new Set();

export const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

function isMessage(message) {
  const { role, content, reasoning = "", note = "", error = "", handle = "", images = [] } = message ?? {};
  if (!Array.isArray(images)) return false;
  const texts = [content, reasoning, note, error, handle, ...images];
  return ["user", "assistant"].includes(role) && texts.every((text) => typeof text === "string");
}

/** Returns null if it is absent, damaged or of another version. */
function readStored(id) {
  const chat = parseJson(shared.get(PREFIX + id));
  const known = chat?.version === VERSION && chat.id === id && Number.isFinite(chat.updated);
  if (!known || !Array.isArray(chat.messages) || !chat.messages.length || !chat.messages.every(isMessage)) return null;
  seenStored.add(id);
  // The first release gave messages no id.
  return { ...chat, messages: chat.messages.map((message, index) => ({ id: `old-${index}`, ...message })) };
}

const isUnreadable = (id) => shared.get(PREFIX + id) !== null && !readStored(id);

export const isDeleted = (id) => seenStored.has(id) && shared.get(PREFIX + id) === null;

/**
 * An edit follows the message that it replaces. A question goes at the end. So does an answer, unless another question
 * has come after the one that it answers.
 */
function placeFor({ questionId, replaces }, messages) {
  const indexOf = (id) => messages.findIndex((message) => message.id === id);
  if (replaces && indexOf(replaces) >= 0) return indexOf(replaces) + 1;
  const asked = questionId ? indexOf(questionId) : -1;
  const next = messages.findIndex((message, index) => index > asked && message.role === "user" && !message.replaces);
  return asked < 0 || next < 0 ? messages.length : next;
}

/** What is left of a deleted message. It has no text. */
function remnantOf({ id, role, questionId, replaces, handle }) {
  return { id, role, questionId, replaces, handle, content: "", deleted: true };
}

/** The conversation as it is to be stored, with the remnants of deleted messages. */
export function readWithRemnants(id) {
  if (isDeleted(id)) contributions.delete(id);
  const stored = readStored(id) ?? { version: VERSION, id, updated: 0, messages: [] };
  const own = contributions.get(id);
  if (!own) return stored;
  for (const message of stored.messages) {
    // This tab takes the deletion over, in case a write of its own has crossed it.
    if (message.deleted && own.messages.has(message.id)) own.messages.set(message.id, message);
  }
  const present = new Set(stored.messages.map((message) => message.id));
  const messages = stored.messages.map((message) => own.messages.get(message.id) ?? message);
  for (const message of own.messages.values()) {
    if (!present.has(message.id)) messages.splice(placeFor(message, messages), 0, message);
  }
  return { ...stored, updated: Math.max(stored.updated, own.updated), messages };
}

/** The conversation as it is now. One that is new or deleted has no messages. */
export function read(id) {
  const chat = readWithRemnants(id);
  return { ...chat, messages: chat.messages.filter((message) => !message.deleted) };
}

function storedIds() {
  const keys = shared.keys().filter((key) => key.startsWith(PREFIX));
  return keys.map((key) => key.slice(PREFIX.length));
}

function reportUnreadable() {
  function keys() {
    const ids = storedIds().filter(isUnreadable);
    return ids.map((id) => PREFIX + id);
  }
  function download() {
    downloadJson("outcrop-unreadable.json", Object.fromEntries(keys().map((key) => [key, shared.get(key)])));
  }
  function discard() {
    if (!confirm("Delete them for good?")) return;
    for (const key of keys()) shared.remove(key);
    reportUnreadable();
  }
  const count = keys().length;
  const text = `Stored conversations that are damaged or from a newer Outcrop: ${count}. They are left as they are.`;
  if (count) showNotice("unreadable", text, button("Download", download), button("Delete", discard));
  else hideNotice("unreadable");
}

/** The latest comes first. What cannot be read stays where it is, and is reported. */
export function readAll() {
  reportUnreadable();
  const ids = new Set([...storedIds(), ...contributions.keys()]);
  const chats = [...ids].map(read).filter((chat) => chat.messages.length);
  return chats.sort((a, b) => b.updated - a.updated);
}

function unsavedIds() {
  return [...contributions.keys()].filter((id) => !contributions.get(id).saved);
}

/** Returns whether nothing of the conversation is left to save. */
function write(id) {
  if (isDeleted(id)) return true;
  if (isUnreadable(id)) return false;
  const text = JSON.stringify(readWithRemnants(id));
  if (text !== shared.get(PREFIX + id) && !shared.set(PREFIX + id, text)) return false;
  seenStored.add(id);
  return true;
}

function flush() {
  for (const id of unsavedIds()) contributions.get(id).saved = write(id);
  const text =
    "The browser's storage is full or blocked, so your latest messages are not saved. " +
    "Delete old conversations under History.";
  const download = () => downloadJson("outcrop-unsaved.json", unsavedIds().map(read));
  if (unsavedIds().length) showNotice("unsaved", text, button("Download them", download));
  else hideNotice("unsaved");
}

/** Adds messages that this tab has made, or saves their changes. Each must have an `id`. */
export function save(id, ...messages) {
  const own = contributions.get(id)?.messages ?? new Map();
  for (const message of messages) {
    if (!own.get(message.id)?.deleted) own.set(message.id, message);
  }
  contributions.set(id, { messages: own, updated: Date.now(), saved: false });
  flush();
}

export function removeMessages(id, messages) {
  save(id, ...messages.map(remnantOf));
}

/** If two tabs edit one message at once, both versions stay. */
export function edit(id, message, content) {
  const edited = { ...message, id: newId(), replaces: message.id, content };
  if (message.role === "assistant") Object.assign(edited, { note: "Edited", error: undefined });
  save(id, remnantOf(message), edited);
}

export function remove(id) {
  seenStored.add(id);
  contributions.delete(id);
  shared.remove(PREFIX + id);
  flush();
}

function repair(id) {
  if (!contributions.has(id)) return;
  contributions.get(id).saved = false;
  setTimeout(flush, REPAIR_DELAY_MS);
}

function followOtherTab(id, wasDeleted) {
  if (!wasDeleted) {
    repair(id);
  } else if (seenStored.has(id)) {
    remove(id); // A write of this tab may have crossed the deletion.
  } else {
    flush(); // There may be room now.
  }
}

/** Calls `changed` whenever another tab may have changed a conversation. */
export function watch(changed) {
  addEventListener("storage", ({ key, newValue }) => {
    const isConversation = key?.startsWith(PREFIX);
    const wasCleared = key === null;
    if (isConversation) followOtherTab(key.slice(PREFIX.length), newValue === null);
    if (isConversation || wasCleared) changed();
  });
  // A page that the browser has frozen, or kept for its Back button, misses events.
  addEventListener("pageshow", changed);
  document.addEventListener("visibilitychange", changed);
}

addEventListener("beforeunload", (event) => {
  flush();
  if (unsavedIds().length) event.preventDefault();
});
