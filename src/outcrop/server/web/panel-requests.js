// The monitor's list of requests.

import { byId, element, setText } from "./dom.js";
import { count, duration, speed } from "./numbers.js";

const FINISHED_STATES = ["eos", "limit", "context"];
const REASON_CLASSES = { hit: "good", evicted: "bad", "no checkpoint": "bad", diverged: "bad" };

function row(request, longestTokens, now) {
  const { state, why, prompt, reused, answer, answer_speed: decodeSpeed } = request;
  const when = FINISHED_STATES.includes(state) ? `${duration(now - request.started)} ago` : state;
  const piece = (part) => element("i", { class: part, "--share": request[part] / longestTokens });
  const reason = why ? [element("em", { class: REASON_CLASSES[why.kind] }, why.kind), ` ${why.detail}`] : [];
  return element(
    "li",
    {},
    element("span", { class: "when" }, when),
    element("div", { class: "core" }, ["reused", "read", "answer"].map(piece)),
    element("span", {}, element("b", {}, count(reused)), ` of ${count(prompt)} reused`),
    element("span", {}, element("b", {}, count(answer)), decodeSpeed ? ` at ${speed(decodeSpeed)}/s` : " written"),
    element("span", { class: "why" }, reason),
  );
}

export function showRequests({ requests, now }) {
  const list = byId("requests");
  // New rows would take the user's selection away. A click leaves one too, but that is empty.
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(list, true);
  setText(byId("paused"), isSelected ? "Paused while text is selected" : "");
  if (isSelected) return;
  const longestTokens = Math.max(...requests.map((request) => request.prompt + request.answer));
  list.replaceChildren(...requests.map((request) => row(request, longestTokens, now)));
}
