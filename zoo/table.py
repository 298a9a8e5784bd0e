"""The results as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from zoo.trial import VERDICTS, Result

_COLUMNS = ["Model", "Result", "From eager", "Variants", "FLOPs in our code"]
_TIMES = ["Compiling (s)", "Eager (ms)", "samewise (ms)", "Speed-up", "Library's `predict` (ms)"]


def summary(results: Sequence[Result]) -> list[str]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.name.partition("/")[0], []).append(result)
    lines = []
    for group, members in groups.items():
        verdicts = [member.verdict for member in members]
        line = f"- {group}: {verdicts.count('same')} of {len(members)} the same as eager"
        line += "".join(f", {verdicts.count(v)} {v}" for v in VERDICTS[1:] if v in verdicts)
        if gains := [member.eager / member.ours for member in members if member.eager and member.ours]:
            line += f"; median speed-up {statistics.median(gains):.2f}, least {min(gains):.2f}"
        lines.append(line)
    return lines


def page(results: Sequence[Result], setting: str) -> str:
    is_timed = any(result.ours for result in results)
    header = [*_COLUMNS, *(_TIMES if is_timed else ()), "Note"]
    rows = [header, ["---"] * len(header), *(_row(result, is_timed) for result in results)]
    table = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join(["# The zoo", "", setting, "", *summary(results), "", *table, ""])


def _row(result: Result, is_timed: bool) -> list[str]:
    figures = [f"{result.distance:.0e}", str(result.variants), f"{result.share:.1%}"]
    cells = [result.name, result.verdict, *(figures if result.variants else [""] * len(figures))]
    if is_timed and result.eager and result.ours:
        cells += [f"{result.compiling:.1f}", f"{result.eager * 1e3:.1f}", f"{result.ours * 1e3:.1f}"]
        cells += [f"{result.eager / result.ours:.2f}", f"{result.rival * 1e3:.1f}" if result.rival else ""]
    elif is_timed:
        cells += [""] * len(_TIMES)
    return [*cells, "`" + result.note.replace("`", "'").replace("|", "\\|") + "`" if result.note else ""]
