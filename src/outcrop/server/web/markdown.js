// Markdown to DOM nodes. HTML in it stays text, an image becomes a link, and unfinished input is fine.

import { copyButton, h } from "./dom.js";
import { highlight } from "./highlight.js";

const MOST_DEPTH = 12, MOST_COLUMNS = 64;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})(.*)/, HEADING = /^ {0,3}(#{1,6}) +(.*)/, QUOTE = /^ {0,3}> ?/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/, ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
// Each span has a greatest length, so that a flood of unclosed marks takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,4})(?!`)(?<code>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /(?<bare>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?'")\]*])/,
    /(?<mark>\*{2,3}|~~)(?![\s*])(?<marked>[^]{1,600}?)(?<!\s)\k<mark>(?!\*)/,
    /\*(?![\s*])(?<slanted>(?:[^*]|\*\*){1,600})(?<!\s)\*/,
    /(?<!\w)(?<low>_{1,3})(?![\s_])(?<lowered>[^]{1,600}?)(?<!\s)\k<low>(?!\w)/,
  ].map((part) => part.source).join("|"),
  "g",
);

function link(target, children, source) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return source;
  return h("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, children);
}

function span({ 0: source, groups: found }, depth) {
  if (found.escaped) return found.escaped;
  if (found.code) return h("code", {}, found.code);
  if (found.bare) return link(found.bare, found.bare);
  if (found.target) return link(found.target, inline(found.label || found.target, depth + 1), source);
  const mark = found.mark ?? found.low ?? "*";
  const inner = inline(found.marked ?? found.lowered ?? found.slanted, depth + 1);
  if (mark === "~~") return h("del", {}, inner);
  return mark.length === 1 ? h("em", {}, inner) : h("strong", {}, mark.length === 3 ? h("em", {}, inner) : inner);
}

function inline(text, depth = 0) {
  const nodes = [];
  let at = 0;
  for (const match of depth < MOST_DEPTH ? text.matchAll(INLINE) : []) {
    nodes.push(text.slice(at, match.index), span(match, depth));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

const indent = (line) => line.search(/[^ ]|$/);
const dedent = (line, most) => line.slice(Math.min(indent(line), most));
const cells = (line) =>
  line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));

function startsTable(head, rule = "") {
  if (!head.includes("|") || !rule.includes("-")) return false;
  const marks = cells(rule), columns = cells(head).length;
  return marks.length === columns && columns <= MOST_COLUMNS && marks.every((mark) => /^:?-+:?$/.test(mark));
}

function table([head, rule, ...body]) {
  const aligned = cells(rule).map((mark) => (mark.endsWith(":") ? (mark.startsWith(":") ? "center" : "right") : null));
  const row = (tag, line) => h("tr", {}, cells(line).map((cell, i) => h(tag, { class: aligned[i] }, inline(cell))));
  const rows = [h("thead", {}, row("th", head)), h("tbody", {}, body.map((line) => row("td", line)))];
  return h("div", { class: "table" }, h("table", {}, rows));
}

function codeBlock(code, info) {
  const language = info.toLowerCase().match(/^\w*/)[0];
  const caption = h("figcaption", {}, h("span", {}, info), copyButton(() => code));
  return h("figure", {}, caption, h("pre", { tabindex: 0 }, h("code", {}, highlight(code, language))));
}

function list(lines, depth) {
  const [, { length: margin }, marker] = lines[0].match(ITEM), items = [];
  let width = 0;
  for (const line of lines) {
    const item = indent(line) < margin + 2 && line.match(ITEM);
    if (item) items.push([line.slice((width = item[0].length))]);
    else items.at(-1).push(dedent(line, width));
  }
  const start = parseInt(marker), nodes = items.map((item) => h("li", {}, nested(item, depth)));
  return Number.isNaN(start) ? h("ul", {}, nodes) : h("ol", { start }, nodes);
}

const nested = (lines, depth) =>
  depth < MOST_DEPTH ? [...blocks(lines, depth + 1)].map(({ build }) => build()) : lines.join("\n");

/** Where the block that starts at line `at` ends, and how to build it from its lines. */
function block(lines, at, depth) {
  const line = lines[at], fence = line.match(FENCE), heading = line.match(HEADING), item = line.match(ITEM);
  const until = (ends, end = at + 1) => {
    while (end < lines.length && !ends(lines[end], end)) end++;
    return end;
  };
  if (fence) {
    const end = until((each) => each.trim().startsWith(fence[2]) && /^(`+|~+)$/.test(each.trim()));
    const code = () => lines.slice(at + 1, end).map((each) => dedent(each, fence[1].length)).join("\n");
    return [end + 1, () => codeBlock(code(), fence[3].trim())];
  }
  if (heading) return [at + 1, () => h(`h${Math.min(heading[1].length + 2, 6)}`, {}, inline(heading[2]))];
  if (RULE.test(line)) return [at + 1, () => h("hr")];
  if (QUOTE.test(line)) {
    const build = (own) => h("blockquote", {}, nested(own.map((each) => each.replace(QUOTE, "")), depth));
    return [until((each) => !QUOTE.test(each)), build];
  }
  if (item) {
    const sibling = (each) => !RULE.test(each) && each.match(ITEM)?.[2].at(-1) === item[2].at(-1);
    const outside = (each) => each.trim() && indent(each) < item[1].length + 2 && !sibling(each);
    return [until(outside), (own) => list(own, depth)];
  }
  if (startsTable(line, lines[at + 1])) return [until((each) => !each.includes("|"), at + 2), table];
  const starts = [FENCE, HEADING, RULE, QUOTE, ITEM];
  const interrupts = (each, i) =>
    !each.trim() || starts.some((start) => start.test(each)) || startsTable(each, lines[i + 1]);
  return [until(interrupts), (own) => h("p", {}, inline(own.join("\n")))];
}

function* blocks(lines, depth) {
  for (let at = 0; at < lines.length; at++) {
    if (!lines[at].trim()) continue;
    const [end, build] = block(lines, at, depth), own = lines.slice(at, end);
    yield { source: own.join("\n"), build: () => build(own) };
    at = end - 1;
  }
}

const sources = new WeakMap();

/** Blocks that have not changed keep their nodes, so a selection in them outlasts the next token. */
export function render(target, text) {
  let node = target.firstChild;
  for (const { source, build } of blocks(text.split(/\r\n?|\n/), 0)) {
    if (!node || sources.get(node) !== source) {
      const fresh = build();
      sources.set(fresh, source);
      node ? node.replaceWith(fresh) : target.append(fresh);
      node = fresh;
    }
    node = node.nextSibling;
  }
  while (node?.nextSibling) node.nextSibling.remove();
  node?.remove();
}
