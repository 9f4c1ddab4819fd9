// Where experts live. A cell is one expert in a byte: its tier's number times 64, plus its level from 0 to 63.

export const TIERS = ["vram", "lent", "ram", "ssd"];
export const TIER_NAMES = { vram: "VRAM", lent: "Lent to a prompt", ram: "RAM", ssd: "SSD" };

export const tierOf = (cell) => TIERS[cell >> 6];
/** The square root of the heat, from 0 to 1. */
export const levelOf = (cell) => (cell & 63) / 63;
/** As a share of the hottest expert's. */
export const heatOf = (cell) => levelOf(cell) ** 2;
