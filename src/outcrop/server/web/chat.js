// The chat: one conversation on show, and at most one answer under way. Conversations are held by id, and read afresh.

import { Answer } from "./answer.js";
import { Attachments } from "./attachments.js";
import { byId, setText } from "./dom.js";
import { loadDraft, saveDraft } from "./draft.js";
import { Editor } from "./editor.js";
import { eraseFromServer } from "./erasing.js";
import { dropDeletedRows, openHistory } from "./history.js";
import { imageIdsOf, removeImages } from "./images.js";
import * as store from "./store.js";
import { Transcript } from "./transcript.js";
import { goneWith, isLastQuestion, titleOf } from "./turns.js";

const input = byId("input");
const transcript = new Transcript({ retry, edit: openEditor, remove: removeMessage });
const editor = new Editor({ changed: takeInput, save: saveEdit });
const attachments = new Attachments(takeInput);
let shownId = null;
let running = null;
let frameRequested = false;

const findMessage = (chatId, id) => store.read(chatId).messages.find((message) => message.id === id);

/** Brings the page up to date with the store. */
function refresh() {
  if (running && !findMessage(running.chatId, running.message.id)) running.stop();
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
  keepDraft();
  refresh();
}

async function discard(id) {
  const { messages } = store.readWithRemnants(id);
  store.remove(id);
  refresh();
  await eraseFromServer(messages);
  removeImages(imageIdsOf(messages));
}

function removeMessage(message) {
  const isQuestion = message.role === "user";
  if (!confirm(isQuestion ? "Delete this message, and its answers?" : "Delete this answer?")) return;
  const { messages } = store.read(shownId);
  const gone = goneWith(message, messages);
  const left = messages.filter(({ id }) => !gone.some((each) => each.id === id));
  if (!left.some(({ role }) => role === "user")) {
    discard(shownId);
    return;
  }
  store.removeMessages(shownId, gone);
  refresh();
  const stillUsed = imageIdsOf(left);
  removeImages(imageIdsOf(gone).filter((id) => !stillUsed.includes(id)));
}

const isSentOnSaving = (message) => !running && isLastQuestion(message, store.read(shownId).messages);

function openEditor(message, text) {
  editor.open(message, { text, sends: isSentOnSaving(message) });
}

/** Another tab has deleted or edited the message that this text was for. */
function moveToInput(text) {
  input.value = input.value ? `${input.value}\n\n${text}` : text;
  takeInput();
}

function resumeEdit({ messageId, text }) {
  const message = findMessage(shownId, messageId);
  if (message) openEditor(message, text);
  else moveToInput(text);
}

function saveEdit({ id }, text) {
  const message = findMessage(shownId, id);
  if (!message) {
    moveToInput(text);
    return;
  }
  const sends = isSentOnSaving(message);
  if (text !== message.content) store.edit(shownId, message, text);
  if (sends) answerLastQuestion();
  else refresh();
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
  running = new Answer(shownId, showProgressAtNextFrame);
  const { message } = running;
  const written = running.write();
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

function keepDraft() {
  saveDraft({ chatId: shownId, text: input.value, images: attachments.ids, edit: editor.edit });
}

function takeInput() {
  keepDraft();
  fitInput();
}

function listen() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (running) running.stop();
    else send();
  });
  byId("send").addEventListener("click", (event) => {
    if (event.detail > 1) event.preventDefault(); // The first click of the two has turned Send into Stop.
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
  if (draft.edit) resumeEdit(draft.edit);
  listen();
}
