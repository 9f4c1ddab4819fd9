"""Draws the README's chart from the race's table in docs/performance.md:  python benchmarks/chart.py > docs/race.svg"""

import re
from pathlib import Path

ROWS = {
    "decode_tps": "Decoding",
    "four_tps": "Four clients",
    "prefill_32k_tps": "32K prompt",
    "prefill_4k_tps": "4K prompt",
    "short_ms": "400-token prompt",
    "turn_ms": "Next turn",
}
# The name, the colour, and which of a row's figures.
BARS = ("Outcrop, 16 GiB", "#c2571a", 0), ("llama.cpp, 16 GiB", "#55606e", 1), ("llama.cpp, all in VRAM", "#b4bcc6", 3)
LEFT = 140
WIDTH = 440
BAR = 16


def figures(page, name):
    """Outcrop's and llama.cpp's at 16 GiB, and then with all in VRAM."""
    cells = re.search(rf"^\| `{name}` \|[^|]*\|(.*)", page, re.MULTILINE)[1].split("|")
    return [float(cell.replace(",", "")) for cell in cells if re.fullmatch(r" [\d,.]+ ", cell)]


def relative_speeds(name, row):
    """As multiples of llama.cpp's at 16 GiB."""
    baseline = row[1]
    if name.endswith("_ms"):
        return [baseline / figure for figure in row]
    return [figure / baseline for figure in row]


def chart(page):
    found = {name: figures(page, name) for name in ROWS}
    speeds = {name: relative_speeds(name, row) for name, row in found.items()}
    scale = WIDTH / max(row[column] for row in speeds.values() for _, _, column in BARS)
    shapes = []
    y = 60

    def text(x, y, words, anchor="start"):
        shapes.append(f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{words}</text>')

    def box(x, y, width, colour):
        shapes.append(f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>')

    text(LEFT, 20, "Speed on the synthetic 48 GB model. Longer is faster.")
    for i, (label, colour, _) in enumerate(BARS):
        box(LEFT + 160 * i, 32, BAR - 2, colour)
        text(LEFT + 160 * i + 20, 44, label)
    for name, label in ROWS.items():
        text(LEFT - 10, y + BAR + 12, label, "end")
        for _, colour, column in BARS:
            length = scale * speeds[name][column]
            box(LEFT, y, length, colour)
            text(LEFT + length + 6, y + 12, f"{found[name][column]:,.0f} {'ms' if '_ms' in name else 'tokens/s'}")
            y += BAR
        y += 12
    size = f'width="{LEFT + WIDTH + 120}" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    print(chart((Path(__file__).parents[1] / "docs/performance.md").read_text()))
