// The server's models: which is loaded, and which the user has chosen. Asking for them also shows that it is alive.

import { byId, element, hideNotice, setText, showNotice } from "./dom.js";
import { fetchModels, ModelLoading, NoReply } from "./server.js";
import { shared } from "./storage.js";

const STORED_CHOICE = "outcrop.model.1";
const POLL_MS = 5000;
const LOADING_POLL_MS = 1000;

let entries = []; // These are from /v1/models. They have a `status` only if the server offers a choice.
let isStarting = false;
let choice = shared.get(STORED_CHOICE);
let described = {}; // This is the `model` and the `summary` that the monitor was last told.
let whenReady = () => {};

const withStatus = (value) => entries.find((entry) => entry.status?.value === value)?.id;
const offersChoice = () => entries.some((entry) => entry.status);

/** The model that is loaded, if any. */
export const presentModel = () => (offersChoice() ? withStatus("loaded") : entries[0]?.id);

/** The model to ask. This is undefined if the server has only the one. */
export function chosenModel() {
  if (!offersChoice()) return undefined;
  if (entries.some((entry) => entry.id === choice)) return choice;
  return withStatus("loading") ?? presentModel() ?? entries[0].id;
}

export const isChosenLoaded = () => !isStarting && (!offersChoice() || chosenModel() === presentModel());

function showHeader() {
  const loading = withStatus("loading");
  const name = loading ?? presentModel();
  let detail = described.model === name ? (described.summary ?? "") : "";
  if (isStarting) detail = "The model is loading.";
  else if (loading) detail = "is loading.";
  else if (!name) detail = "No model is loaded.";
  setText(byId("model-name"), name ?? "");
  setText(byId("model-detail"), detail);
}

function showChoice() {
  const select = byId("choice");
  const ids = entries.map((entry) => entry.id);
  const listed = [...select.options].map((option) => option.value);
  // New options would close the list while the user has it open.
  if (ids.join() !== listed.join()) select.replaceChildren(...ids.map((id) => element("option", { value: id }, id)));
  select.hidden = !offersChoice();
  if (offersChoice() && select.value !== chosenModel()) select.value = chosenModel();
}

export function describeModel({ model, summary }) {
  const isNews = model && model !== described.model;
  described = { model, summary };
  if (isNews) refreshModels();
}

/** It never throws. */
export async function refreshModels() {
  try {
    entries = await fetchModels();
    isStarting = false;
  } catch (error) {
    if (error instanceof NoReply) showNotice("server", error.message);
    if (!(error instanceof ModelLoading)) return;
    entries = [];
    isStarting = true;
  }
  hideNotice("server");
  showHeader();
  showChoice();
  if (presentModel()) whenReady();
}

async function poll() {
  if (!document.hidden) await refreshModels();
  setTimeout(poll, isStarting || withStatus("loading") ? LOADING_POLL_MS : POLL_MS);
}

/** `ready` is called whenever the server is found to have a model. */
export function startModels(ready) {
  whenReady = ready;
  byId("choice").addEventListener("change", () => {
    choice = byId("choice").value;
    shared.set(STORED_CHOICE, choice);
  });
  document.addEventListener("visibilitychange", () => document.hidden || refreshModels());
  poll();
}
