// An answer that is under way.

import { sleep } from "./dom.js";
import { dataUrlsOf } from "./images.js";
import { chosenModel, isChosenLoaded, refreshModels } from "./models.js";
import { count, speed } from "./numbers.js";
import { fetchHandle, fetchProps, ModelLoading, streamChat } from "./server.js";
import { sampling, systemMessages } from "./settings.js";
import * as store from "./store.js";
import { promptOf } from "./turns.js";

const SAVE_INTERVAL_MS = 2000;
const LOADING_RETRY_MS = 500;
const QUIET_SECONDS = 30; // By default, the server sends a keep-alive every ten.
const WAITING = "Waiting for the model…";
const LOADING = "The model is loading. Your message is sent when it is ready.";
const QUIET = `The server has gone quiet: it has sent nothing for over ${QUIET_SECONDS} seconds. Wait, or stop the answer.`;

function summarise(timings) {
  const tokens = timings.predicted_n === 1 ? "1 token" : `${count(timings.predicted_n)} tokens`;
  const written = timings.predicted_per_second
    ? `${tokens} at ${speed(timings.predicted_per_second)} a second`
    : tokens;
  return `${written} · ${count(timings.cache_n)} of ${count(timings.prompt_n + timings.cache_n)} prompt tokens reused`;
}

/** The API gives the same finish reason for both limits. */
async function whyCutOff({ cache_n: reused, prompt_n: read, predicted_n: written }) {
  const props = await fetchProps().catch(() => null);
  const isFull = reused + read + written >= props?.default_generation_settings.n_ctx;
  return isFull ? "cut off: the context is full. Delete a message, or start a new chat." : "cut off at the token limit";
}

/** Owns one assistant `message`: it fills it from the server's stream, and saves it as it grows. */
export class Answer {
  // Other tabs show this note meanwhile, and it stays if the page closes before the end.
  message = { id: store.newId(), role: "assistant", content: "", reasoning: "", note: "Unfinished" };
  prefillShare = null; // This is a number only while the prompt is being read.
  #status = isChosenLoaded() ? WAITING : LOADING;
  #isQuiet = false;
  #quietTimer = null;
  #abort = new AbortController();
  #timings = null;
  #finishReason = null;
  #pageIsClosing = false;
  #changed;

  /** `changed` is called at each step. */
  constructor(chatId, changed) {
    this.chatId = chatId;
    this.#changed = changed;
  }

  get status() {
    return this.#isQuiet ? QUIET : this.#status;
  }

  /** Answers the conversation's last question. It never throws. */
  async write() {
    const { messages } = store.read(this.chatId);
    this.message.questionId = messages.findLast((message) => message.role === "user")?.id;
    const save = () => this.#save();
    const listening = new AbortController();
    const noteClosing = () => {
      this.#pageIsClosing = true; // The browser is about to cut the stream off, which is no error.
    };
    addEventListener("beforeunload", noteClosing, { signal: listening.signal });
    addEventListener("pagehide", save, { signal: listening.signal });
    const saving = setInterval(save, SAVE_INTERVAL_MS);
    save();
    try {
      await this.#streamOnceLoaded([...systemMessages(), ...promptOf(messages, await dataUrlsOf(messages))]);
      const notes = this.#timings ? [summarise(this.#timings)] : [];
      if (this.#timings && this.#finishReason === "length") notes.push(await whyCutOff(this.#timings));
      this.message.note = notes.join(" · ");
    } catch (error) {
      this.#noteFailure(error);
    }
    clearInterval(saving);
    clearTimeout(this.#quietTimer);
    listening.abort();
    save();
  }

  stop() {
    this.#abort.abort();
  }

  #save() {
    store.save(this.chatId, this.message);
  }

  async #streamOnceLoaded(messages) {
    for (;;) {
      try {
        return await this.#stream({ model: chosenModel(), messages, ...sampling() });
      } catch (error) {
        if (!(error instanceof ModelLoading)) throw error;
      }
      this.#status = LOADING;
      this.#changed();
      await sleep(LOADING_RETRY_MS);
    }
  }

  async #stream(request) {
    let isFirst = true;
    for await (const event of streamChat(request, this.#abort.signal)) {
      if (isFirst) this.#begin(request);
      isFirst = false;
      this.#watchForQuiet();
      if (event) this.#take(event);
      this.#changed();
    }
  }

  /** The server has taken the request, so its model is the present one. */
  async #begin(request) {
    this.#status = WAITING;
    if (!isChosenLoaded()) refreshModels();
    this.#noteWaking();
    this.message.handle = await fetchHandle(request).catch(() => undefined);
    this.#save();
  }

  /** A model that was unloaded while idle is loaded again only after the stream has begun. */
  async #noteWaking() {
    await sleep(LOADING_RETRY_MS);
    const props = this.#status === WAITING ? await fetchProps().catch(() => null) : null;
    if (!props?.is_sleeping || this.#status !== WAITING) return;
    this.#status = LOADING;
    this.#changed();
  }

  #watchForQuiet() {
    this.#isQuiet = false;
    clearTimeout(this.#quietTimer);
    this.#quietTimer = setTimeout(() => {
      this.#isQuiet = true;
      this.#changed();
    }, 1000 * QUIET_SECONDS);
  }

  #take({ choices, prompt_progress: progress, timings }) {
    const { delta, finish_reason: finishReason } = choices?.[0] ?? {};
    const { message } = this;
    if (progress && !message.content && !message.reasoning) {
      this.prefillShare = progress.processed / progress.total;
      this.#status = `Reading the prompt: ${count(progress.processed)} of ${count(progress.total)} tokens`;
    }
    if (delta?.content || delta?.reasoning_content) {
      message.content += delta.content ?? "";
      message.reasoning += delta.reasoning_content ?? "";
      this.prefillShare = null;
      this.#status = "Writing…";
    }
    if (timings?.predicted_n > 1) this.#status = `${speed(timings.predicted_per_second)} tokens a second`;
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
