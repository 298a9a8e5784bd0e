"""Results as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from benchmark import workloads
from benchmark.results import Entry, Race, Results, is_level


def conditions(results: Results) -> str:
    threads = f"{results.threads} thread{'s' * (results.threads > 1)}"
    return f"{results.processor}, {threads}, float32, FMA peak {results.peak_flops / 1e9:.0f} GFLOP/s"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.{1 if seconds < 0.1 else 0}f} ms"


def megabytes(count: int) -> str:
    return f"{count / 1e6:.0f} MB"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Padded, so that it reads in a terminal too. Columns after the first `text_columns` hold figures."""
    table = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    rule = ["-" * (width - 1) + ("-" if column < text_columns else ":") for column, width in enumerate(widths)]

    def line(row: Sequence[str]) -> str:
        cells = (f"{cell:{'<' if column < text_columns else '>'}{widths[column]}}" for column, cell in enumerate(row))
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, [header, rule, *table[1:]]))


def details(results: Results) -> str:
    header = ["Workload", "Engine", "Time", "Over fastest peer", "First result", "Peak memory", "While running"]
    rows = [
        [race.workload, entry.engine, *_figures(results, race, entry)]
        for race in results.races
        for entry in race.entries
        if not entry.failure
    ]
    return markdown([*header, "Of FMA peak", "Error"], rows, text_columns=2)


def summary(results: Results) -> str:
    """A row for each workload. The lead is the fastest peer's time over ours."""
    engines = list(dict.fromkeys(entry.engine for race in results.races for entry in race.entries))
    rows = []
    for race in results.races:
        seconds = {entry.engine: entry.seconds for entry in race.entries if entry.placed}
        model, size = workloads.parse(race.workload)
        times = (duration(seconds[name]) if name in seconds else "" for name in engines)
        rows.append([model, "x".join(map(str, size)), *times, _lead(race)])
    return markdown(["Workload", "Input", *engines, "Lead"], rows, text_columns=2)


def _lead(race: Race) -> str:
    ours, peer = (
        next((each for each in race.entries if each.placed and each.engine == "samewise"), None),
        race.fastest_peer,
    )
    if ours is None or peer is None:
        return ""
    return f"{peer.seconds / ours.seconds:.2f}x" + (", level" if is_level(ours, peer) else "")


def failures(races: Iterable[Race]) -> list[str]:
    return [
        f"{entry.engine} on {race.workload}: {entry.failure or f'differs from eager by {entry.error:.1e}'}"
        for race in races
        for entry in race.entries
        if not entry.placed
    ]


def _figures(results: Results, race: Race, entry: Entry) -> list[str]:
    peer = race.fastest_peer
    return [
        duration(entry.seconds),
        f"{entry.seconds / peer.seconds:.2f}" if peer else "",
        f"{entry.first_result_seconds:.1f} s",
        megabytes(entry.peak_bytes),
        megabytes(entry.running_bytes),
        f"{race.flops / entry.seconds / results.peak_flops:.0%}" if race.flops else "",
        f"{entry.error:.0e}",
    ]
