#!/usr/bin/env python3
"""Draws the results of `compare.py --json` as an SVG: chart.py results.json > chart.svg"""

import json
import sys
from pathlib import Path

LEFT, SCALE, ROW, TOP = 170, 4.4, 22, 44
SERIES = {"weft": ("Weft", "#1f6feb"), "inductor": ("Inductor", "#a8b1bb")}


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="8" fill="{colour}"/>'


def main() -> None:
    rows = [row for row in json.loads(Path(sys.argv[1]).read_text()) if row["family"] != "small"]
    bottom = TOP + ROW * len(rows)
    size = f'width="{LEFT + 115 * SCALE:.0f}" height="{bottom + 24}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">')
    print(f'<rect {size} fill="white"/>', text(LEFT, 16, "Share of the memory floor's speed"))
    for share in range(0, 101, 25):
        x = LEFT + share * SCALE
        print(f'<path d="M{x:.0f} {TOP - 4}V{bottom}" stroke="#ddd"/>')
        print(text(x, bottom + 16, f"{share}%", "middle"))
    for place, (backend, (label, colour)) in enumerate(SERIES.items()):
        print(bar(LEFT + 90 * place, 24, 16, colour), text(LEFT + 90 * place + 22, 32, label))
        for index, row in enumerate(rows):
            share = 100 * row["floor_us"] / row[backend]["us"]
            print(bar(LEFT, TOP + ROW * index + 9 * place, share * SCALE, colour))
    for index, row in enumerate(rows):
        print(text(LEFT - 8, TOP + ROW * index + 13, row["name"], "end"))
    print("</svg>")


if __name__ == "__main__":
    main()
