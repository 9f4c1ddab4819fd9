// Comments, strings, numbers and keywords, by rules that most languages share.

import { h } from "./dom.js";

const MOST_CHARACTERS = 50_000;
const PLAIN = /^(|text|txt|plain|plaintext|markdown|md|diff|log|csv)$/;
const HASH_COMMENTS = /^(py|python3?|sh|bash|zsh|shell|console|ruby|rb|perl|r|ya?ml|toml|ini|(make|docker)file)$/;
const KEYWORDS = `and as async await break case catch class const continue def default del do done elif else enum except
  export extends false False fi finally fn for from func function if impl import in interface is lambda let match mut
  new nil None not null or package pass private pub public raise return self static struct switch then this throw true
  True try type use var void while with yield SELECT FROM WHERE JOIN GROUP ORDER BY INSERT UPDATE`.split(/\s+/);

export function highlight(code, language) {
  if (PLAIN.test(language) || code.length > MOST_CHARACTERS) return [code];
  const dashes = /^(sql|lua|haskell)$/.test(language);
  const rules = {
    comment: HASH_COMMENTS.test(language) ? /(?<!\S)#.*/ : dashes ? /--.*/ : /(?<!:)\/\/.*|\/\*[^]*?(?:\*\/|$)/,
    string: /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n]){0,200}'|`[^`]*`/,
    number: /\b\d[\w.]*/,
    keyword: new RegExp(`\\b(?:${KEYWORDS.join("|")})\\b`),
    call: /\b[A-Za-z_]\w*(?=\()/,
  };
  const pattern = new RegExp(Object.values(rules).map((rule) => `(${rule.source})`).join("|"));
  const kinds = [null, ...Object.keys(rules)]; // split gives plain text, then one entry for each group
  const node = (text, kind) => (text && kind ? h("span", { class: kind }, text) : text);
  return code.split(pattern).map((text, i) => node(text, kinds[i % kinds.length]));
}
