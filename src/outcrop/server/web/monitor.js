// The monitor. It asks the server once a second, and only while it can be seen.

import { byId, setText } from "./dom.js";
import { describeModel, presentModel } from "./models.js";
import { showExperts, startExpertMap } from "./panel-experts.js";
import { showMemory } from "./panel-memory.js";
import { showRequests } from "./panel-requests.js";
import { showCharts, showHeadlines } from "./panel-speed.js";
import { fetchFigures } from "./server.js";

const POLL_MS = 1000;
const STATES = {
  empty: "No model is loaded. The first request loads one.",
  loading: "The model is loading.",
  unloaded: "The model is unloaded while idle. The next request brings it back.",
};

let figures = {}; // These are the latest that came, and they stay on show while the server does not answer.

const isVisible = () => !document.hidden && byId("monitor").offsetParent !== null;

export function drawMonitor() {
  if (!figures.plan || !isVisible()) return;
  showHeadlines(figures);
  showExperts(figures);
  showMemory(figures);
  showCharts(figures);
  showRequests(figures);
}

async function update() {
  try {
    figures = await fetchFigures();
    setText(byId("state"), STATES[figures.state] ?? "");
  } catch (error) {
    setText(byId("state"), error.message);
  }
  describeModel(figures);
  byId("panels").hidden = !figures.plan;
  drawMonitor();
}

async function poll() {
  const headerLacksSummary = !document.hidden && presentModel() && presentModel() !== figures.model;
  if (isVisible() || headerLacksSummary) await update();
  setTimeout(poll, POLL_MS);
}

export function startMonitor() {
  startExpertMap();
  new ResizeObserver(drawMonitor).observe(byId("monitor"));
  poll();
}
