// Adds numbers up, and writes them for people.

const MIB = 2 ** 20;
const GIB = 2 ** 30;

export function sum(items, numberOf = (item) => item) {
  return items.reduce((total, item) => total + numberOf(item), 0);
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const speed = (number) => (number < 100 ? number.toFixed(1) : count(number));
export const percent = (share) => `${(100 * share).toFixed(share > 0.9995 ? 0 : 1)}%`;
export const size = (bytes) => (bytes < GIB ? `${count(bytes / MIB)} MiB` : `${(bytes / GIB).toFixed(1)} GiB`);

export function duration(seconds) {
  if (seconds < 100) return `${count(seconds)} s`;
  if (seconds < 6000) return `${count(seconds / 60)} min`;
  return `${count(seconds / 3600)} h`;
}
