// The monitor's cross-section and expert map.

import { byId, element, setText } from "./dom.js";
import { drawMap, drawStrata } from "./drawings.js";
import { count, percent, sum } from "./numbers.js";
import { heatOf, TIER_NAMES, TIERS, tierOf } from "./tiers.js";

let layers = []; // Each is a list of cells.
let pointer = null; // This is where it is over the map, with `x` and `y` from 0 to 1.

function legendEntry(tier, allCells) {
  const cells = allCells.filter((cell) => tierOf(cell) === tier);
  if (!cells.length) return [];
  const totalHeat = sum(allCells, heatOf);
  const use = totalHeat ? `, ${percent(sum(cells, heatOf) / totalHeat)} of use` : "";
  return element("li", { class: tier }, element("b", {}, TIER_NAMES[tier]), ` ${count(cells.length)} experts${use}`);
}

function describePointedCell() {
  const expertsPerLayer = layers[0].length;
  const overview = `${layers.length} layers down, ${expertsPerLayer} experts across`;
  if (!pointer) return overview;
  const layer = Math.floor(pointer.y * layers.length);
  const expert = Math.floor(pointer.x * expertsPerLayer);
  const cell = layers[layer]?.[expert];
  if (cell === undefined) return overview;
  return `Layer ${layer}, expert ${expert}: ${TIER_NAMES[tierOf(cell)]}, ${percent(heatOf(cell))} of the top heat`;
}

function pointAt(position) {
  pointer = position;
  if (layers.length) setText(byId("cell"), describePointedCell());
}

export function showExperts({ experts, plan }) {
  byId("panels").classList.toggle("dense", !plan.experts);
  if (!experts) return;
  const cells = Array.from(atob(experts.cells), (byte) => byte.charCodeAt(0));
  const perLayer = cells.length / experts.layers;
  layers = Array.from({ length: experts.layers }, (_, layer) => cells.slice(layer * perLayer, (layer + 1) * perLayer));
  byId("tiers").replaceChildren(...TIERS.flatMap((tier) => legendEntry(tier, cells)));
  drawStrata(byId("strata"), layers);
  drawMap(byId("map"), layers);
  pointAt(pointer);
}

export function startExpertMap() {
  const map = byId("map");
  const follow = ({ offsetX, offsetY }) => pointAt({ x: offsetX / map.clientWidth, y: offsetY / map.clientHeight });
  map.addEventListener("pointermove", follow);
  map.addEventListener("pointerdown", follow);
  map.addEventListener("mouseleave", () => pointAt(null));
}
