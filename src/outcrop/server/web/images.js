// The images of messages and drafts. They are too large for localStorage, so they lie in IndexedDB, under ids.

import { element } from "./dom.js";
import { newId } from "./store.js";

const DATABASE = "outcrop.images.1";
const TABLE = "images";
const KNOWN_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// Every turn sends all of a conversation's images again, so a larger file is redrawn as a JPEG.
const MAX_UNCHANGED_BYTES = 2 << 20;
const MAX_REDRAWN_SIDE = 2560;
const JPEG_QUALITY = 0.92;

let database = null;

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function openDatabase() {
  const request = indexedDB.open(DATABASE);
  request.onupgradeneeded = () => request.result.createObjectStore(TABLE);
  return resultOf(request);
}

/** Returns the result of the request that `ask` makes, once its transaction has been committed. */
async function inTable(mode, ask) {
  database ??= openDatabase();
  const transaction = (await database).transaction(TABLE, mode);
  const request = ask(transaction.objectStore(TABLE));
  transaction.commit(); // Otherwise a reload in the next moment would undo it.
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

const readBlob = (id) => inTable("readonly", (table) => table.get(id)).catch(() => undefined);

function redrawn(bitmap) {
  const scale = Math.min(MAX_REDRAWN_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const canvas = new OffscreenCanvas(Math.ceil(scale * bitmap.width), Math.ceil(scale * bitmap.height));
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}

/** Stores a file that the user gave, and returns its id. Throws errors that can be shown as they are. */
export async function addImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const suits = KNOWN_TYPES.includes(file.type) && file.size <= MAX_UNCHANGED_BYTES;
  // A stored File would be only a reference, and lose its contents with the file on the disk.
  const blob = suits ? new Blob([await file.arrayBuffer()], { type: file.type }) : await redrawn(bitmap);
  const id = newId();
  await inTable("readwrite", (table) => table.put(blob, id)).catch(() => {
    throw new Error("The browser's storage is full or blocked, so the image cannot be kept.");
  });
  return id;
}

export function removeImages(ids) {
  for (const id of ids) inTable("readwrite", (table) => table.delete(id)).catch(() => {});
}

export const imageIdsOf = (messages) => messages.flatMap((message) => message.images ?? []);

async function dataUrl(id) {
  const blob = await readBlob(id);
  if (!blob) return null;
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  await new Promise((resolve) => reader.addEventListener("loadend", resolve));
  return reader.result;
}

/** Each image of these messages as a data URL, by its id. One that the browser has lost is null. */
export async function dataUrlsOf(messages) {
  const entries = imageIdsOf(messages).map(async (id) => [id, await dataUrl(id)]);
  return Object.fromEntries(await Promise.all(entries));
}

/** A conversation with its images inside it, for a download. */
export async function withImages(chat) {
  return imageIdsOf(chat.messages).length ? { ...chat, images: await dataUrlsOf(chat.messages) } : chat;
}

export function thumbnail(id) {
  const node = element("img", { class: "thumbnail", alt: "An attached image" });
  node.addEventListener("load", () => URL.revokeObjectURL(node.src));
  readBlob(id).then((blob) => {
    if (blob) node.src = URL.createObjectURL(blob);
    else node.alt = "An image that this browser no longer has";
  });
  return node;
}
