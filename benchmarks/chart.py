"""Draws the README's chart from the first table of docs/performance.md:  python benchmarks/chart.py > docs/race.svg"""

import re
from pathlib import Path

ROWS = {
    "agent_turn_ms": "An agent's turn",
    "agent_wait_ms": "Its first token",
    "agent_tps": "Its decoding",
    "prefill_32k_tps": "A 32K prompt",
}
BARS = ("Outcrop", "#c2571a"), ("llama.cpp", "#55606e")  # They are in the order of the table's columns.
LEFT = 140
WIDTH = 440
BAR = 16


def figures(page, name):
    """Outcrop's, and then llama.cpp's."""
    cells = re.search(rf"^\| `{name}` \|[^|]*\|(.*)", page, re.MULTILINE)[1].split("|")
    return [float(cell.replace(",", "")) for cell in cells if re.fullmatch(r" [\d,.]+ ", cell)]


def relative_speeds(name, row):
    """As multiples of llama.cpp's."""
    baseline = row[1]
    if name.endswith("_ms"):
        return [baseline / figure for figure in row]
    return [figure / baseline for figure in row]


def chart(page):
    found = {name: figures(page, name) for name in ROWS}
    speeds = {name: relative_speeds(name, row) for name, row in found.items()}
    scale = WIDTH / max(map(max, speeds.values()))
    shapes = []
    y = 60

    def text(x, y, words, anchor="start"):
        shapes.append(f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{words}</text>')

    def box(x, y, width, colour):
        shapes.append(f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>')

    text(LEFT, 20, "A synthetic model with Flash-Next's published shape, on 16 GiB. Longer is faster.")
    for i, (label, colour) in enumerate(BARS):
        box(LEFT + 160 * i, 32, BAR - 2, colour)
        text(LEFT + 160 * i + 20, 44, label)
    for name, label in ROWS.items():
        text(LEFT - 10, y + BAR + 4, label, "end")
        for column, (_, colour) in enumerate(BARS):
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
