"""A trace as JSON, and back. Reading checks its form, and that each slot is defined once and before it is used."""

from __future__ import annotations

import re
from typing import Any

from samewise.errors import Origin
from samewise.ir.dtypes import INDEX, DType
from samewise.ir.trace import Argument, Input, Named, NumberExample, Slot, Step, TensorExample, Trace, Weight
from samewise.saving import limits
from samewise.saving.fields import (
    count,
    counts,
    deeper,
    extents,
    members,
    read_number,
    require,
    text,
    typed,
    write_number,
)

_DTYPES = {dtype.value: dtype for dtype in DType if dtype is not INDEX}
_WORD = re.compile(r"\w{1,100}", re.ASCII)
_OPERATOR = re.compile(r"\w{1,100}(\.\w{1,100}){0,2}", re.ASCII)
_ORIGIN = ("file", "line", "function", "source", "layer")
_STEP = ("operator", "arguments", "keywords", "results", "origin", "writes", "raised")

Example = TensorExample | NumberExample


def write_trace(trace: Trace, origins: dict[Origin, int]) -> dict[str, Any]:
    """`origins` numbers the user's lines, for all the traces of a file."""
    return {
        "inputs": [{"name": each.name, "example": _write_example(each.example)} for each in trace.inputs],
        "weights": [
            {"name": each.name, "example": _write_example(each.example), "literal": each.literal}
            for each in trace.weights
        ],
        "steps": [_write_step(step, origins.setdefault(step.origin, len(origins))) for step in trace.steps],
        "outputs": [slot.number for slot in trace.outputs],
    }


def write_origin(origin: Origin) -> dict[str, Any]:
    values = origin.file, origin.line, origin.function, origin.source[: limits.TEXT], origin.layer
    return dict(zip(_ORIGIN, values, strict=True))


def _write_step(step: Step, origin: int) -> dict[str, Any]:
    return {
        "operator": step.operator,
        "arguments": _write_argument(step.arguments),
        "keywords": {name: _write_argument(value) for name, value in step.keywords},
        "results": [None if each is None else _write_example(each) for each in step.results],
        "origin": origin,
        "writes": [slot.number for slot in step.writes],
        "raised": step.raised,
        **({"script": True} if step.in_script else {}),
    }


def _write_argument(argument: Argument) -> Any:
    match argument:
        case Slot(number):
            return {"slot": number}
        case DType():
            return {"dtype": argument.value}
        case Named(kind, name):
            return {kind: "cpu" if kind == "device" else name}  # A file belongs to no device.
        case tuple():
            return [_write_argument(each) for each in argument]
        case complex():
            return {"complex": [write_number(argument.real), write_number(argument.imag)]}
        case float():
            return write_number(argument)
    return argument


def _write_example(example: Example) -> dict[str, Any]:
    if isinstance(example, NumberExample):
        return {"slot": example.slot.number, "value": write_number(example.value)}
    return {
        "slot": example.slot.number,
        "dtype": example.dtype.value if isinstance(example.dtype, DType) else example.dtype.name,
        "shape": example.shape,
        "strides": example.strides,
        "offset": example.offset,
        "shares": example.shares and example.shares.number,
    }


def read_origin(value: Any) -> Origin:
    file, line, *rest = members(value, "an origin", *_ORIGIN)
    return Origin(_printable(file), count(line, "a line"), *map(_printable, rest))


def _printable(value: Any) -> str:
    """Such text ends up in messages, where a control character could drive the terminal."""
    shown = text(value, "a name")
    return shown if shown.isprintable() else "".join(each if each.isprintable() else " " for each in shown)


def _word(value: Any, what: str, pattern: re.Pattern[str] = _WORD) -> str:
    require(pattern.fullmatch(typed(value, str, what)), f"{what} is not a name")
    return value  # type: ignore[no-any-return]


def read_trace(value: Any, origins: list[Origin]) -> Trace:
    inputs, weights, steps, outputs = members(value, "a trace", "inputs", "weights", "steps", "outputs")
    require(len(typed(steps, list, "steps")) <= limits.STEPS, f"a trace has more than {limits.STEPS} steps")
    reader = _Reader(origins)
    return Trace(
        tuple(map(reader.input, typed(inputs, list, "inputs"))),
        tuple(map(reader.weight, typed(weights, list, "weights"))),
        tuple(map(reader.step, steps)),
        tuple(map(reader.slot, typed(outputs, list, "outputs"))),
    )


