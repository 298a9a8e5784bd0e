"""Tells text that only people will read from text that the model may act on.

Models format sizes into the messages of assertions that hold, and a guard there would pin every size. Any other text,
such as the key of a dictionary, can steer the model.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

# Functions that check a condition or report a message, by their module and the start of their name.
_REPORTERS = (
    ("torch", ("_assert", "_check")),
    ("transformers.utils.import_utils", ("torch_compilable_check",)),
    ("transformers.utils.logging", ("warning_", "info_")),
    ("logging", ("debug", "info", "warn", "error", "critical", "exception", "log")),
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef)


def is_for_people(frame: FrameType | None) -> bool:
    """Whether the statement that is making text in `frame`, or through the standard library, only reports it."""
    while frame is not None and _package(frame) in sys.stdlib_module_names:
        frame = frame.f_back
    if frame is None or _package(frame) == "samewise":
        return True
    if frame.f_code.co_name == "<lambda>":
        return False  # It shares its line with a statement that is not its own.
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    callees = _callees_by_line(source).get(frame.f_lineno)
    return callees is not None and all(_is_reporter(_look_up(path, frame)) for path in callees)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _look_up(path: str, frame: FrameType) -> Any:
    """What a dotted name means in a frame, found without running any code."""
    first, *attributes = path.split(".")
    found = {**vars(builtins), **frame.f_globals, **frame.f_locals}.get(first)
    for attribute in attributes:
        found = inspect.getattr_static(found, attribute, None)
    return found


def _is_reporter(function: Any) -> bool:
    if function is print or function is warnings.warn:
        return True
    return inspect.isfunction(function) and any(
        function.__module__ == module and function.__name__.startswith(names) for module, names in _REPORTERS
    )


@functools.lru_cache(maxsize=64)
def _callees_by_line(source: str) -> dict[int, frozenset[str]]:
    """The lines whose text goes nowhere but to an `assert`, a `raise`, or the functions of these names."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    found = {line: callees for each in statements if (callees := _callees(each)) is not None for line in _lines(each)}
    for function in (node for node in ast.walk(tree) if isinstance(node, _SCOPES)):
        found.update(_assigned_messages(function, found))
    return found


def _callees(statement: ast.stmt) -> frozenset[str] | None:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return frozenset([ast.unparse(statement.value.func)])
    return frozenset() if isinstance(statement, ast.Assert | ast.Raise) else None


def _assigned_messages(function: ast.AST, reports: dict[int, frozenset[str]]) -> list[tuple[int, frozenset[str]]]:
    """The lines that assign to a local variable which only such statements read."""
    nodes = list(ast.walk(function))
    outer = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    reads: dict[str, list[int]] = {}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            reads.setdefault(node.id, []).append(node.lineno)
    messages = []
    for node in nodes:
        if isinstance(node, ast.Assign) and len(node.targets) == 1 and isinstance(target := node.targets[0], ast.Name):
            lines = reads.get(target.id, [])
            if lines and target.id not in outer and _is_text(node.value) and all(line in reports for line in lines):
                callees = frozenset(callee for line in lines for callee in reports[line])
                messages += [(line, callees) for line in _lines(node)]
    return messages


def _is_text(value: ast.expr) -> bool:
    """Whether an expression puts text together, where another might look something up by it."""
    if isinstance(value, ast.BinOp):
        return _is_text(value.left) or _is_text(value.right)
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        return value.func.attr == "format"
    return isinstance(value, ast.JoinedStr) or (isinstance(value, ast.Constant) and isinstance(value.value, str))


def _lines(statement: ast.stmt) -> Iterator[int]:
    yield from range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
