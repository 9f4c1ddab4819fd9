// The monitor's headline figures, and its charts of speed and hit rate.
//
// A sample has the tokens `read` and `written`, the seconds spent `reading` and `writing` them, and the bytes of
// experts that decoding found in `vram`, in `ram` and on the `ssd`.

import { byId, element, setText } from "./dom.js";
import { drawChart } from "./drawings.js";
import { count, percent, speed, sum } from "./numbers.js";
import { TIER_NAMES } from "./tiers.js";

const HEADLINE_SAMPLES = 10;

const expertBytes = (sample) => sample.vram + sample.ram + sample.ssd;
const total = (rows, field) => sum(rows, (row) => row[field]);

function headline(name, format, dividend, divisor) {
  const value = divisor ? format(dividend / divisor) : "–";
  return element("div", {}, element("dt", {}, name), element("dd", {}, value));
}

export function showHeadlines({ plan, samples, requests }) {
  const decodes = samples.filter((sample) => sample.written).slice(-HEADLINE_SAMPLES);
  const prefills = samples.filter((sample) => sample.read).slice(-HEADLINE_SAMPLES);
  const admitted = requests.filter((request) => request.why);
  const fastest = plan.device === "cpu" ? "ram" : "vram";
  byId("figures").replaceChildren(
    headline("tokens/s, decode", speed, total(decodes, "written"), total(decodes, "writing")),
    headline("tokens/s, prefill", speed, total(prefills, "read"), total(prefills, "reading")),
    headline(`experts hit in ${TIER_NAMES[fastest]}`, percent, total(decodes, fastest), sum(decodes, expertBytes)),
    headline("of prompts reused", percent, total(admitted, "reused"), total(admitted, "prompt")),
  );
}

/** A round number at or above the value, whose half is round too. */
function axisTop(value) {
  const step = 2 * 10 ** Math.max(Math.floor(Math.log10(value / 2)), 0);
  return Math.ceil(value / step) * step;
}

export function showCharts({ samples }) {
  const decodes = samples.filter((sample) => sample.written);
  const speeds = decodes.map((sample) => sample.written / sample.writing);
  drawChart(byId("speed"), { answer: speeds }, axisTop(Math.max(...speeds, 1)), "");
  setText(byId("span"), `Tokens a second, over ${count(total(decodes, "writing"))} s of decoding`);
  const percents = (tier) => decodes.map((sample) => (100 * Math.max(sample[tier], 0)) / (expertBytes(sample) || 1));
  drawChart(byId("hits"), { ssd: percents("ssd"), ram: percents("ram"), vram: percents("vram") }, 100, "%");
}
