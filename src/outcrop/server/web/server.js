// Requests to the server that sent the page, with its API key.

import { $, button, notify } from "./dom.js";

const KEY = "outcrop.key.1";
let key = "", asking = null, declined = false;
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {} // storage may be blocked, and then the key lasts as long as the page

function askForKey() {
  return (asking ??= new Promise((resolve) => {
    const dialog = $("ask-key");
    $("key-problem").textContent = key ? "That key was refused. Try again." : "It is the one given to --api-key.";
    dialog.returnValue = $("key").value = "";
    dialog.onclose = () => {
      asking = null;
      declined = !dialog.returnValue;
      notify("key", declined && "This server needs an API key.", button("Enter it", askForKey));
      if (!declined) key = $("key").value.trim();
      try {
        sessionStorage.setItem(KEY, key);
      } catch {}
      resolve(!declined);
    };
    dialog.showModal();
  }));
}

/** Throws errors that can be shown as they are. */
export async function call(path, body, signal) {
  const used = key, headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const sent = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal };
  const response = await fetch(path, sent).catch(() => {
    throw new Error("The server cannot be reached. Check that outcrop serve is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (used !== key || ((body || !declined) && (await askForKey()))) return call(path, body, signal);
    throw new Error("This server needs an API key.");
  }
  throw refusal((await response.json().catch(() => null))?.error, response.status);
}

function refusal(error, status) {
  if (error?.n_ctx || error?.code === "context_length_exceeded") {
    return new Error("This conversation is too long for the model's context. Start a new one, or raise --max-context.");
  }
  return new Error(error?.message ?? `The server answered with status ${status}.`);
}

/** The JSON of each server-sent event, up to [DONE]. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw refusal(event.error, 500);
      yield event;
    }
  }
}
