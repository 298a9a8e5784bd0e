"""Results as an SVG chart: a panel of bars for each workload, fastest first."""

from __future__ import annotations

import math
from collections.abc import Iterator
from xml.sax.saxutils import escape

from benchmark.results import Entry, Race, Results
from benchmark.tables import conditions, duration

_COLUMNS = 2
_MARGIN = 20
_HEADER = 66
_ROW = 18
_NAME, _BAR, _FIGURE = 92, 240, 78
_PANEL = _NAME + _BAR + _FIGURE
OURS, _THEIRS, _INK, FAINT = "#0b6bcb", "#b6bec8", "#1f2328", "#59636e"


def chart(results: Results) -> str:
    shapes = [
        text(_MARGIN, 28, "Time of one call (shorter is better)", size=16, weight="bold"),
        text(_MARGIN, 47, f"{conditions(results)}. Each panel has its own scale.", colour=FAINT),
    ]
    top = _HEADER
    races = [race for race in results.races if _shown(race)]
    for row in range(math.ceil(len(races) / _COLUMNS)):
        panels = races[row * _COLUMNS : (row + 1) * _COLUMNS]
        for column, race in enumerate(panels):
            shapes += _panel(race, _MARGIN + column * _PANEL, top)
        top += _ROW * (2 + max(len(_shown(race)) for race in panels))
    return svg(shapes, 2 * _MARGIN + _COLUMNS * _PANEL, top)


def svg(shapes: list[str], width: int, height: int) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    frame = f'{size} font-family="Helvetica, Arial, sans-serif"'
    # Its own background keeps it readable on a dark page.
    background = '<rect width="100%" height="100%" rx="6" fill="#ffffff"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', background, *shapes, "</svg>", ""])


def _shown(race: Race) -> list[Entry]:
    entries = [entry for entry in race.entries if entry.placed and entry.engine != "samewise-resized"]
    return sorted(entries, key=lambda entry: entry.seconds)


def _panel(race: Race, left: int, top: int) -> Iterator[str]:
    entries = _shown(race)
    yield text(left + _NAME, top + 12, race.workload, size=13, weight="bold")
    for row, entry in enumerate(entries, 1):
        y, length = top + row * _ROW, _BAR * entry.seconds / entries[-1].seconds
        fill, colour, weight = (OURS, OURS, "bold") if entry.is_ours else (_THEIRS, FAINT, "normal")
        yield text(left + _NAME - 6, y + 11, entry.engine, colour=colour, weight=weight, anchor="end")
        yield f'<rect x="{left + _NAME}" y="{y}" width="{length:.1f}" height="{_ROW - 4}" rx="2" fill="{fill}"/>'
        yield text(left + _NAME + length + 5, y + 11, duration(entry.seconds), colour=colour, weight=weight)


def text(
    x: float, y: float, words: str, size: int = 12, colour: str = _INK, weight: str = "normal", anchor: str = "start"
) -> str:
    style = f'font-size="{size}" fill="{colour}" font-weight="{weight}" text-anchor="{anchor}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'
