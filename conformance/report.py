"""Verdicts as text: a list of what to fix, and the table in the documentation."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from conformance.verdicts import DTYPES, Status, Verdict

_COUNTED = (Status.SAME, Status.REFUSED, Status.WRONG)

_INTRODUCTION = """\
# Operators

Written by `make conformance ARGS=--table`, with PyTorch {version}, from {extent} of each entry in PyTorch's own
operator database (`op_db`).

An entry is compiled on one sample with `fallback=False`. That compiled model is then called with other values, with
every size doubled, with the other samples and with the samples that must raise. Attention is sampled without dropout.

- **same**: every call gave eager's result or eager's type of error, and a change of sizes alone needed no new variant.
- **refused**: some call would run in PyTorch, with a warning, or a change of sizes alone needed a new variant.
- **wrong**: some call differed, crashed or hung.
- An empty cell: eager lacks that dtype on the CPU, or accepts none of the samples.
"""


def findings(verdicts: Sequence[Verdict]) -> Iterator[str]:
    """Refusals, what blocks them, then the wrong entries, so that the worst ends up next to the totals."""
    yield from _failures(verdicts, Status.REFUSED)
    blocked = defaultdict(set)
    for verdict in verdicts:
        for blocker in verdict.blockers:
            blocked[blocker].add(verdict.trial.entry)
    if blocked:
        yield "\nEntries blocked, by cause:"
    for blocker, names in sorted(blocked.items(), key=lambda item: (-len(item[1]), item[0])):
        yield f"{len(names):5}  {blocker}: {', '.join(sorted(names)[:4])}{', ...' * (len(names) > 4)}"
    yield ""
    yield from _failures(verdicts, Status.WRONG)


def totals(verdicts: Sequence[Verdict]) -> Iterator[str]:
    """A Markdown table of entries by dtype."""
    worst = _worst(verdicts)
    yield "| dtype     |    same | refused |   wrong |"
    yield "|-----------|--------:|--------:|--------:|"
    for dtype in DTYPES:
        if counts := Counter(status for (_, other), status in worst.items() if other == dtype):
            yield f"| {dtype:9} | " + " | ".join(f"{counts[status]:7}" for status in _COUNTED) + " |"


def document(verdicts: Sequence[Verdict], torch_version: str) -> str:
    limits = [verdict.effort.samples for verdict in verdicts if verdict.effort.samples]
    whole = [dtype for dtype in DTYPES if not any(v.effort.samples for v in verdicts if v.trial.dtype == dtype)]
    extent = f"a seeded choice of {min(limits)} or more samples" if limits else "all samples"
    extent += f" (for {', '.join(whole)}: all samples)" if limits and whole else ""
    lines = [_INTRODUCTION.format(version=torch_version, extent=extent), *totals(verdicts), ""]
    if wrong := list(_failures(verdicts, Status.WRONG)):
        lines += ["```", *wrong, "```", ""]
    lines += [f"| Operator | {' | '.join(DTYPES)} |", "|---" * (1 + len(DTYPES)) + "|"]
    worst = {key: status.value for key, status in _worst(verdicts).items() if status != Status.UNTESTED}
    for entry in sorted({entry for entry, _ in worst}):
        lines.append(f"| `{entry}` | {' | '.join(worst.get((entry, dtype), '') for dtype in DTYPES)} |")
    return "\n".join(lines) + "\n"


def read_document(page: str) -> tuple[str, dict[tuple[str, str], str]]:
    """From what `document` wrote: the release of PyTorch, and the status of each entry in each dtype."""
    rows = (re.split(r" *\| *", line)[1:-1] for line in page.splitlines() if line.startswith("| `"))
    dtypes = re.findall(r"\w+", re.findall(r"\| Operator (.*)", page)[0])
    statuses = {
        (entry.strip("`"), dtype): cell for entry, *row in rows for dtype, cell in zip(dtypes, row, strict=True)
    }
    return re.findall(r"with PyTorch ([\d.]+),", page)[0], statuses


def _worst(verdicts: Sequence[Verdict]) -> dict[tuple[str, str], Status]:
    """For each entry and dtype, the worst status among its forms."""
    by_severity = sorted(verdicts, key=lambda verdict: list(Status).index(verdict.status))
    return {(verdict.trial.entry, verdict.trial.dtype): verdict.status for verdict in by_severity}


def _failures(verdicts: Sequence[Verdict], status: Status) -> Iterator[str]:
    """One item for each entry and form: the dtypes that fail, and the first failing call of the first of them."""
    groups = defaultdict(list)
    for verdict in verdicts:
        if verdict.status == status:
            groups[verdict.trial.entry, verdict.trial.form].append(verdict)
    for (entry, form), group in sorted(groups.items()):
        name = entry if form == "function" else f"{entry} ({form})"
        dtypes = " ".join(verdict.trial.dtype for verdict in group)
        yield f"{status.value.upper()} {name} [{dtypes}] {group[0].call}\n    {group[0].reason}"
