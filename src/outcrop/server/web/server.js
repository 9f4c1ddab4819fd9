// Requests to the server that sent the page, with its API key.

import { button, byId, hideNotice, setText, showNotice } from "./dom.js";
import { perTab } from "./storage.js";

const STORED_KEY = "outcrop.key.1";
const NEEDS_KEY = "This server needs an API key.";

let apiKey = perTab.get(STORED_KEY) ?? "";
let openQuestion = null; // While the dialog is open, this is the promise of whether a key was given.
let declined = false;

function showKeyDialog(resolve) {
  const dialog = byId("ask-key");
  setText(byId("key-problem"), apiKey ? "That key was refused. Try again." : "It is the one given to --api-key.");
  byId("key").value = "";
  dialog.returnValue = "";
  dialog.onclose = () => {
    openQuestion = null;
    declined = !dialog.returnValue;
    if (declined) {
      showNotice("key", NEEDS_KEY, button("Enter it", askForKey));
    } else {
      hideNotice("key");
      apiKey = byId("key").value.trim();
      perTab.set(STORED_KEY, apiKey);
    }
    resolve(!declined);
  };
  dialog.showModal();
}

function askForKey() {
  openQuestion ??= new Promise(showKeyDialog);
  return openQuestion;
}

function refusal(error, status) {
  if (error?.n_ctx || error?.code === "context_length_exceeded") {
    return new Error("This conversation is too long for the model's context. Start a new one, or raise --max-context.");
  }
  return new Error(error?.message ?? `The server answered with status ${status}.`);
}

/** Throws errors that can be shown as they are. Once the user has declined to give a key, only `insist` asks again. */
async function request(path, options, { insist = false } = {}) {
  const sentKey = apiKey;
  const headers = sentKey ? { ...options.headers, Authorization: `Bearer ${sentKey}` } : options.headers;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that outcrop serve is running.");
  });
  if (response.ok) return response;
  if (response.status !== 401) {
    const body = await response.json().catch(() => null);
    throw refusal(body?.error, response.status);
  }
  const mayAsk = insist || !declined;
  const hasNewKey = sentKey !== apiKey || (mayAsk && (await askForKey()));
  if (!hasNewKey) throw new Error(NEEDS_KEY);
  return request(path, options, { insist });
}

export async function fetchFigures() {
  const response = await request("monitor", {});
  return response.json();
}

export async function seesImages() {
  const response = await request("props", {}, { insist: true });
  return (await response.json()).modalities.vision;
}

export async function parseMarkdown(text) {
  const response = await request("markdown", { method: "POST", body: text });
  return response.json();
}

/** Yields the JSON of each server-sent event of a chat completion, up to [DONE]. */
export async function* streamChat(messages, signal) {
  const body = JSON.stringify({ messages, stream: true, return_progress: true, timings_per_token: true });
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body, signal };
  const response = await request("v1/chat/completions", options, { insist: true });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw refusal(event.error, 500);
      yield event;
    }
  }
}
