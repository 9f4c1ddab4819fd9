// The dialog that lists the conversations. A row holds only an id, because the conversation may change while it shows.

import { button, byId, downloadJson, element } from "./dom.js";
import { withImages } from "./images.js";
import * as store from "./store.js";
import { titleOf } from "./turns.js";

function row(chat, shownId, { open, discard }) {
  const { id } = chat;
  const date = new Date(chat.updated).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const label = [element("span", {}, titleOf(chat)), element("small", {}, date)];
  function choose() {
    open(id);
    byId("history").close();
  }
  async function download() {
    downloadJson("outcrop-conversation.json", await withImages(store.read(id)));
  }
  function confirmAndDiscard() {
    if (confirm(`Delete “${titleOf(store.read(id))}”?`)) discard(id);
  }
  return element(
    "li",
    { "data-id": id },
    button(label, choose, { class: "open", "aria-current": id === shownId }),
    button("Download", download, { class: "quiet" }),
    button("Delete", confirmAndDiscard, { class: "quiet" }),
  );
}

/** `actions` has the functions that `open` and `discard` a conversation, given its id. */
export function openHistory(shownId, actions) {
  byId("conversations").replaceChildren(...store.readAll().map((chat) => row(chat, shownId, actions)));
  byId("history").showModal();
}

/** The other rows stay where they are, so that none moves under the pointer when another tab saves. */
export function dropDeletedRows() {
  for (const item of [...byId("conversations").children]) {
    if (store.isDeleted(item.dataset.id)) item.remove();
  }
}
