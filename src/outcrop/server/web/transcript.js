// Draws the messages of the conversation that is on show.

import { button, byId, copyButton, element, setText } from "./dom.js";
import { thumbnail } from "./images.js";
import { MarkdownView } from "./markdown.js";
import { answerOf, turnsOf } from "./turns.js";

const NEAR_END_PIXELS = 40;

function scrollToEnd() {
  byId("scroll").scrollTop = byId("scroll").scrollHeight;
}

/** Makes a change and keeps the end in view, unless the reader has scrolled away from it. */
function keepingEndInView(change) {
  const box = byId("scroll");
  const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_END_PIXELS;
  change();
  if (wasAtEnd) scrollToEnd();
}

// A view is a `node`, and a function that will `update` it from the message and, while that is written, its Answer.
// `actions` has the functions that `retry`, and that `edit` and `remove` a message.

function messageButtons(getMessage, { edit, remove }) {
  return {
    copy: copyButton(() => getMessage().content),
    edit: button("Edit", () => edit(getMessage()), { class: "quiet" }),
    remove: button("Delete", () => remove(getMessage()), { class: "quiet" }),
  };
}

/** A question never changes, since an edit makes a new one. */
function questionView(message, actions) {
  const bubble = element("div", { class: "user" }, (message.images ?? []).map(thumbnail), message.content);
  const { copy, edit, remove } = messageButtons(() => message, actions);
  const again = button("Answer it", actions.retry, { class: "quiet again" });
  const footer = element("footer", {}, copy, edit, remove, again);
  return { node: element("article", { class: "question" }, bubble, footer), update: () => {} };
}

function answerView(first, actions) {
  let shown = first;
  const reasoningNode = element("div", { class: "prose" });
  const contentNode = element("div", { class: "prose" });
  const reasoning = new MarkdownView(reasoningNode, keepingEndInView);
  const content = new MarkdownView(contentNode, keepingEndInView);
  const summary = element("summary");
  const details = element("details", { toggle: showReasoning }, summary, reasoningNode);
  const error = element("p", { class: "error" });
  const progress = element("progress", { "aria-label": "Prompt read" });
  const note = element("span");
  const { copy, edit, remove } = messageButtons(() => shown, actions);
  const again = button("Try again", actions.retry, { class: "quiet again" });
  const footer = element("footer", {}, progress, note, element("span", {}, copy, edit, remove, again));

  function showReasoning() {
    if (details.open) reasoning.show(shown.reasoning ?? "");
  }

  function update(message, live) {
    shown = message;
    details.hidden = !message.reasoning;
    setText(summary, live && !message.content ? "Thinking…" : "Reasoning");
    showReasoning();
    content.show(message.content);
    setText(error, message.error ?? "");
    setText(note, live?.status ?? message.note ?? "");
    progress.hidden = !live || live.prefillShare === null;
    progress.value = live?.prefillShare || 0;
    copy.hidden = Boolean(live) || !message.content;
    edit.hidden = copy.hidden;
    remove.hidden = Boolean(live);
    again.hidden = Boolean(live);
  }

  return { node: element("article", { class: "assistant" }, details, contentNode, error, footer), update };
}

function earlierAnswerView(message, actions) {
  const { node, update } = answerView(message, actions);
  node.querySelector(".again").remove();
  return { node: element("details", { class: "earlier" }, element("summary", {}, "Earlier answer"), node), update };
}

/**
 * Owns the children of #messages.
 *
 * A message keeps its view for as long as its conversation is on show, so drawing again disturbs no selection.
 */
export class Transcript {
  #actions;
  #chatId = null;
  #views = new Map();

  constructor(actions) {
    this.#actions = actions;
  }

  /** `running` is this tab's Answer, if it has one under way in any conversation. */
  show(chat, running) {
    const isAnotherChat = chat.id !== this.#chatId;
    if (isAnotherChat) this.#views.clear();
    this.#chatId = chat.id;
    keepingEndInView(() => this.#draw(chat.messages, running));
    if (isAnotherChat) scrollToEnd();
  }

  /** This is cheaper than `show`, for when only the running answer has changed. */
  showProgress(running) {
    const view = this.#views.get(`answer ${running.message.id}`);
    if (view) keepingEndInView(() => view.update(running.message, running));
  }

  showEnd() {
    scrollToEnd();
  }

  #draw(messages, running) {
    const makers = { question: questionView, answer: answerView, earlier: earlierAnswerView };
    const views = new Map();
    for (const [kind, message] of shownMessages(messages)) {
      const key = `${kind} ${message.id}`;
      const view = this.#views.get(key) ?? makers[kind](message, this.#actions);
      view.update(message, message === running?.message ? running : null);
      views.set(key, view);
    }
    const isSame = [...views.keys()].join() === [...this.#views.keys()].join();
    if (!isSame || !views.size) byId("messages").replaceChildren(...[...views.values()].map((view) => view.node));
    this.#views = views;
  }
}

/** Each message with its kind of view. A turn shows its answer and its latest attempt, and folds the others away. */
function* shownMessages(messages) {
  for (const turn of turnsOf(messages)) {
    if (turn.question) yield ["question", turn.question];
    const answer = answerOf(turn);
    for (const attempt of turn.attempts) {
      if (attempt === answer || attempt === turn.attempts.at(-1)) yield ["answer", attempt];
      else if (attempt.content || attempt.reasoning) yield ["earlier", attempt];
    }
  }
}
