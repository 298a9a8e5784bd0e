"""Versions of `max`, `int`, `math.sqrt` and their kin that keep a size symbolic where the originals would pin it.

For plain values each does what its original does, so other threads may run into them unharmed. Code that does not get
them is traced correctly too, with more guards.
"""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.overrides import has_torch_function

from samewise.capture.bytecode import names_in, with_globals_replaced
from samewise.capture.passengers import Tripwire
from samewise.capture.symbols import compute, is_symbolic
from samewise.capture.whole_shapes import is_whole_shape


def _is_traced(value: object) -> bool:
    """Whether this is a tensor whose methods a function mode will see."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and has_torch_function((value,))


def _extreme(original: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not args:
            return original(*args, **kwargs)
        members = list(args[0]) if len(args) == 1 else args
        # Between an int and a float, the winner decides the type, and that takes a guard.
        kinds = {member.__class__ for member in members}
        if kinds in ({int}, {float}) and any(map(is_symbolic, members)):
            return functools.reduce(functools.partial(compute, original.__name__), members)
        return original(members)

    return stand_in


def _len(value: Any) -> Any:
    return value.size(0) if _is_traced(value) and value.dim() else len(value)


def _element(value: Any) -> Any:
    return value.item() if _is_traced(value) and not value.is_complex() else value


def _int(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return int(*args, **kwargs)
    value = _element(args[0])
    return math.trunc(value) if is_symbolic(value) else int(value)


def _float(*args: Any) -> Any:
    if len(args) != 1:
        return float(*args)
    value = _element(args[0])
    return torch.sym_float(value) if is_symbolic(value) else float(value)


def _type(*args: Any, **kwargs: Any) -> Any:
    return args[0].__class__ if len(args) == 1 and _has_another_class(args[0]) else type(*args, **kwargs)


def _has_another_class(value: object) -> bool:
    return type(value) is Tripwire or is_whole_shape(value) or is_symbolic(value)


def _of_elements(function: Callable[..., Any]) -> Callable[..., Any]:
    """`math` takes a tensor of one element as a float."""
    return lambda *values: function(*(_float(each) if _is_traced(each) else each for each in values))


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda value: compute(name, value) if is_symbolic(value) else getattr(math, name)(value)


def _log(value: Any, *base: Any) -> Any:
    if not is_symbolic(value):
        return math.log(value, *base)
    return compute("log", value) / _log(*base) if base else compute("log", value)


def _pow(base: Any, exponent: Any) -> Any:
    if (is_symbolic(base) or is_symbolic(exponent)) and base > 0:
        return _float(base) ** _float(exponent)
    return math.pow(base, exponent)


_MATH: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in ("sqrt", "log2", "exp")},
    "log": _log,
    "pow": _pow,
    "isnan": lambda value: value != value if is_symbolic(value) else math.isnan(value),
    "isinf": lambda value: abs(value) == math.inf if is_symbolic(value) else math.isinf(value),
    "isfinite": lambda value: abs(value) < math.inf if is_symbolic(value) else math.isfinite(value),
}
_MATH |= {name: getattr(math, name) for name in ("floor", "ceil")}
_MATH = {name: _of_elements(function) for name, function in _MATH.items()}
_math = ModuleType("math")
vars(_math).update(vars(math) | _MATH)

# Both are keyed by the identity of the original, since a global can be anything, and need not be hashable.
_EVERYWHERE: dict[int, object] = {
    id(max): _extreme(max),
    id(min): _extreme(min),
    id(len): _len,
    id(math): _math,
    **{id(getattr(math, name)): stand_in for name, stand_in in _MATH.items()},
}
_IN_CALLS: dict[int, object] = {id(int): _int, id(float): _float, id(type): _type}


def code_with_stand_ins(function: FunctionType) -> CodeType:
    """The function's code, calling stand-ins wherever it names one of their originals."""
    code, scope = function.__code__, function.__globals__
    originals = {name: id(scope.get(name, vars(builtins).get(name))) for name in names_in(code)}
    everywhere = {name: _EVERYWHERE[original] for name, original in originals.items() if original in _EVERYWHERE}
    in_calls = {name: _IN_CALLS[original] for name, original in originals.items() if original in _IN_CALLS}
    return with_globals_replaced(code, everywhere, in_calls) if everywhere or in_calls else code
