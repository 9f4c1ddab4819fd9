// The text and the images that have not been sent yet, an edit that has not been saved, and their conversation.
//
// Each tab keeps its own, for a reload. A tab that closes leaves it in the shared storage, and a new tab takes it over.

import { parseJson, perTab, shared } from "./storage.js";
import { newId } from "./store.js";

const OWN_KEY = "outcrop.draft.1";
const LEFT_PREFIX = `${OWN_KEY}.`;

let draft = { id: newId(), chatId: null, text: "", images: [], edit: null };
let saved = true;

function parse(json) {
  const { id, chatId, text, images = [], edit = null } = parseJson(json) ?? {};
  if (!Array.isArray(images)) return null;
  const texts = [id, chatId, text, ...images, ...(edit ? [edit.messageId, edit.text] : [])];
  return texts.every((field) => typeof field === "string") ? { id, chatId, text, images, edit } : null;
}

function findLeftDraft() {
  const keys = shared.keys().filter((key) => key.startsWith(LEFT_PREFIX));
  return keys.map((key) => parse(shared.get(key))).find(Boolean);
}

export function loadDraft() {
  const found = parse(perTab.get(OWN_KEY)) ?? findLeftDraft();
  if (found) {
    shared.remove(LEFT_PREFIX + found.id);
    draft = { ...found, id: draft.id }; // A duplicated tab must not share an id with its original.
  }
  return draft;
}

export function saveDraft({ chatId, text, images, edit }) {
  draft = { ...draft, chatId, text, images, edit };
  saved = perTab.set(OWN_KEY, JSON.stringify(draft));
}

const isEmpty = () => !draft.text && !draft.images.length && !draft.edit;
/** Returns whether it was written. */
const leave = () => shared.set(LEFT_PREFIX + draft.id, JSON.stringify(draft));
const takeBack = () => shared.remove(LEFT_PREFIX + draft.id);

addEventListener("pagehide", () => {
  if (!isEmpty()) leave();
});
addEventListener("pageshow", takeBack); // The Back button may have revived the page.
addEventListener("beforeunload", (event) => {
  if (isEmpty()) return;
  const hasRoom = leave();
  takeBack(); // The page may yet stay.
  if (!saved || !hasRoom) event.preventDefault();
});
