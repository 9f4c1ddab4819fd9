// The dialog in which a message is edited.

import { byId, setText } from "./dom.js";

const dialog = byId("editor");
const field = byId("edited");

/** Owns #editor. While that is open, `edit` has the message's id and the text so far. */
export class Editor {
  #message = null;
  #changed;

  /** `changed` is called whenever `edit` has changed, and `save` is given the message and its new text. */
  constructor({ changed, save }) {
    this.#changed = changed;
    field.addEventListener("input", changed);
    byId("editor-form").addEventListener("submit", (event) => {
      event.preventDefault();
      const message = this.#message;
      this.#close();
      save(message, field.value);
    });
    byId("cancel-edit").addEventListener("click", () => this.#cancel());
    // The dialog's own cancel event cannot be refused twice in a row.
    dialog.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.preventDefault();
      this.#cancel();
    });
    dialog.addEventListener("close", () => {
      if (this.#message) dialog.showModal(); // The browser has closed it, as for a phone's Back button.
    });
  }

  get edit() {
    return this.#message && { messageId: this.#message.id, text: field.value };
  }

  open(message, { text = message.content, sends }) {
    this.#message = message;
    field.value = text;
    field.required = !message.images?.length;
    setText(byId("save-edit"), sends ? "Save and send" : "Save");
    dialog.showModal();
    this.#changed();
  }

  #cancel() {
    if (field.value === this.#message.content || confirm("Discard your changes?")) this.#close();
  }

  #close() {
    this.#message = null;
    dialog.close();
    this.#changed();
  }
}
