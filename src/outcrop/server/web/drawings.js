// The monitor's pictures. `layers` has a list of cells for each layer, and a point is [x, y] in pixels.

import { svg } from "./dom.js";
import { count, sum } from "./numbers.js";
import { levelOf, TIERS, tierOf } from "./tiers.js";

const BEDS = { vram: 9, lent: 3, ram: 11, ssd: 7 }; // Each tier is drawn as this many beds, the hottest on top.
const COLD_THICKNESS = 0.02; // An expert that is never used is this thick, where the hottest is 1.

const coordinates = (x, y) => `${x.toFixed(1)} ${y.toFixed(1)}`;

/** A smooth path from the first point on, which never overshoots one. It lacks its opening command. */
function curve(points) {
  let path = coordinates(...points[0]);
  for (let index = 1; index < points.length; index++) {
    const [fromX, fromY] = points[index - 1];
    const [toX, toY] = points[index];
    const middleX = (fromX + toX) / 2;
    path += `C${coordinates(middleX, fromY)} ${coordinates(middleX, toY)} ${coordinates(toX, toY)}`;
  }
  return path;
}

const line = (points) => `M${curve(points)}`;
const band = (top, bottom) => `M${curve(top)}L${curve([...bottom].reverse())}Z`;
const label = (x, y, text, anchor = "start") => svg("text", { x, y, "text-anchor": anchor }, text);

/** One layer's beds of one tier, from the top. Each has an equal share of the experts, perhaps a fraction. */
function bedsOf(cells, tier) {
  const levels = cells.filter((cell) => tierOf(cell) === tier).map(levelOf);
  levels.sort((a, b) => b - a);
  const experts = levels.length / BEDS[tier];
  return Array.from({ length: BEDS[tier] }, (_, bed) => {
    const from = bed * experts;
    const to = from + experts;
    let level = 0;
    for (let rank = Math.floor(from); rank < Math.min(to, levels.length); rank++) {
      const shareInBed = Math.min(rank + 1, to) - Math.max(rank, from);
      level += levels[rank] * shareInBed;
    }
    return { tier, experts, level, thickness: level + COLD_THICKNESS * experts };
  });
}

export function drawStrata(node, layers) {
  const { width, height } = node.getBoundingClientRect();
  const floor = height - 18;
  const columns = layers.map((cells) => TIERS.flatMap((tier) => bedsOf(cells, tier)));
  const thicknessOf = (beds) => sum(beds, (bed) => bed.thickness);
  const scale = (floor - 4) / Math.max(...columns.map(thicknessOf));
  const xOf = (layer) => ((layer + 0.5) * width) / layers.length;
  const acrossLayers = (bed, field) => sum(columns, (beds) => beds[bed][field]);

  function topOf(bed) {
    const points = columns.map((beds, layer) => [xOf(layer), floor - scale * thicknessOf(beds.slice(bed))]);
    return [[0, points[0][1]], ...points, [width, points.at(-1)[1]]];
  }

  const meanLevels = columns[0].map((_, bed) => acrossLayers(bed, "level") / (acrossLayers(bed, "experts") || 1));
  const topLevel = Math.max(...meanLevels) || 1;
  const nodes = [];
  for (const tier of TIERS) {
    const firstBed = columns[0].findIndex((bed) => bed.tier === tier);
    const endBed = firstBed + BEDS[tier];
    if (!acrossLayers(firstBed, "experts")) continue;
    for (let bed = firstBed; bed < endBed; bed++) {
      const brightness = (meanLevels[bed] / topLevel) ** 0.7;
      nodes.push(svg("path", { class: `bed ${tier}`, "--heat": brightness, d: band(topOf(bed), topOf(bed + 1)) }));
    }
    nodes.push(svg("path", { fill: `url(#grain-${tier})`, d: band(topOf(firstBed), topOf(endBed)) }));
    nodes.push(svg("path", { class: "contact", d: line(topOf(firstBed)) }));
  }
  const layersPerLabel = 4 * Math.ceil((layers.length * 16) / width);
  for (let layer = layersPerLabel; layer < layers.length - 1; layer += layersPerLabel) {
    nodes.push(label(xOf(layer), height - 4, `${layer}`, "middle"));
  }
  node.replaceChildren(...nodes, label(0, height - 4, "layer 0"));
}

/** Where one of `parts` equal parts of a length starts, and its size. Parts that are large enough get a gap. */
function slice(length, parts, index) {
  const step = length / parts;
  const onePixel = Math.round(devicePixelRatio);
  const gap = step >= 4 * onePixel ? onePixel : 0;
  const start = Math.round(index * step);
  return { start, size: Math.round((index + 1) * step) - start - gap };
}

export function drawMap(canvas, layers) {
  const box = canvas.getBoundingClientRect();
  canvas.width = Math.round(box.width * devicePixelRatio);
  canvas.height = Math.round(box.height * devicePixelRatio);
  const style = getComputedStyle(canvas);
  const colours = Object.fromEntries(TIERS.map((tier) => [tier, style.getPropertyValue(`--${tier}`)]));
  const levels = Float32Array.from(layers.flat(), levelOf).sort();
  const brightestLevel = levels[Math.floor(0.985 * levels.length)] || 1; // A few very hot ones must not dim the rest.
  const columns = layers[0].map((_, expert) => slice(canvas.width, layers[0].length, expert));
  const pen = canvas.getContext("2d");
  for (const [layer, cells] of layers.entries()) {
    const row = slice(canvas.height, layers.length, layer);
    for (const [expert, cell] of cells.entries()) {
      pen.fillStyle = colours[tierOf(cell)];
      pen.globalAlpha = 0.26 + 0.74 * Math.min(levelOf(cell) / brightestLevel, 1) ** 1.5;
      pen.fillRect(columns[expert].start, row.start, columns[expert].size, row.size);
    }
  }
}

/** Stacked areas, the first at the bottom. `series` maps a CSS class to its values, which go from 0 to `top`. */
export function drawChart(node, series, top, unit) {
  const { width, height } = node.getBoundingClientRect();
  const left = 34;
  const floor = height - 5;
  const { length } = Object.values(series)[0];
  const xOf = (index) => left + ((width - left) * index) / (length - 1);
  const yOf = (value) => floor - ((floor - 6) * value) / top;
  const pointsOf = (values) => values.map((value, index) => [xOf(index), yOf(value)]);
  const nodes = [0, top / 2, top].flatMap((value) => [
    svg("path", { class: "grid", d: `M${left} ${yOf(value)}H${width}` }),
    label(left - 6, yOf(value) + 3.5, count(value) + unit, "end"),
  ]);
  if (length < 2) {
    node.replaceChildren(...nodes, label((left + width) / 2, floor / 2 - 6, "Nothing has been written yet", "middle"));
    return;
  }
  let below = Array(length).fill(0);
  for (const [name, values] of Object.entries(series)) {
    if (!sum(values)) continue;
    const above = below.map((value, index) => value + values[index]);
    nodes.push(svg("path", { class: `area ${name}`, d: band(pointsOf(above), pointsOf(below)) }));
    nodes.push(svg("path", { class: `ridge ${name}`, d: line(pointsOf(above)) }));
    below = above;
  }
  node.replaceChildren(...nodes);
}
