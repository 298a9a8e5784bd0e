"""Tells from a model's bytecode that it only appends to a list, as a hook that collects features does."""

from __future__ import annotations

import collections
import dis
import re
from types import CodeType

from samewise.capture.holders import Holder, Items, Place
from samewise.capture.survey import Survey

# Instructions as letters. A key is a value and its attributes, and `a` is the method `append` or `extend`.
_UNREMARKABLE = ("EXTENDED_ARG", "PRECALL")
_LETTERS = {
    **dict.fromkeys(
        ("LOAD_CONST", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_GLOBAL", "LOAD_SMALL_INT"), "v"
    ),
    **dict.fromkeys(("CALL", "CALL_METHOD"), "c"),
    "BINARY_SUBSCR": "g",
    "STORE_SUBSCR": "s",
    "CONTAINS_OP": "i",
    "BUILD_LIST": "l",
}
# `d[key].append`, `d.setdefault(key, []).append`, `d[key] = ...` and `key in d`.
_APPENDS, _APPENDS_TO_ITEM = re.compile("a"), re.compile(r"v\.*ga|dv\.*lca|v\.*s|i")


def is_log(place: Place, survey: Survey) -> bool:
    """Whether the model only appends to a list, so that no call depends on what it holds."""
    holder = place.holder
    if type(holder.owner) not in (list, collections.deque) or not survey.has_one_way_to(holder.owner):
        return False
    if not holder.name.endswith("]"):
        return _is_only_appended(holder, survey, False)
    dicts = ((each, contents) for each, contents in survey.holders.values() if type(each) is Items)
    parents = [each for each, contents in dicts if any(item is holder.owner for item in contents.values())]
    return bool(parents) and is_dict_of_logs(parents[0], survey)


def is_dict_of_logs(holder: Holder, survey: Survey) -> bool:
    return _is_only_appended(holder, survey, True)


def _is_only_appended(holder: Holder, survey: Survey, is_dict: bool) -> bool:
    name, codes = holder.name.rpartition(".")[2], [function.__code__ for function in survey.functions]
    is_named = name in survey.mentioned or any(name in code.co_freevars for code in codes)
    return (
        is_named
        and survey.has_one_way_to(holder.owner)
        and all(_only_appends_to(code, name, is_dict) for code in codes)
    )


def _only_appends_to(code: CodeType, name: str, is_dict: bool) -> bool:
    """Whether a function reads no element of the lists in variables and attributes of this name, or in their items."""
    if not all(_only_appends_to(each, name, is_dict) for each in code.co_consts if isinstance(each, CodeType)):
        return False
    if name not in (*code.co_names, *code.co_freevars, *code.co_consts):
        return True
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _UNREMARKABLE]
    letters = "".join(map(_letter, instructions))
    uses = (k for k, each in enumerate(instructions) if each.argval == name and not each.opname.startswith("STORE"))
    return all((_APPENDS_TO_ITEM if is_dict else _APPENDS).match(letters, k + 1) for k in uses)


def _letter(instruction: dis.Instruction) -> str:
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return {"append": "a", "extend": "a", "setdefault": "d"}.get(instruction.argval, ".")
    return (
        "g"
        if instruction.argrepr == "[]" and instruction.opname == "BINARY_OP"
        else _LETTERS.get(instruction.opname, "?")
    )