class _Reader:
    def __init__(self, origins: list[Origin]) -> None:
        self._origins = origins
        self._defined: dict[int, Example] = {}
        self._used: set[int] = set()

    def input(self, value: Any) -> Input:
        name, example = members(value, "an input", "name", "example")
        self._used.clear()
        return Input(_printable(name), self._example(example))

    def weight(self, value: Any) -> Weight:
        name, example, literal = members(value, "a weight", "name", "example", "literal")
        self._used.clear()
        return Weight(
            _printable(name), typed(self._example(example), TensorExample, "a weight"), typed(literal, bool, "literal")
        )

    def step(self, value: Any) -> Step:
        in_script = type(value) is dict and value.get("script") is True
        parts = members(value, "a step", *_STEP, *["script"] * in_script)
        operator, arguments, keywords, results, origin, writes, raised = parts[: len(_STEP)]
        self._used.clear()
        arguments = tuple([self._argument(each) for each in typed(arguments, list, "arguments")])
        keywords = typed(keywords, dict, "keywords").items()
        keywords = tuple([(_word(name, "a keyword"), self._argument(each)) for name, each in keywords])
        writes = tuple(map(self._tensor_argument, typed(writes, list, "writes")))
        results = [None if each is None else self._example(each, writes) for each in typed(results, list, "results")]
        if operator in ("number.pow", "number.lshift", "number.rshift", "number.round"):
            self._limit_exponent(operator, arguments)
        return Step(
            _word(operator, "an operator", _OPERATOR),
            arguments,
            keywords,
            tuple(results),
            self._origins[count(origin, "an origin", len(self._origins))],
            writes,
            None if raised is None else _word(raised, "an error"),
            in_script,
        )

    def _limit_exponent(self, operator: str, arguments: tuple[Argument, ...]) -> None:
        """Python would spend hours and gigabytes on a whole number that is then found to be too large."""
        values = [getattr(self._defined[a.number], "value", 0) if isinstance(a, Slot) else a for a in arguments]
        match values:
            case [int(base), int(exponent)] if abs(base) > 1 or operator != "number.pow":
                require(abs(exponent) <= limits.NUMBER_BITS, f"a number has more than {limits.NUMBER_BITS} bits")
            case [_, _] if operator.endswith("shift"):
                require(False, "a float is shifted")

    def slot(self, number: Any) -> Slot:
        require(count(number, "a slot") in self._defined, "a slot is used before it is defined")
        self._used.add(number)
        return self._defined[number].slot

    def _tensor_argument(self, number: Any) -> Slot:
        is_argument = count(number, "a slot") in self._used and isinstance(self._defined[number], TensorExample)
        require(is_argument, "a step writes to what is no tensor among its arguments")
        return self._defined[number].slot

    def _argument(self, value: Any, depth: int = 0) -> Argument:
        if value is None:
            return None
        if type(value) is list:
            return tuple([self._argument(each, deeper(depth)) for each in value])
        if type(value) is str:
            return _printable(value)
        if type(value) is not dict or "float" in value:
            return read_number(value)
        require(len(value) == 1, "an argument must have one member")
        ((kind, name),) = value.items()
        if kind == "slot":
            return self.slot(name)
        if kind == "complex":
            require(len(typed(name, list, "a complex number")) == 2, "a complex number must have two parts")
            return complex(*map(read_number, name))
        if kind == "dtype":
            return _dtype(name)
        return Named(_word(kind, "a kind of argument"), _printable(name))

    def _example(self, value: Any, writes: tuple[Slot, ...] = ()) -> Example:
        example: Example
        if type(value) is dict and "value" in value:
            slot, number = members(value, "a number", "slot", "value")
            example = NumberExample(Slot(count(slot, "a slot")), read_number(number))
        else:
            names = "slot", "dtype", "shape", "strides", "offset", "shares"
            slot, dtype, shape, strides, offset, shares = members(value, "a tensor", *names)
            shape, strides = extents(shape, "an extent"), counts(strides, "a stride")
            require(len(shape) == len(strides), "a tensor needs a stride for each axis")
            shares = None if shares is None else self.slot(shares)
            slot = Slot(count(slot, "a slot"))
            example = TensorExample(slot, _dtype(dtype), shape, strides, count(offset, "an offset"), shares)
        is_rewritten = example.slot in writes and isinstance(example, TensorExample)
        require(is_rewritten or example.slot.number not in self._defined, "a slot is defined twice")
        self._defined[example.slot.number] = example
        return example


def _dtype(name: Any) -> DType | Named:
    return _DTYPES.get(_word(name, "a dtype")) or Named("dtype", name)
