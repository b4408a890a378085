#!/usr/bin/env python3
"""Draws the tables of docs/performance.md that have speed-ups, and prints the picture as SVG.

scripts/chart.py >docs/images/speed-ups.svg
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"

WIDTH, LEFT, RIGHT, TOP, LINE = 760, 270, 690, 62, 17
# The axis is logarithmic, and a longer bar stops at its end.
LEAST, MOST = 0.25, 128
GRID = [0.25, 0.5, 1, 2, 5, 10, 20, 50, 100]
GAIN, LOSS, INK = "#2171b5", "#e08214", "#222"


@dataclass
class Row:
    table: str
    name: str
    speed_up: float


def read_rows(page: str) -> Iterator[Row]:
    for is_table, lines in groupby(page.splitlines(), key=lambda line: line.startswith("|")):
        header, *body = [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in lines]
        if is_table and header[-1] == "Speed-up":
            for name, *_, speed_up in body[1:]:
                yield Row(header[0], name, float(speed_up.replace(",", "")))


def x_of(speed_up: float) -> float:
    return round(LEFT + (RIGHT - LEFT) * math.log(min(speed_up, MOST) / LEAST, MOST / LEAST), 1)


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" fill="{INK}" {attributes}>{escape(words)}</text>'


def draw_row(row: Row, y: int) -> Iterator[str]:
    start, end = sorted([x_of(1), x_of(row.speed_up)])
    colour = GAIN if row.speed_up >= 1 else LOSS
    yield text(LEFT - 8, y, row.name, 'text-anchor="end"')
    yield f'<path d="M{start} {y - 4}H{end}" stroke="{colour}" stroke-width="11"/>'
    yield text(end + 6, y, f"{row.speed_up:,g}")


def draw(rows: Iterator[Row]) -> Iterator[str]:
    bars, y = [], TOP
    for table, its_rows in groupby(rows, key=lambda row: row.table):
        y += LINE + 6
        bars.append(text(LEFT - 8, y, table, 'text-anchor="end" font-weight="bold"'))
        for row in its_rows:
            y += LINE
            bars.extend(draw_row(row, y))

    size = f'width="{WIDTH}" height="{y + LINE}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    yield f'<rect {size} fill="white"/>'
    yield text(16, 22, "Speed-up over the fastest peer, or the one named", 'font-size="15" font-weight="bold"')
    yield text(16, 40, "An orange bar, to the left of 1, is a loss.")
    for line in GRID:
        yield f'<path d="M{x_of(line)} {TOP + 6}V{y + 6}" stroke="{"#888" if line == 1 else "#e4e4e4"}"/>'
        yield text(x_of(line), TOP, f"{line:g}", 'text-anchor="middle"')
    yield from bars
    yield "</svg>"


if __name__ == "__main__":
    print(*draw(read_rows(PAGE.read_text(encoding="utf-8"))), sep="\n")
