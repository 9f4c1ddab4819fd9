// The monitor's bars of the memory plan.

import { byId, element, setText } from "./dom.js";
import { count, percent, size, sum } from "./numbers.js";
import { TIER_NAMES } from "./tiers.js";

const MIN_SHOWN_SHARE = 1 / 2000;

// Each table names fields of the plan. The model's parts are on whichever device computes.
const MODEL_PARTS = {
  dense_bytes: "Dense weights",
  adapter_bytes: "Adapters",
  kv_bytes: "KV",
  sliding_kv_bytes: "Sliding KV",
  recurrent_bytes: "State",
  draft_bytes: "Draft head",
  buffers_bytes: "Buffers",
};
const VRAM_PARTS = { cache_bytes: "Experts", ...MODEL_PARTS, graphs_bytes: "Graphs", driver_bytes: "Driver" };
const HOST_PARTS = {
  kv_ram_bytes: "Sparse KV",
  prompt_cache_bytes: "Prompt cache",
  transit_bytes: "In transit",
  process_bytes: "Process",
};

/** The bar for one tier of a plan, or of one card's part of it. It is `width` of the panel's. */
function bar({ plan, tier, partNames, note, title = TIER_NAMES[tier], width = 1 }) {
  const total = plan[`${tier}_bytes`];
  const named = Object.entries(partNames).map(([field, name]) => ({ name, bytes: plan[field] ?? 0 }));
  const other = { name: "Other", bytes: total - sum(named, (part) => part.bytes) };
  const parts = [...named, other].filter((part) => part.bytes > MIN_SHOWN_SHARE * total);
  const pieces = [];
  const entries = [];
  for (const [index, { name, bytes }] of parts.entries()) {
    const colour = { class: name === "Experts" ? tier : "stone", "--shade": index / parts.length };
    pieces.push(element("i", { ...colour, "--share": (width * bytes) / total }));
    entries.push(element("li", colour, `${name} `, element("b", {}, size(bytes))));
  }
  return element(
    "div",
    {},
    element("p", {}, element("b", {}, title), element("span", {}, `${size(total)}, ${note}`)),
    element("div", { class: "core" }, pieces),
    element("ul", { class: "legend" }, entries),
  );
}

function cardBar(card, isAlone) {
  const free = `of ${size(card.vram_free_bytes)} free`;
  const described = { plan: card, tier: "vram", partNames: VRAM_PARTS, note: free };
  if (isAlone) return described;
  const layers = `layers ${card.first_layer} to ${card.first_layer + card.layers - 1}`;
  return { ...described, title: `${TIER_NAMES.vram} of cuda:${card.card}`, note: `${free}, ${layers}` };
}

export function showMemory({ plan }) {
  const onGpu = plan.device !== "cpu";
  const bars = plan.cards.map((card) => cardBar(card, plan.cards.length === 1));
  const ramParts = { ram_expert_bytes: "Experts", ...(onGpu ? {} : MODEL_PARTS), ...HOST_PARTS };
  bars.push({ tier: "ram", partNames: ramParts, note: `of ${size(plan.ram_free_bytes)} free` });
  if (plan.ssd_bytes) {
    const share = plan.ssd_slots / plan.experts;
    bars.push({
      tier: "ssd",
      partNames: { ssd_bytes: "Experts" },
      note: `${percent(share)} of the experts`,
      width: share,
    });
  }
  byId("bars").replaceChildren(...bars.map((each) => bar({ plan, ...each })));
  const extra = plan.extra_slots ? ". Experts also fill the KV and state that are unused" : "";
  setText(byId("context"), `For a context of ${count(plan.context)} tokens${extra}`);
}
