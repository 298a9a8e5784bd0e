"""The results of a race in which engines may lower precision, as Markdown and as a chart of time against error."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence

from benchmark.chart import FAINT, OURS, svg, text
from benchmark.results import Entry, Race, Results
from benchmark.tables import duration, markdown

# For each of our engines, the peers whose fastest it is held against, whatever their error.
_DEFAULTS = ("onnxruntime", "openvino-default")
_RIVALS = {"samewise@0.01": _DEFAULTS, "samewise@0.1": (*_DEFAULTS, "onnxruntime-int8", "openvino-int8")}

_COLUMNS, _MARGIN, _HEADER = 3, 20, 92
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 270, 210, 42, 24, 34
# Smaller errors are drawn at the left edge.
_LEAST_EXPONENT = -6
_COLOURS = {"onnxruntime": "#c2410c", "openvino": "#6d28d9"}


def tolerance_of(entry: Entry) -> float | None:
    return float(entry.engine.partition("@")[2]) if "@" in entry.engine else None


def faults(results: Results) -> Iterator[tuple[Entry, str]]:
    for race in results.races:
        for entry in race.entries:
            if entry.failure or (entry.is_ours and not entry.rms <= (tolerance_of(entry) or 1e-4)):
                yield entry, f"{entry.engine} on {race.workload}: {entry.failure or f'an error of {entry.rms:.1e}'}"


def times(results: Results) -> str:
    """With the error on the judged inputs in brackets."""
    engines = list(dict.fromkeys(entry.engine for race in results.races for entry in race.entries))
    rows = []
    for race in results.races:
        cells = {each.engine: f"{duration(each.seconds)} ({_error(each.rms)})" for each in _finished(race)}
        rows.append([race.workload, *(cells.get(engine, "") for engine in engines)])
    return markdown(["Workload", *engines], rows)


def leads(results: Results) -> str:
    """The time of the fastest rival over ours."""
    found = [[_lead(race, ours, rivals) for ours, rivals in _RIVALS.items()] for race in results.races]
    columns = ([lead for lead in column if lead] for column in zip(*found, strict=True))
    found.append([statistics.geometric_mean(column) if column else None for column in columns])
    names = [*(race.workload for race in results.races), "Geometric mean"]
    rows = [[name, *(f"{x:.2f}x" if x else "" for x in row)] for name, row in zip(names, found, strict=True)]
    return markdown(["Workload", "samewise@0.01 over the defaults", "samewise@0.1 over all peers"], rows)


def _lead(race: Race, ours: str, rivals: Sequence[str]) -> float | None:
    seconds = {entry.engine: entry.seconds for entry in _finished(race)}
    theirs = [seconds[name] for name in rivals if name in seconds]
    return min(theirs) / seconds[ours] if theirs and ours in seconds else None


def _finished(race: Race) -> list[Entry]:
    return [entry for entry in race.entries if not entry.failure]


def _error(rms: float) -> str:
    return f"{rms:.2g}" if rms >= 1e-4 else f"{rms:.0e}"


def chart(results: Results) -> str:
    where = f"{results.processor}, {results.threads} threads. Errors are on inputs that calibration never saw."
    shapes = [
        text(_MARGIN, 28, "Time of one call against its error (lower left is better)", size=16, weight="bold"),
        text(_MARGIN, 47, where, colour=FAINT),
        text(_MARGIN, 68, "● samewise, by its tolerance", colour=OURS, weight="bold"),
        text(_MARGIN + 210, 68, "■ ONNX Runtime", colour=_COLOURS["onnxruntime"]),
        text(_MARGIN + 335, 68, "■ OpenVINO", colour=_COLOURS["openvino"]),
        text(_MARGIN + 435, 68, "□ their int8", colour=FAINT),
    ]
    races = [race for race in results.races if _finished(race)]
    for number, race in enumerate(races):
        shapes += _panel(race, _MARGIN + number % _COLUMNS * _WIDTH, _HEADER + number // _COLUMNS * _HEIGHT)
    return svg(shapes, 2 * _MARGIN + _COLUMNS * _WIDTH, _HEADER + math.ceil(len(races) / _COLUMNS) * _HEIGHT)


def _panel(race: Race, left: int, top: int) -> Iterator[str]:
    entries, bottom = _finished(race), top + _HEIGHT - _BOTTOM
    longest = max(entry.seconds for entry in entries) * 1e3
    unit = 10 ** math.floor(math.log10(longest / 4))
    step = next(unit * k for k in (1, 2, 5, 10) if longest / (unit * k) <= 4)
    ticks = math.ceil(longest / step)

    def x_of(error: float) -> float:
        exponent = min(math.log10(max(error, 10**_LEAST_EXPONENT)), 0)
        return left + _LEFT + (1 - exponent / _LEAST_EXPONENT) * (_WIDTH - _LEFT - 22)

    def y_of(milliseconds: float) -> int:
        return round(bottom - milliseconds / (ticks * step) * (_HEIGHT - _TOP - _BOTTOM))

    yield text(left + _LEFT, top + 10, f"{race.workload}, ms", size=13, weight="bold")
    for time in (k * step for k in range(ticks + 1)):
        yield f'<path d="M{x_of(0):.1f} {y_of(time)}H{x_of(1):.1f}" stroke="#e3e7ec"/>'
        yield text(left + _LEFT - 8, y_of(time) + 4, f"{time:g}", size=11, colour=FAINT, anchor="end")
    for error, label in ((1e-6, "1e-6"), (1e-4, "1e-4"), (0.01, "1%"), (0.1, "10%"), (1, "100%")):
        yield text(x_of(error), bottom + 15, label, size=11, colour=FAINT, anchor="middle")
    ours = sorted((entry for entry in entries if entry.is_ours), key=lambda entry: tolerance_of(entry) or 0)
    points = " ".join(f"{x_of(entry.rms):.1f},{y_of(entry.seconds * 1e3)}" for entry in ours)
    yield f'<polyline points="{points}" fill="none" stroke="{OURS}" stroke-width="2"/>'
    for entry in entries:
        x, y = x_of(entry.rms), y_of(entry.seconds * 1e3)
        if entry.is_ours:
            yield f'<circle cx="{x:.1f}" cy="{y}" r="3.5" fill="{OURS}"/>'
            if entry.engine in _RIVALS:
                anchor = "start" if entry.engine == "samewise@0.1" else "end"
                yield text(x, y + 16, entry.engine.partition("@")[2], size=11, colour=OURS, anchor=anchor)
        else:
            colour = _COLOURS.get(entry.engine.partition("-")[0], FAINT)
            fill = "#ffffff" if entry.engine.endswith("int8") else colour
            paint = f'fill="{fill}" stroke="{colour}" stroke-width="2"'
            yield f'<rect x="{x - 4:.1f}" y="{y - 4}" width="8" height="8" {paint}/>'
