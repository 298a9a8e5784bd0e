"""Lists of foreign objects that travel among the arguments, and that the model never looks at.

A tokeniser's batch has one. Such objects are known by identity alone, so each call would need a trace of its own.
Instead the trace is made with a tripwire in the list's place, and if nothing touches that, it holds for any list.
"""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from samewise.calls.effects import is_passenger
from samewise.calls.trees import Opaque, Structure, walk

_PACKAGE = Path(__file__).parents[1]
# Its functions act for the model.
_STAND_INS = Path(__file__).with_name("stand_ins.py")


class _Touches(threading.local):
    count = 0


touches = _Touches()


def touch(*_: Any) -> NoReturn:
    touches.count += 1
    raise TypeError("this list is left out of the trace")


def _unless_ours(name: str) -> Any:
    """A method that trips the wire, unless it is samewise that is looking over the arguments."""

    def method(*args: Any) -> Any:
        files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next(file for file in files if not file.name.startswith("<frozen "))
        is_ours = caller.is_relative_to(_PACKAGE) and caller != _STAND_INS
        return getattr(object, name)(*args) if is_ours else touch()

    return method


class Tripwire:
    """Whatever else a list can do is an error here, which has the same effect unless the model catches it."""

    __slots__ = ()
    __len__ = __iter__ = __getitem__ = __setitem__ = __contains__ = __add__ = __radd__ = __mul__ = touch
    __getattribute__, __eq__ = _unless_ours("__getattribute__"), _unless_ours("__eq__")
    __hash__, __repr__ = _unless_ours("__hash__"), _unless_ours("__repr__")


Sequence.register(Tripwire)  # For `match`.
_TRIPWIRE = Structure("opaque", Tripwire, Opaque(Tripwire()))


def without_passengers(arguments: Structure) -> Structure:
    """The structure of a call, with the tripwire in place of each such list."""
    parts = (part._replace(children=tuple(map(_replaced, part.children))) for part in arguments.children)
    return arguments._replace(children=tuple(parts))


def _replaced(node: Structure) -> Structure:
    if not node.children:
        return node
    return _TRIPWIRE if is_passenger(node) else node._replace(children=tuple(map(_replaced, node.children)))


def has_tripwire(structure: Structure) -> bool:
    return any(node.cls is Tripwire for _, node in walk(structure))
