// The chat: one conversation on show, and at most one answer under way.

import { $, button, copyButton, count, download, h, speed, write } from "./dom.js";
import { render } from "./markdown.js";
import { call, events } from "./server.js";
import * as store from "./store.js";

const SAVE_MS = 2000; // between saves of an answer that is being written
let chat, running = null;

const titleOf = ({ messages }) => messages[0]?.content.trim().split("\n")[0].slice(0, 100) ?? "New conversation";

/** An answer's node, and a function that brings it up to date. */
function answerView(message) {
  const thought = h("div", { class: "prose" }), prose = h("div", { class: "prose" }), summary = h("summary");
  const reasoning = h("details", { toggle: () => update() }, summary, thought), error = h("p", { class: "error" });
  const bar = h("progress", { "aria-label": "Prompt read" }), note = h("span");
  const copy = copyButton(() => message.content);
  const again = button("Try again", () => (chat.messages.pop(), answer()), { class: "quiet again" });
  const node = h("article", { class: "assistant" }, reasoning, prose, error, h("footer", {}, bar, note, copy, again));
  function update() {
    const live = running?.message === message, { progress, status } = live ? running : {};
    reasoning.hidden = !message.reasoning;
    write(summary, live && !message.content ? "Thinking…" : "Reasoning");
    if (reasoning.open) render(thought, message.reasoning);
    render(prose, message.content);
    write(error, message.error ?? "");
    write(note, status ?? message.note ?? "");
    bar.hidden = progress === undefined;
    bar.value = progress || 0;
    copy.hidden = live || !message.content;
    again.hidden = live;
  }
  update();
  return { node, update };
}

function view(message) {
  if (message.role === "user") return h("article", { class: "user" }, message.content);
  const { node, update } = answerView(message);
  if (running?.message === message) running.update = update;
  return node;
}

function show(shown) {
  chat = shown.id === running?.chat.id ? running.chat : shown;
  write($("title"), titleOf(chat));
  $("messages").replaceChildren(...chat.messages.map(view));
  $("scroll").scrollTop = $("scroll").scrollHeight;
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const box = $("scroll"), atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 40;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

function summarise(timings, reason) {
  const { predicted_n: written, predicted_per_second: rate, prompt_n: read, cache_n: reused } = timings;
  return [
    `${count(written)} token${written === 1 ? "" : "s"}` + (rate ? ` at ${speed(rate)} a second` : ""),
    `${count(reused)} of ${count(read + reused)} prompt tokens reused`,
    reason === "length" && "cut off at the token limit",
  ].filter(Boolean).join(" · ");
}

function take(run, { choices, prompt_progress: prompt, timings }) {
  const { message } = run, { delta, finish_reason: reason } = choices?.[0] ?? {};
  if (prompt && !run.began) {
    run.progress = prompt.processed / prompt.total;
    run.status = `Reading the prompt: ${count(prompt.processed)} of ${count(prompt.total)} tokens`;
  }
  if (delta?.content || delta?.reasoning_content) {
    message.content += delta.content ?? "";
    message.reasoning += delta.reasoning_content ?? "";
    Object.assign(run, { began: true, progress: undefined, status: "Writing…" });
  }
  if (timings?.predicted_n > 1) run.status = `${speed(timings.predicted_per_second)} tokens a second`;
  run.timings = timings ?? run.timings;
  run.reason = reason ?? run.reason;
}

async function answer() {
  if (running) return;
  const messages = chat.messages
    .filter(({ content }) => content)
    .map(({ role, content, reasoning }) => ({ role, content, ...(reasoning && { reasoning_content: reasoning }) }));
  // This note is what stays if the page closes before the end.
  const message = { role: "assistant", content: "", reasoning: "", note: "Interrupted" };
  const run = (running = { chat, message, stop: new AbortController(), status: "Waiting for the model…" });
  chat.messages.push(message);
  store.save(chat);
  show(chat);
  setBusy(true);
  $("input").focus();
  const saving = setInterval(() => store.save(run.chat), SAVE_MS);
  try {
    const body = { messages, stream: true, return_progress: true, timings_per_token: true };
    for await (const event of events(await call("v1/chat/completions", body, run.stop.signal))) {
      take(run, event);
      run.frame ??= requestAnimationFrame(() => ((run.frame = null), following(run.update)));
    }
    message.note = run.timings ? summarise(run.timings, run.reason) : "";
  } catch (error) {
    if (run.stop.signal.aborted) message.note = "Stopped";
    else if (!run.leaving) Object.assign(message, { note: "", error: error.message });
  }
  clearInterval(saving);
  running = null;
  if (!run.deleted) store.save(run.chat);
  following(run.update);
  setBusy(false);
  write($("announce"), message.error ?? `The answer has ended. ${message.note}`);
}

function setBusy(busy) {
  write($("send"), busy ? "Stop" : "Send");
  $("chat").classList.toggle("busy", busy);
}

function send() {
  if (running || !$("input").value.trim()) return;
  const last = chat.messages.at(-1), content = $("input").value;
  // Many templates refuse two user turns in a row, so a question that got no answer takes in the next.
  if (last && !last.content) chat.messages.pop();
  if (chat.messages.at(-1)?.role === "user") chat.messages.at(-1).content += `\n\n${content}`;
  else chat.messages.push({ role: "user", content });
  $("input").value = "";
  fit();
  answer();
}

function fit() {
  $("input").style.height = "auto";
  $("input").style.height = `${$("input").scrollHeight}px`;
}

function discard(each) {
  if (!confirm(`Delete “${titleOf(each)}”?`)) return;
  if (running?.chat.id === each.id) Object.assign(running, { deleted: true }).stop.abort();
  store.remove(each);
  if (each.id === chat.id) show(store.create());
  listConversations();
}

function listConversations() {
  const row = (each) => {
    const when = h("small", {}, new Date(each.updated).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }));
    const open = () => (show(each), $("history").close());
    return h(
      "li",
      {},
      button([h("span", {}, titleOf(each)), when], open, { class: "open", "aria-current": each.id === chat.id }),
      button("Download", () => download("outcrop-conversation.json", JSON.stringify(each)), { class: "quiet" }),
      button("Delete", () => discard(each), { class: "quiet" }),
    );
  };
  $("conversations").replaceChildren(...store.all().map(row));
}

export function startChat() {
  show(store.all()[0] ?? store.create());
  store.watch((changed) => changed.id === chat.id && show(changed));
  $("composer").onsubmit = (event) => (event.preventDefault(), running ? running.stop.abort() : send());
  $("input").oninput = fit;
  $("input").onkeydown = (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) event.preventDefault(), send();
  };
  $("chat").addEventListener("keydown", (event) => event.key === "Escape" && running?.stop.abort());
  $("new").onclick = () => (show(store.create()), $("input").focus());
  $("open-history").onclick = () => (listConversations(), $("history").showModal());
  addEventListener("beforeunload", () => running && (running.leaving = true)); // the browser is about to cut it off
  addEventListener("pagehide", () => running && store.save(running.chat));
}
