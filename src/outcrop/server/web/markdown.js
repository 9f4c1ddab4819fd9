// Shows Markdown. The server parses it into a tree (see markdown/tree.py), whose strings only ever become text here.

import { copyButton, element, mathml, sleep } from "./dom.js";
import { parseMarkdown } from "./server.js";

const MIN_PAUSE_MS = 60;
const PAUSE_PER_WORK = 3; // Pauses last this much longer than parsing took, which leaves the server's CPU to the model.
const MAX_PAUSE_MS = 1000;
const OPEN_BLOCKS = 2; // More text can change the last block, and can join it to the one before.

function codeBlock(info, children) {
  const code = element("code", {}, children);
  const copy = copyButton(() => code.textContent);
  const caption = element("figcaption", {}, element("span", {}, info), copy);
  return element("figure", {}, caption, element("pre", { tabindex: 0 }, code));
}

function link({ href, title }, children) {
  const hint = title ? `${href}\n${title}` : href;
  return element("a", { href, title: hint, target: "_blank", rel: "noopener noreferrer" }, children);
}

function buildMaths(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...rest] = node;
  return mathml(tag, attributes, rest.map(buildMaths));
}

function build(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...rest] = node;
  if (tag === "math") return buildMaths(node);
  const children = rest.map(build);
  if (tag === "pre") return codeBlock(attributes.info, children);
  if (tag === "a") return link(attributes, children);
  const built = element(tag, attributes, children);
  return tag === "table" ? element("div", { class: "table" }, built) : built;
}

const plainBlock = (text) => ({ line: 0, node: ["p", { class: "plain" }, text] });

/**
 * Owns the children of one node, and keeps them in step with a text that may grow.
 *
 * One request is under way at most, and it holds only the blocks that can still change. Blocks that have not changed
 * keep their nodes, so a selection outlasts the next token. What the server cannot parse is shown as plain text.
 */
export class MarkdownView {
  #target;
  #applyChange;
  #text = "";
  #settledText = ""; // This start of the text is shown for good, by the first `#settledCount` children.
  #settledCount = 0;
  #keys = []; // For each child, this has the JSON of the node that it was built from.
  #catchingUp = null;

  /** `applyChange` is given a function that changes the page, and must call it at once. */
  constructor(target, applyChange = (change) => change()) {
    this.#target = target;
    this.#applyChange = applyChange;
  }

  /** Returns a promise that is kept when the page has caught up. */
  async show(text) {
    const normalised = text.replace(/\r\n?/g, "\n");
    if (normalised !== this.#text) {
      this.#text = normalised;
      if (!this.#keys.length) this.#replaceOpenBlocks([plainBlock(normalised)]);
      this.#catchingUp ??= this.#catchUp();
    }
    await this.#catchingUp;
  }

  async #catchUp() {
    for (;;) {
      const text = this.#text;
      const start = performance.now();
      await this.#draw(text);
      const pause = PAUSE_PER_WORK * (performance.now() - start);
      await sleep(Math.min(Math.max(pause, MIN_PAUSE_MS), MAX_PAUSE_MS));
      if (text === this.#text) break;
    }
    this.#catchingUp = null;
  }

  async #draw(text) {
    if (!text.startsWith(this.#settledText)) {
      this.#settledText = "";
      this.#settledCount = 0;
    }
    const openText = text.slice(this.#settledText.length);
    const blocks = await parseMarkdown(openText).catch(() => [plainBlock(openText)]);
    this.#replaceOpenBlocks(blocks);
    const newlySettled = blocks.length - OPEN_BLOCKS;
    if (newlySettled > 0) {
      this.#settledText += `${openText.split("\n", blocks[newlySettled].line).join("\n")}\n`;
      this.#settledCount += newlySettled;
    }
  }

  #replaceOpenBlocks(blocks) {
    this.#applyChange(() => {
      const children = [...this.#target.children];
      let index = this.#settledCount;
      for (const { node } of blocks) {
        const key = JSON.stringify(node);
        if (index >= children.length) this.#target.append(build(node));
        else if (key !== this.#keys[index]) children[index].replaceWith(build(node));
        this.#keys[index] = key;
        index += 1;
      }
      for (const surplus of children.slice(index)) surplus.remove();
      this.#keys.length = index;
    });
  }
}
