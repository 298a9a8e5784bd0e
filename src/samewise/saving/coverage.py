"""What `save` says of a file: whether it is safe to ship, which sizes it takes, and a call that it lacks."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from samewise.calls.autocast import Autocast
from samewise.errors import Origin, located
from samewise.ir.expr import Expr
from samewise.ir.graph import Graph
from samewise.saving.candidates import DENSE, Values, far_from, moving_with, resized, thresholds

# Beyond this many separate ranges, an axis is taken to follow a pattern.
_MOST_RANGES = 3


class Coverage(list[str]):
    """The paths of the model that a file lacks, so it is empty if the file is safe to ship. As text, it says so.

    `variants` counts those in the file.
    """

    def __init__(self, lacks: Iterable[str] = (), summary: str = "", variants: int = 0) -> None:
        super().__init__(lacks)
        self.summary, self.variants = summary, variants

    def __repr__(self) -> str:
        return self.summary


class Lack(NamedTuple):
    """`calls` completes "the file lacks", and `detail` is for the reader who wants the condition."""

    calls: str
    origin: Origin | None = None
    detail: str = ""


def coverage(taken: Sequence[str], lacks: Sequence[Lack], autocast: Autocast, variants: int) -> Coverage:
    """`taken` has what `sizes_taken` gives for each signature."""
    sizes = "; or ".join(dict.fromkeys(filter(None, taken)))
    if not lacks:
        summary = f"Safe to ship: the file takes every size that the model does{f': {sizes}' if sizes else ''}."
    else:
        calls, origin, _ = lacks[0]
        line = f" ({Path(origin.file).name}:{origin.line})" if origin and origin.file else ""
        more = f", and has {len(lacks) - 1} more gap{'s' * (len(lacks) > 2)}" if len(lacks) > 1 else ""
        summary = (
            f"Not safe to ship yet: the file {f'takes {sizes}, but ' if sizes else ''}lacks {calls}{line}{more}. "
            "Make each such call that you need, then save again."
        )
    if any(autocast):
        summary += f" It always computes as under {autocast}."
    return Coverage((located(each.calls + each.detail, each.origin) for each in lacks), summary, variants)


def call_at(graph: Graph, values: Values) -> str:
    """As in "x of shape (17, 2)", for the arguments that differ from the example."""
    parts = []
    for each in graph.arguments:
        if each.value is not None and values[each.value] != graph.example[each.value]:
            parts.append((each.name, f"= {values[each.value]}"))
        elif any(values[size] != graph.example[size] for size in each.shape):
            parts.append((each.name, f"of shape {tuple(values[size] for size in each.shape)}"))
    return _listed(parts)


def sizes_taken(graph: Graph, others: Sequence[Graph], takes: Callable[[Values], bool]) -> str:
    """As in "x of shape (any, 3, 8 or more)". Each axis is varied from the example, with those that must equal it."""
    limits = set(thresholds(node.holds for each in (graph, *others) for node in each.head_conditions))
    axes: dict[Expr, str] = {}
    for size in (size for each in graph.arguments for size in each.shape if size not in axes):
        now, group = graph.example[size], moving_with(graph, size)
        points = sorted(x for x in {*DENSE, *limits, now - 1, now, now + 1, 2 * now, *far_from(now)} if x >= 0)
        text = _axis(points, lambda n, group=group: takes(resized(graph, dict.fromkeys(group, n))))  # type: ignore[misc]
        axes.update(dict.fromkeys(group, text))
    shapes = ((each.name, ", ".join(axes[size] for size in each.shape)) for each in graph.arguments if each.shape)
    return _listed((name, f"of shape ({shape})") for name, shape in shapes)


def _axis(points: Sequence[int], takes: Callable[[int], bool]) -> str:
    marks = list(map(takes, points))
    runs = [list(run) for is_taken, run in itertools.groupby(range(len(points)), marks.__getitem__) if is_taken]
    taken = list(itertools.compress(points, marks))
    step, least = math.gcd(*taken), next(filter(None, taken), 0)
    missing = [n for n in points if step > 1 and n >= least and n % step == 0 and n not in taken]
    if len(runs) > _MOST_RANGES and step > 1 and (not missing or missing[0] == taken[-1] + step):
        return f"multiples of {step}" + f" from {least}" * (least > step) + f" up to {taken[-1]}" * bool(missing)

    def edge(after: int, is_taken: bool) -> int:
        """Where the answer turns, between two points."""
        between = range(points[after - 1] + 1, points[after])
        return between.start + bisect.bisect_left(between, True, key=lambda n: takes(n) == is_taken)

    ranges = []
    for run in runs[: _MOST_RANGES - (len(runs) > _MOST_RANGES)]:
        low = edge(run[0], True) if run[0] else 0
        if run[-1] + 1 == len(points):
            ranges.append(f"{low} or more" if low else "any")
        else:
            high = edge(run[-1] + 1, False) - 1
            ranges.append(str(low) if low == high else f"{low} to {high}")
    return " or ".join(ranges) + " and so on" * (len(runs) > _MOST_RANGES)


def _listed(parts: Iterable[tuple[str, str]]) -> str:
    """Arguments with one description share it."""
    names: dict[str, list[str]] = {}
    for name, description in parts:
        names.setdefault(description, []).append(name)
    return _joined([f"{_joined(each)} {description}" for description, each in names.items()])


def _joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
