// An answer that is under way.

import { dataUrlsOf } from "./images.js";
import { count, speed } from "./numbers.js";
import { streamChat } from "./server.js";
import * as store from "./store.js";
import { promptOf } from "./turns.js";

const SAVE_INTERVAL_MS = 2000;

function summarise(timings, finishReason) {
  const tokens = timings.predicted_n === 1 ? "1 token" : `${count(timings.predicted_n)} tokens`;
  const parts = [
    timings.predicted_per_second ? `${tokens} at ${speed(timings.predicted_per_second)} a second` : tokens,
    `${count(timings.cache_n)} of ${count(timings.prompt_n + timings.cache_n)} prompt tokens reused`,
  ];
  if (finishReason === "length") parts.push("cut off at the token limit");
  return parts.join(" · ");
}

/** Owns one assistant `message`: it fills it from the server's stream, and saves it as it grows. */
export class Answer {
  // Other tabs show this note meanwhile, and it stays if the page closes before the end.
  message = { id: store.newId(), role: "assistant", content: "", reasoning: "", note: "Unfinished" };
  status = "Waiting for the model…";
  prefillShare = null; // This is a number only while the prompt is being read.
  #abort = new AbortController();
  #timings = null;
  #finishReason = null;
  #pageIsClosing = false;

  constructor(chatId) {
    this.chatId = chatId;
  }

  /** Answers the conversation's last question, and calls `changed` at each step. It never throws. */
  async write(changed) {
    const { messages } = store.read(this.chatId);
    this.message.questionId = messages.findLast((message) => message.role === "user")?.id;
    const save = () => store.save(this.chatId, this.message);
    const listening = new AbortController();
    const noteClosing = () => {
      this.#pageIsClosing = true; // The browser is about to cut the stream off, which is no error.
    };
    addEventListener("beforeunload", noteClosing, { signal: listening.signal });
    addEventListener("pagehide", save, { signal: listening.signal });
    const saving = setInterval(save, SAVE_INTERVAL_MS);
    save();
    try {
      const prompt = promptOf(messages, await dataUrlsOf(messages));
      for await (const event of streamChat(prompt, this.#abort.signal)) {
        this.#take(event);
        changed();
      }
      this.message.note = this.#timings ? summarise(this.#timings, this.#finishReason) : "";
    } catch (error) {
      this.#noteFailure(error);
    }
    clearInterval(saving);
    listening.abort();
    save();
  }

  stop() {
    this.#abort.abort();
  }

  #take({ choices, prompt_progress: progress, timings }) {
    const { delta, finish_reason: finishReason } = choices?.[0] ?? {};
    const { message } = this;
    if (progress && !message.content && !message.reasoning) {
      this.prefillShare = progress.processed / progress.total;
      this.status = `Reading the prompt: ${count(progress.processed)} of ${count(progress.total)} tokens`;
    }
    if (delta?.content || delta?.reasoning_content) {
      message.content += delta.content ?? "";
      message.reasoning += delta.reasoning_content ?? "";
      this.prefillShare = null;
      this.status = "Writing…";
    }
    if (timings?.predicted_n > 1) this.status = `${speed(timings.predicted_per_second)} tokens a second`;
    this.#timings = timings ?? this.#timings;
    this.#finishReason = finishReason ?? this.#finishReason;
  }

  #noteFailure(error) {
    if (this.#abort.signal.aborted) {
      this.message.note = "Stopped";
    } else if (!this.#pageIsClosing) {
      this.message.note = "";
      this.message.error = error.message;
    }
  }
}
