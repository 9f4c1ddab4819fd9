// The chat: one conversation on show, and at most one answer under way. Conversations are held by id, and read afresh.

import { Answer } from "./answer.js";
import { Attachments } from "./attachments.js";
import { byId, setText } from "./dom.js";
import { loadDraft, saveDraft } from "./draft.js";
import { dropDeletedRows, openHistory } from "./history.js";
import { imageIdsOf, removeImages } from "./images.js";
import * as store from "./store.js";
import { Transcript } from "./transcript.js";
import { titleOf } from "./turns.js";

const input = byId("input");
const transcript = new Transcript(retry);
const attachments = new Attachments(takeInput);
let shownId = null;
let running = null;
let frameRequested = false;

/** Brings the page up to date with the store. */
function refresh() {
  if (running && store.isDeleted(running.chatId)) running.stop();
  if (store.isDeleted(shownId)) {
    open(store.newId());
    return;
  }
  const chat = store.read(shownId);
  setText(byId("title"), titleOf(chat));
  transcript.show(chat, running);
  setText(byId("send"), running ? "Stop" : "Send");
  byId("chat").classList.toggle("busy", Boolean(running));
  dropDeletedRows();
}

function open(id) {
  shownId = id;
  saveDraft(shownId, input.value, attachments.ids);
  refresh();
}

function discard(id) {
  removeImages(imageIdsOf(store.read(id).messages));
  store.remove(id);
  refresh();
}

function showProgressAtNextFrame() {
  if (frameRequested) return;
  frameRequested = true;
  requestAnimationFrame(() => {
    frameRequested = false;
    if (running) transcript.showProgress(running);
  });
}

async function answerLastQuestion() {
  running = new Answer(shownId);
  const { message } = running;
  const written = running.write(showProgressAtNextFrame);
  refresh();
  transcript.showEnd();
  input.focus();
  await written;
  running = null;
  refresh();
  setText(byId("announce"), message.error ?? `The answer has ended. ${message.note}`);
}

function retry() {
  if (running) return;
  if (store.isDeleted(shownId)) refresh();
  else answerLastQuestion();
}

function send() {
  const images = attachments.ids.length ? attachments.ids : undefined;
  if (running || !(input.value.trim() || images)) return;
  refresh(); // If the conversation has been deleted meanwhile, this starts a new one.
  store.save(shownId, { id: store.newId(), role: "user", content: input.value, images });
  attachments.show([]);
  input.value = "";
  takeInput();
  answerLastQuestion();
}

function fitInput() {
  input.style.height = "auto";
  if (input.value && input.scrollHeight) input.style.height = `${input.scrollHeight}px`;
}

function takeInput() {
  saveDraft(shownId, input.value, attachments.ids);
  fitInput();
}

function listen() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) running.stop();
    else send();
  });
  input.addEventListener("input", takeInput);
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  byId("chat").addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.stop();
  });
  byId("new").addEventListener("click", () => {
    open(store.newId());
    input.focus();
  });
  byId("open-history").addEventListener("click", () => openHistory(shownId, { open, discard }));
  store.watch(refresh);
}

export function startChat() {
  const draft = loadDraft();
  const [latest] = store.readAll();
  // The user may have begun to type before this script came, or the browser may have restored the text itself.
  if (!input.value.includes(draft.text)) input.value = draft.text + input.value;
  fitInput();
  attachments.show(draft.images);
  const id = draft.chatId ?? latest?.id;
  // An empty conversation may be a deleted one, which a tab that missed the deletion would fill again under its old id.
  open(id && store.read(id).messages.length ? id : store.newId());
  listen();
}
