// The images that wait to be sent with the next message.

import { button, byId, element, hideNotice, showNotice } from "./dom.js";
import { addImage, removeImages, thumbnail } from "./images.js";
import { isChosenLoaded } from "./models.js";
import { fetchProps } from "./server.js";

const READS_ONLY_TEXT = "This model reads only text. To send images, start the server with a vision tower (--mmproj).";

/** Nothing is known of a model that is not loaded, so it gets the benefit of the doubt. */
async function maySeeImages() {
  const props = isChosenLoaded() ? await fetchProps().catch(() => null) : null;
  return props?.modalities.vision ?? true;
}

/** Owns the children of #attachments, and takes what is pasted or dropped on the chat. */
export class Attachments {
  ids = [];
  #changed;

  constructor(changed) {
    this.#changed = changed;
    byId("chat").addEventListener("paste", (event) => {
      // A copy from a spreadsheet or a document brings a picture of its text as well.
      if (!event.clipboardData.getData("text/plain")) this.#take(event, event.clipboardData.files);
    });
    byId("chat").addEventListener("drop", (event) => this.#take(event, event.dataTransfer.files));
    byId("chat").addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
  }

  show(ids) {
    this.ids = ids;
    const item = (id) =>
      element(
        "li",
        {},
        thumbnail(id),
        button("Remove", () => this.#remove(id), { class: "quiet" }),
      );
    byId("attachments").replaceChildren(...ids.map(item));
  }

  #remove(id) {
    this.show(this.ids.filter((other) => other !== id));
    this.#changed();
    removeImages([id]);
  }

  async #take(event, fileList) {
    const files = [...fileList];
    if (!files.length) return;
    event.preventDefault();
    hideNotice("image");
    try {
      if (!(await maySeeImages())) throw new Error(READS_ONLY_TEXT);
      for (const file of files) {
        const id = await addImage(file);
        this.show([...this.ids, id]);
        this.#changed();
      }
    } catch (error) {
      showNotice(
        "image",
        error.message,
        button("Close", () => hideNotice("image")),
      );
    }
  }
}
