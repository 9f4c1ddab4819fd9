// Every node on the page is made here, and strings only ever become text.

export const $ = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
export const button = (label, click, attributes = {}) => h("button", { type: "button", click, ...attributes }, label);

export function write(node, text) {
  if (node.textContent !== text) node.textContent = text; // or it would lose a selection, and be announced again
}

export const sum = (items, of = (item) => item) => items.reduce((total, item) => total + of(item), 0);
export const count = (n) => Math.round(n).toLocaleString("en");
export const speed = (n) => (n < 100 ? n.toFixed(1) : count(n));
export const percent = (share) => `${(100 * share).toFixed(share > 0.9995 ? 0 : 1)}%`;
export const size = (bytes) =>
  bytes < 2 ** 30 ? `${count(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;

export function copyButton(text) {
  const node = button("Copy", async () => {
    // Browsers offer the clipboard API only on localhost and over HTTPS.
    const put = (event) => (event.clipboardData.setData("text/plain", text()), event.preventDefault());
    document.addEventListener("copy", put);
    let done = document.execCommand("copy");
    document.removeEventListener("copy", put);
    done ||= await navigator.clipboard?.writeText(text()).then(() => true, () => false);
    node.textContent = done ? "Copied" : "The browser refused";
    setTimeout(() => (node.textContent = "Copy"), 1500);
  }, { class: "quiet" });
  return node;
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Shows a notice in place of any other with this id. Without a text it only removes that one. */
export function notify(id, text, ...buttons) {
  $(`notice-${id}`)?.remove();
  if (text) $("notices").append(h("p", { id: `notice-${id}` }, h("span", {}, text), buttons));
}
