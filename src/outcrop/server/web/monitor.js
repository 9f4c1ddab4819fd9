// The monitor. It asks the server once a second, and only while it can be seen.

import { $, count, h, percent, size, speed, sum, write } from "./dom.js";
import { TIERS, drawChart, drawMap, drawStrata, levelOf, tierOf } from "./drawings.js";
import { call } from "./server.js";

const NAMES = { vram: "VRAM", lent: "Lent to a prompt", ram: "RAM", ssd: "SSD" };
const STATES = {
  loading: "The model is loading.",
  unloaded: "The model is unloaded while idle. The next request brings it back.",
};
const MODEL = {
  dense_bytes: "Dense weights", kv_bytes: "KV", recurrent_bytes: "State", draft_bytes: "Draft head",
  buffers_bytes: "Buffers",
};
const RECENT = 10; // samples behind the headline figures
let latest = null, layers = [], pointed = null;

function showFigures({ plan, samples, requests }) {
  const recent = (key) => samples.filter((sample) => sample[key]).slice(-RECENT);
  const ratio = (rows, part, whole, format) =>
    sum(rows, whole) ? format(sum(rows, (row) => row[part]) / sum(rows, whole)) : "–";
  const fastest = plan.device === "cpu" ? "ram" : "vram", seated = requests.filter((request) => request.why);
  const figures = [
    [ratio(recent("written"), "written", (s) => s.writing, speed), "tokens/s, writing"],
    [ratio(recent("read"), "read", (s) => s.reading, speed), "tokens/s, reading"],
    [ratio(recent("written"), fastest, (s) => s.vram + s.ram + s.ssd, percent), `experts hit in ${NAMES[fastest]}`],
    [ratio(seated, "reused", (request) => request.prompt, percent), "of prompts reused"],
  ];
  $("figures").replaceChildren(...figures.map(([value, name]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

function showExperts({ experts, plan }) {
  $("panels").classList.toggle("dense", !plan.experts);
  if (!experts) return;
  const cells = Array.from(atob(experts.cells), (byte) => byte.charCodeAt(0)), each = cells.length / experts.layers;
  layers = Array.from({ length: experts.layers }, (_, i) => cells.slice(i * each, (i + 1) * each));
  const heat = (some) => sum(some, (cell) => levelOf(cell) ** 2);
  $("tiers").replaceChildren(...TIERS.flatMap((tier, number) => {
    const own = cells.filter((cell) => tierOf(cell) === number);
    const use = heat(cells) ? `, ${percent(heat(own) / heat(cells))} of use` : "";
    return own.length ? h("li", { class: tier }, h("b", {}, NAMES[tier]), ` ${count(own.length)} experts${use}`) : [];
  }));
  drawStrata($("strata"), layers);
  drawMap($("map"), layers);
  showCell();
}

function showCell() {
  if (!layers.length) return;
  const layer = Math.floor(pointed?.y * layers.length), expert = Math.floor(pointed?.x * layers[0].length);
  const cell = layers[layer]?.[expert];
  write($("cell"), cell === undefined
    ? `${layers.length} layers down, ${layers[0].length} experts across`
    : `Layer ${layer}, expert ${expert}: ${NAMES[TIERS[tierOf(cell)]]}, ${percent(levelOf(cell) ** 2)} of the top heat`);
}

function showMemory({ plan }) {
  function bar(tier, planned, note, parts, width = 1) {
    const named = Object.entries(parts).map(([key, name]) => [plan[key] ?? 0, name]);
    const other = [planned - sum(named, ([bytes]) => bytes), "Other"];
    const shown = [...named, other].filter(([bytes]) => bytes > planned / 2000);
    const shade = (name, i) => ({ class: name === "Experts" ? tier : "stone", "--shade": i / shown.length });
    const piece = ([bytes, name], i) => h("i", { ...shade(name, i), "--share": (width * bytes) / planned });
    const entry = ([bytes, name], i) => h("li", shade(name, i), `${name} `, h("b", {}, size(bytes)));
    return h(
      "div",
      {},
      h("p", {}, h("b", {}, NAMES[tier]), h("span", {}, `${size(planned)}, ${note}`)),
      h("div", { class: "core" }, shown.map(piece)),
      h("ul", { class: "legend" }, shown.map(entry)),
    );
  }
  const gpu = plan.device !== "cpu", onDisk = plan.ssd_slots / plan.experts;
  const inVram = { cache_bytes: "Experts", ...MODEL, graphs_bytes: "Graphs", driver_bytes: "Driver" };
  const inRam = {
    ram_expert_bytes: "Experts", ...(gpu ? {} : MODEL), kv_ram_bytes: "Sparse KV", prompt_cache_bytes: "Prompt cache",
    transit_bytes: "In transit", process_bytes: "Process",
  };
  $("bars").replaceChildren(...[
    gpu && bar("vram", plan.vram_bytes, `of ${size(plan.vram_free_bytes)} free`, inVram),
    bar("ram", plan.ram_bytes, `of ${size(plan.ram_free_bytes)} free`, inRam),
    plan.ssd_bytes && bar("ssd", plan.ssd_bytes, `${percent(onDisk)} of the experts`, { ssd_bytes: "Experts" }, onDisk),
  ].filter(Boolean));
  write($("context"), `For a context of ${count(plan.context)} tokens`);
}

function showCharts({ samples }) {
  const writing = samples.filter((sample) => sample.written), rates = writing.map((s) => s.written / s.writing);
  const most = Math.max(...rates, 1), step = 2 * 10 ** Math.max(Math.floor(Math.log10(most / 2)), 0);
  drawChart($("speed"), { answer: rates }, Math.ceil(most / step) * step, "");
  write($("span"), `Tokens a second, over ${count(sum(writing, (s) => s.writing))} s of writing`);
  const share = (tier) => writing.map((s) => (100 * Math.max(s[tier], 0)) / (s.vram + s.ram + s.ssd || 1));
  drawChart($("hits"), { ssd: share("ssd"), ram: share("ram"), vram: share("vram") }, 100, "%");
}

function showRequests({ requests, now }) {
  const longest = Math.max(...requests.map((request) => request.prompt + request.answer));
  const ago = (age) =>
    age < 100 ? `${count(age)} s` : age < 6000 ? `${count(age / 60)} min` : `${count(age / 3600)} h`;
  const row = (request) => {
    const { state, why, prompt, reused, answer, answer_speed: rate } = request, done = /^(eos|limit|context)$/.test(state);
    const pieces = ["reused", "read", "answer"].map((key) => h("i", { class: key, "--share": request[key] / longest }));
    const kind = why?.kind === "hit" ? "good" : /^(evicted|no checkpoint|diverged)$/.test(why?.kind) ? "bad" : "";
    return h(
      "li",
      {},
      h("span", { class: "when" }, done ? `${ago(now - request.started)} ago` : state),
      h("div", { class: "core" }, pieces),
      h("span", {}, h("b", {}, count(reused)), ` of ${count(prompt)} reused`),
      h("span", {}, h("b", {}, count(answer)), rate ? ` at ${speed(rate)}/s` : " written"),
      h("span", { class: "why" }, why && [h("em", { class: kind }, why.kind), ` ${why.detail}`]),
    );
  };
  if (!getSelection().containsNode($("requests"), true)) $("requests").replaceChildren(...requests.map(row));
}

const visible = () => !document.hidden && $("monitor").offsetParent;

export function drawMonitor() {
  if (!latest?.plan || !visible()) return;
  for (const show of [showFigures, showExperts, showMemory, showCharts, showRequests]) show(latest);
}

async function poll() {
  if (visible() || (!latest?.model && !document.hidden)) {
    try {
      latest = await (await call("monitor")).json();
    } catch (error) {
      latest = { ...latest, problem: error.message };
    }
    write($("state"), latest.problem ?? STATES[latest.state] ?? "");
    if (latest.model) $("model").replaceChildren(h("b", {}, latest.model), ` ${latest.summary ?? ""}`);
    $("panels").hidden = !latest.plan;
    drawMonitor();
  }
  setTimeout(poll, 1000);
}

export function startMonitor() {
  $("map").onpointermove = $("map").onpointerdown = ({ offsetX, offsetY, target }) => {
    pointed = { x: offsetX / target.clientWidth, y: offsetY / target.clientHeight };
    showCell();
  };
  $("map").onmouseleave = () => ((pointed = null), showCell());
  new ResizeObserver(drawMonitor).observe($("monitor"));
  poll();
}
