"""Gives a function other values for some of its global names, without touching its module or the builtins.

`int(size)` must return a real int, so a size can pass through it only if `int` is something else. Replacing the builtin
would break `type(x) is int` and `dtype=int`, in every thread. The bytecode tells a call from those other uses.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Mapping
from types import CodeType

_LOAD_GLOBAL, _LOAD_CONST, _NOP = dis.opmap["LOAD_GLOBAL"], dis.opmap["LOAD_CONST"], dis.opmap["NOP"]
_LOAD_ATTRIBUTE = (dis.opmap["LOAD_ATTR"], dis.opmap.get("LOAD_METHOD"))
# Since Python 3.11, the low bit of LOAD_GLOBAL's argument says that a call follows, and a few words of cache follow it.
_MARKS_CALLS = sys.version_info >= (3, 11)
_CACHE = dis.opmap.get("CACHE")
_NULL_COMES_FIRST = sys.version_info < (3, 13)
# Bytecode changes between releases. On a later one nothing is replaced, which costs guards and no correctness.
_IS_KNOWN = sys.implementation.name == "cpython" and sys.version_info < (3, 15)


def names_in(code: CodeType) -> set[str]:
    """The global and attribute names in a function and in the functions that it defines."""
    return set(code.co_names).union(*(names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


@functools.lru_cache(maxsize=1024)
def globals_in(code: CodeType) -> frozenset[str]:
    """The global names alone, which is slower to tell."""
    own = frozenset(each.argval for each in dis.get_instructions(code) if each.opname.endswith(("_GLOBAL", "_NAME")))
    return own.union(*(globals_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def texts_in(code: CodeType) -> set[str]:
    """The constant strings in a function and in the functions that it defines."""
    inner = (texts_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return {each for each in code.co_consts if isinstance(each, str)}.union(*inner)


def with_globals_replaced(code: CodeType, everywhere: Mapping[str, object], in_calls: Mapping[str, object]) -> CodeType:
    """Code that loads constants in place of these globals. Every instruction keeps its offset, and so its line."""
    if not _IS_KNOWN:
        return code
    constants = [
        with_globals_replaced(each, everywhere, in_calls) if isinstance(each, CodeType) else each
        for each in code.co_consts
    ]
    words = bytearray(code.co_code)
    start = argument = 0
    for offset in range(0, len(words), 2):
        operation, argument = words[offset], argument << 8 | words[offset + 1]
        if operation == dis.EXTENDED_ARG:
            continue
        if operation == _LOAD_GLOBAL:
            end = offset + 2
            while words[end] == _CACHE:
                end += 2
            name = code.co_names[argument >> 1 if _MARKS_CALLS else argument]
            pushes_null = _MARKS_CALLS and bool(argument & 1)
            values = in_calls if name in in_calls and pushes_null and words[end] not in _LOAD_ATTRIBUTE else everywhere
            load = _load_constant(len(constants), pushes_null)
            if name in values and len(load) <= end - start:
                constants.append(values[name])
                words[start:end] = load + bytes([_NOP, 0]) * ((end - start - len(load)) // 2)
        start, argument = offset + 2, 0
    return code.replace(co_code=bytes(words), co_consts=tuple(constants))


def _load_constant(index: int, pushes_null: bool) -> bytes:
    load = (bytes([dis.EXTENDED_ARG, index >> 8]) if index > 0xFF else b"") + bytes([_LOAD_CONST, index & 0xFF])
    null = bytes([dis.opmap["PUSH_NULL"], 0]) if pushes_null else b""
    return null + load if _NULL_COMES_FIRST else load + null
