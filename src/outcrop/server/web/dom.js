// Every node on the page is made here, and strings only ever become text.

const COPIED_MS = 1500;
const DOWNLOAD_MS = 60_000;

export const byId = (id) => document.getElementById(id);

/** Among the attributes, a function is an event's listener, and a name that starts with "--" is a CSS variable. */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child) node.append(child);
  }
  return node;
}

export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function mathml(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/1998/Math/MathML", tag), attributes, children);
}

export function button(label, click, attributes = {}) {
  return element("button", { type: "button", click, ...attributes }, label);
}

/** An unchanged text is left alone, or it would lose a selection, and a screen reader would announce it again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Browsers offer the clipboard API only on localhost and over HTTPS, so the older way is tried first. */
async function copy(text) {
  function putText(event) {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }
  document.addEventListener("copy", putText);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", putText);
  if (copied) return true;
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return false;
  }
}

export function copyButton(getText) {
  async function click() {
    setText(node, (await copy(getText())) ? "Copied" : "The browser refused");
    setTimeout(() => setText(node, "Copy"), COPIED_MS);
  }
  const node = button("Copy", click, { class: "quiet" });
  return node;
}

export function downloadJson(fileName, value) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(value)], { type: "application/json" }));
  element("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export function hideNotice(id) {
  byId(`notice-${id}`)?.remove();
}

/** It takes the place of any other notice with this id. One that says the same already stays, with its focus. */
export function showNotice(id, text, ...buttons) {
  if (byId(`notice-${id}`)?.firstChild.textContent === text) return;
  hideNotice(id);
  byId("notices").append(element("p", { id: `notice-${id}` }, element("span", {}, text), buttons));
}
