// The monitor's pictures. A cell is one expert: its tier's number times 64, plus the root of its heat from 0 to 63.

import { count, sum, svg } from "./dom.js";

export const TIERS = ["vram", "lent", "ram", "ssd"];
export const tierOf = (cell) => cell >> 6;
export const levelOf = (cell) => (cell & 63) / 63;
const BEDS = { vram: 9, lent: 3, ram: 11, ssd: 7 }; // each tier is drawn as this many, hottest on top
const COLD = 0.02; // the thickness of an expert that is never used, where the hottest has 1

/** A smooth line through the points, which never overshoots one. It starts with a line to the first. */
function curve(points) {
  return points.map(([x, y], i) => {
    const [x0, y0] = points[i - 1] ?? [], middle = ((x0 + x) / 2).toFixed(1);
    return `${i ? `C${middle} ${y0.toFixed(1)} ${middle} ${y.toFixed(1)} ` : "L"}${x.toFixed(1)} ${y.toFixed(1)}`;
  }).join("");
}

const line = (points) => `M${curve(points).slice(1)}`;
const band = (top, bottom) => `${line(top)}${curve([...bottom].reverse())}Z`;
const label = (x, y, text, anchor = "start") => svg("text", { x, y, "text-anchor": anchor }, text);

/** One layer's beds, from the top: each has an equal share of its tier's experts, which may be a fraction of one. */
function bedsOf(cells) {
  return TIERS.flatMap((tier, number) => {
    const levels = cells.filter((cell) => tierOf(cell) === number).map(levelOf).sort((a, b) => b - a);
    const each = levels.length / BEDS[tier];
    return Array.from({ length: BEDS[tier] }, (_, bed) => {
      const from = bed * each, to = from + each, first = Math.floor(from);
      const inBed = (rank) => Math.min(rank + 1, to) - Math.max(rank, from);
      const shares = levels.slice(first, Math.ceil(to)).map((level, i) => level * inBed(first + i));
      return { tier, experts: each, level: sum(shares), thickness: sum(shares) + COLD * each };
    });
  });
}

export function drawStrata(node, layers) {
  const { width, height } = node.getBoundingClientRect(), floor = height - 18, columns = layers.map(bedsOf);
  const scale = (floor - 4) / Math.max(...columns.map((beds) => sum(beds, (bed) => bed.thickness)));
  const xOf = (layer) => ((layer + 0.5) * width) / layers.length;
  const edge = (from) => {
    const points = columns.map((beds, i) => [xOf(i), floor - scale * sum(beds.slice(from), (bed) => bed.thickness)]);
    return [[0, points[0][1]], ...points, [width, points.at(-1)[1]]];
  };
  const experts = (i) => sum(columns, (beds) => beds[i].experts);
  const levels = columns[0].map((_, i) => sum(columns, (beds) => beds[i].level) / (experts(i) || 1));
  const nodes = [];
  for (const tier of TIERS) {
    const first = columns[0].findIndex((bed) => bed.tier === tier), end = first + BEDS[tier];
    if (!experts(first)) continue;
    for (let i = first; i < end; i++) {
      const heat = (levels[i] / (Math.max(...levels) || 1)) ** 0.7;
      nodes.push(svg("path", { class: `bed ${tier}`, "--heat": heat, d: band(edge(i), edge(i + 1)) }));
    }
    nodes.push(svg("path", { fill: `url(#grain-${tier})`, d: band(edge(first), edge(end)) }));
    nodes.push(svg("path", { class: "contact", d: line(edge(first)) }));
  }
  const step = 4 * Math.ceil((layers.length * 16) / width);
  for (let i = step; i < layers.length - 1; i += step) nodes.push(label(xOf(i), height - 4, `${i}`, "middle"));
  node.replaceChildren(...nodes, label(0, height - 4, "layer 0"));
}

export function drawMap(canvas, layers) {
  const box = canvas.getBoundingClientRect(), style = getComputedStyle(canvas), pen = canvas.getContext("2d");
  const width = (canvas.width = Math.round(box.width * devicePixelRatio));
  const height = (canvas.height = Math.round(box.height * devicePixelRatio));
  const wide = width / layers[0].length, tall = height / layers.length, gap = Math.round(devicePixelRatio);
  const [xGap, yGap] = [wide, tall].map((side) => (side >= 4 * gap ? gap : 0));
  const colours = TIERS.map((tier) => style.getPropertyValue(`--${tier}`));
  const levels = Float32Array.from(layers.flat(), levelOf).sort();
  const top = levels[Math.floor(0.985 * levels.length)] || 1; // a few very hot ones must not dim the rest
  layers.forEach((cells, row) => {
    const y = Math.round(row * tall);
    cells.forEach((cell, column) => {
      const x = Math.round(column * wide);
      pen.fillStyle = colours[tierOf(cell)];
      pen.globalAlpha = 0.26 + 0.74 * Math.min(levelOf(cell) / top, 1) ** 1.5;
      pen.fillRect(x, y, Math.round((column + 1) * wide) - x - xGap, Math.round((row + 1) * tall) - y - yGap);
    });
  });
}

/** Stacked areas, the first at the bottom. `series` maps a class to its values. */
export function drawChart(node, series, top, unit) {
  const { width, height } = node.getBoundingClientRect(), left = 34, floor = height - 5;
  const yOf = (value) => floor - ((floor - 6) * value) / top, { length } = Object.values(series)[0];
  const points = (values) => values.map((value, i) => [left + ((width - left) * i) / (length - 1), yOf(value)]);
  const nodes = [0, top / 2, top].flatMap((value) => [
    svg("path", { class: "grid", d: `M${left} ${yOf(value)}H${width}` }),
    label(left - 6, yOf(value) + 3.5, count(value) + unit, "end"),
  ]);
  let below = Array(length).fill(0);
  for (const [name, values] of length > 1 ? Object.entries(series) : []) {
    const above = below.map((value, i) => value + values[i]);
    if (!sum(values)) continue;
    nodes.push(svg("path", { class: `area ${name}`, d: band(points(above), points(below)) }));
    nodes.push(svg("path", { class: `ridge ${name}`, d: line(points(above)) }));
    below = above;
  }
  if (length < 2) nodes.push(label((left + width) / 2, floor / 2 - 6, "Nothing has been written yet", "middle"));
  node.replaceChildren(...nodes);
}
