// Erases deleted conversations from the server's prompt cache.
//
// Each answer keeps the `handle` under which the server knows its prompt. A handle holds no text, so it can wait in the
// storage, under a key of its own, until the server has confirmed the erasure.

import { hideNotice, showNotice } from "./dom.js";
import { dataUrlsOf } from "./images.js";
import { eraseHandles, fetchHandle } from "./server.js";
import { systemMessages } from "./settings.js";
import { shared } from "./storage.js";
import { promptOf } from "./turns.js";

const PREFIX = "outcrop.erase.1.";
const HANDLE = /^\d{1,9}-\d{1,9}-[0-9a-f]{32}$/;
const MAX_HANDLES = 64; // The server takes so many at once.
const BUSY_RETRY_MS = 1000;

const handles = new Set(); // This tab's wait here too, in case the storage is full.
const requests = new Set(); // These stand for answers without a handle. They have text, so they are never stored.
let turn = Promise.resolve(); // Attempts take turns.
let retryTimer = null;

function remember(handle) {
  handles.add(handle);
  shared.set(PREFIX + handle, "");
}

function waitingHandles() {
  const keys = shared.keys().filter((key) => key.startsWith(PREFIX));
  const all = new Set([...handles, ...keys.map((key) => key.slice(PREFIX.length))]);
  return [...all].filter((handle) => HANDLE.test(handle));
}

async function findHandles() {
  for (const request of requests) {
    try {
      remember(await fetchHandle(request));
    } catch (error) {
      if (error.status !== 400 && error.status !== 413) throw error; // What the server refuses, it has not cached.
    }
    requests.delete(request);
  }
}

async function attempt() {
  await findHandles();
  const batch = waitingHandles().slice(0, MAX_HANDLES);
  if (batch.length && (await eraseHandles(batch))) {
    for (const handle of batch) {
      handles.delete(handle);
      shared.remove(PREFIX + handle);
    }
  }
  hideNotice("erase");
  clearTimeout(retryTimer);
  if (waitingHandles().length) retryTimer = setTimeout(eraseWaiting, BUSY_RETRY_MS);
}

function reportFailure(error) {
  showNotice(
    "erase",
    `A deleted conversation is still in the server's cache, and will be erased later. ${error.message}`,
  );
}

export function eraseWaiting() {
  turn = turn.then(attempt).catch(reportFailure);
}

/** The first question leads to every turn, if it was asked with the present system prompt or with none. */
async function addRequestsFor(question) {
  const prompt = promptOf([question], await dataUrlsOf([question]));
  requests.add({ messages: prompt });
  if (systemMessages().length) requests.add({ messages: [...systemMessages(), ...prompt] });
}

/** Takes all that a conversation has stored. The promise is kept when their images are no longer needed. */
export async function eraseFromServer(messages) {
  for (const { handle } of messages) {
    if (handle) remember(handle);
  }
  const lacksHandle = ({ role, handle, deleted }) => role === "assistant" && !handle && !deleted;
  const question = messages.find(({ role, deleted }) => role === "user" && !deleted);
  if (question && messages.some(lacksHandle)) await addRequestsFor(question);
  eraseWaiting();
}
