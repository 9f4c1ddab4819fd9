// Requests to the server that sent the page, with its API key.

import { button, byId, hideNotice, setText, showNotice } from "./dom.js";
import { count } from "./numbers.js";
import { perTab } from "./storage.js";

const STORED_KEY = "outcrop.key.1";
const NEEDS_KEY = "This server needs an API key.";
const QUIET_MS = 10_000; // The server answers a question about itself at once, however busy the model is.

/** The server cannot be reached, or does not answer. */
export class NoReply extends Error {}
/** The server has started, and is still loading its model. */
export class ModelLoading extends Error {}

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
  if (status === 503 && error?.message?.startsWith("Loading model")) return new ModelLoading("The model is loading.");
  let text = error?.message ?? `The server answered with status ${status}.`;
  if (error?.n_ctx) {
    text =
      `The context is full: this conversation has ${count(error.n_prompt_tokens)} tokens, and the model takes ` +
      `${count(error.n_ctx)}. Shorten or delete a message, start a new chat, or raise --max-context.`;
  }
  return Object.assign(new Error(text), { status });
}

/** With `impatient`, a server that keeps the connection open and says nothing is given up. */
async function reach(path, options, impatient) {
  const quiet = new AbortController();
  const timer = impatient ? setTimeout(() => quiet.abort(), QUIET_MS) : null;
  try {
    return await fetch(path, { signal: quiet.signal, ...options });
  } catch {
    if (quiet.signal.aborted) throw new NoReply("The server has gone quiet. Check that outcrop serve is running.");
    throw new NoReply("The server cannot be reached. Check that outcrop serve is running.");
  } finally {
    clearTimeout(timer);
  }
}

/** Throws errors that can be shown as they are. Once the user has declined to give a key, only `insist` asks again. */
async function request(path, options, { insist = false, impatient = false } = {}) {
  const sentKey = apiKey;
  const headers = sentKey ? { ...options.headers, Authorization: `Bearer ${sentKey}` } : options.headers;
  const response = await reach(path, { ...options, headers }, impatient);
  if (response.ok) return response;
  if (response.status !== 401) {
    const body = await response.json().catch(() => null);
    throw refusal(body?.error, response.status);
  }
  const mayAsk = insist || !declined;
  const hasNewKey = sentKey !== apiKey || (mayAsk && (await askForKey()));
  if (!hasNewKey) throw new Error(NEEDS_KEY);
  return request(path, options, { insist, impatient });
}

async function getJson(path) {
  const response = await request(path, {}, { impatient: true });
  return response.json();
}

function post(path, value, { signal, insist } = {}) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(value) };
  return request(path, { ...options, signal }, { insist });
}

export const fetchFigures = () => getJson("monitor");
export const fetchProps = () => getJson("props");

export async function fetchModels() {
  return (await getJson("v1/models")).data;
}

/** The name under which the prompt cache keeps the conversation of this request. */
export async function fetchHandle(chatRequest) {
  const response = await post("cache/handle", chatRequest);
  return (await response.json()).handle;
}

/** Returns false if it must be asked again, because one of the conversations is still being answered. */
export async function eraseHandles(handles) {
  const response = await post("cache/erase", { handles });
  return (await response.json()).complete;
}

export async function parseMarkdown(text) {
  const response = await request("markdown", { method: "POST", body: text });
  return response.json();
}

/** Yields the JSON of each server-sent event of a chat completion, up to [DONE], and null for a keep-alive. */
export async function* streamChat(chatRequest, signal) {
  const body = { ...chatRequest, stream: true, return_progress: true, timings_per_token: true };
  const response = await post("v1/chat/completions", body, { signal, insist: true });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    if (lines.some((line) => line.startsWith(":"))) yield null;
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw refusal(event.error, 500);
      yield event;
    }
  }
}
