// The dialog with the system prompt and sampling. They hold for every conversation, and are stored as they are typed.

import { byId, hideNotice, showNotice } from "./dom.js";
import { isChosenLoaded } from "./models.js";
import { fetchProps } from "./server.js";
import { parseJson, shared } from "./storage.js";

const STORED_SETTINGS = "outcrop.settings.1";
const UNSAVED = "The browser's storage is full or blocked, so the settings last only as long as this page.";

const form = byId("settings-form");
const numberFields = [...form.querySelectorAll("input")]; // Each has the name of its field in a request.
const allFields = [form.elements.system, ...numberFields];
let saved = true;

function load() {
  const stored = parseJson(shared.get(STORED_SETTINGS));
  for (const field of allFields) field.value = typeof stored?.[field.name] === "string" ? stored[field.name] : "";
}

function save() {
  const values = Object.fromEntries(allFields.map((field) => [field.name, field.value]));
  saved = shared.set(STORED_SETTINGS, JSON.stringify(values));
  if (saved) hideNotice("settings");
  else showNotice("settings", UNSAVED);
}

async function showDefaults() {
  const props = isChosenLoaded() ? await fetchProps().catch(() => null) : null;
  const params = props?.default_generation_settings.params ?? {};
  for (const field of numberFields) {
    const value = params[field.name] ?? -1;
    field.placeholder = value === -1 ? "default" : Number(value.toFixed(4));
  }
}

/** The messages that go before the conversation. */
export function systemMessages() {
  const content = form.elements.system.value;
  return content.trim() ? [{ role: "system", content }] : [];
}

/** The fields for a request. One that is empty is left to the server, which also refuses what is out of range. */
export function sampling() {
  const filled = numberFields.filter((field) => field.value);
  return Object.fromEntries(filled.map((field) => [field.name, field.valueAsNumber]));
}

export function startSettings() {
  load();
  form.addEventListener("input", save);
  byId("open-settings").addEventListener("click", () => {
    byId("settings").showModal();
    showDefaults();
  });
  addEventListener("storage", ({ key }) => {
    if (key === STORED_SETTINGS && saved) load();
  });
  addEventListener("beforeunload", (event) => {
    if (!saved) event.preventDefault();
  });
}
