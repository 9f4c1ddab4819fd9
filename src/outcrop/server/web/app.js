// The frame: which view is on show, and in which colours.

import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { eraseWaiting } from "./erasing.js";
import { startModels } from "./models.js";
import { drawMonitor, startMonitor } from "./monitor.js";
import { startSettings } from "./settings.js";
import { shared } from "./storage.js";

const STORED_THEME = "outcrop.theme.1";
const root = document.documentElement;
const isWide = matchMedia("(min-width: 1100px)");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let chosenTheme = shared.get(STORED_THEME);

function showView() {
  let view = location.hash;
  if (!["#/chat", "#/monitor"].includes(view)) view = isWide.matches ? "#/both" : "#/chat";
  root.dataset.view = view.slice("#/".length);
  for (const link of document.querySelectorAll("nav a")) link.setAttribute("aria-current", link.hash === view);
}

function showTheme() {
  root.dataset.theme = chosenTheme ?? (prefersDark.matches ? "dark" : "light");
  drawMonitor();
}

function switchTheme() {
  chosenTheme = root.dataset.theme === "dark" ? "light" : "dark";
  shared.set(STORED_THEME, chosenTheme);
  showTheme();
}

addEventListener("hashchange", showView);
isWide.addEventListener("change", showView);
prefersDark.addEventListener("change", showTheme);
byId("theme").addEventListener("click", switchTheme);
showView();
showTheme();
startSettings();
startModels(eraseWaiting);
startChat();
startMonitor();
