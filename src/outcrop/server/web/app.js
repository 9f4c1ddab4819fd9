// The frame: which view is on show, and in which colours.

import { startChat } from "./chat.js";
import { $ } from "./dom.js";
import { drawMonitor, startMonitor } from "./monitor.js";

const THEME = "outcrop.theme.1", root = document.documentElement;
const wide = matchMedia("(min-width: 1100px)"), dark = matchMedia("(prefers-color-scheme: dark)");

function showView() {
  const view = ["#/chat", "#/monitor"].includes(location.hash) ? location.hash : wide.matches ? "#/both" : "#/chat";
  root.dataset.view = view.slice(2);
  for (const link of document.querySelectorAll("nav a")) link.setAttribute("aria-current", link.hash === view);
}

function showTheme(chosen) {
  try {
    if (chosen) localStorage.setItem(THEME, chosen);
    chosen = localStorage.getItem(THEME);
  } catch {} // without storage, the choice lasts as long as the page
  root.dataset.theme = chosen ?? (dark.matches ? "dark" : "light");
  drawMonitor();
}

onhashchange = wide.onchange = showView;
dark.onchange = () => showTheme();
$("theme").onclick = () => showTheme(root.dataset.theme === "dark" ? "light" : "dark");
showView();
showTheme();
startChat();
startMonitor();
