"""What the zoo needs to know of one model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def on(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)


@dataclass(frozen=True)
class Subject:
    """It is compiled and timed on `example`, and compared with eager on that and on `others`.

    `rival` does the example's work in the library that the model came from. `comparable` puts results whose order
    rounding can change into a form where it cannot, given ours and eager's.
    """

    model: Any
    example: Call
    others: list[Call]
    may_fall_back: bool = False
    rival: Callable[[], object] | None = None
    comparable: Callable[[Any, Any], tuple[Any, Any]] = lambda ours, theirs: (ours, theirs)


@dataclass(frozen=True)
class Recipe:
    """The `uses` of a library must give the same before and after its `modules` are accelerated.

    If the library makes copies of those, `anew` has it make them again, and `in_use` gives them.
    """

    modules: list[Any]
    uses: list[Callable[[], Any]]
    anew: Callable[[], None] = lambda: None
    in_use: Callable[[], list[Any]] | None = None
