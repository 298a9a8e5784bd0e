"""A plan of precisions as the arrays of a file, and back. They are what makes a file one of format 2."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from samewise.errors import LoadError
from samewise.ir.formats import FORMATS, Layer, PrecisionPlan, Rounding
from samewise.precision.narrowing import can_be_narrowed, narrowed, widened
from samewise.precision.report import Decision, LayerFormat, Precision
from samewise.saving import limits
from samewise.saving.container import PRECISION, Array
from samewise.saving.fields import count, members, require, text, typed

_BALANCE, _SCALES = f"{PRECISION}.balance.{{}}", f"{PRECISION}.scales.{{}}"


class SavedPrecision(NamedTuple):
    """`weights` are those that the file holds narrowed, as float32 again."""

    plan: PrecisionPlan
    report: Precision
    weights: dict[str, Array]


def with_precision(
    arrays: Mapping[str, Array], plan: PrecisionPlan, report: Precision, to_narrow: Collection[str] = ()
) -> dict[str, Array]:
    """The arrays of a file with a plan added, and with the weights `to_narrow` in half their bytes."""
    arrays, layers = dict(arrays), []
    for number, each in enumerate(report.layers):
        rounding = plan.roundings.get(Layer(each.weight, each.inputs, each.outputs))
        layers.append([*each, rounding.side if rounding else None])
        if rounding is not None and rounding.centres is not None and rounding.gains is not None:
            arrays[_BALANCE.format(number)] = np.stack([rounding.centres, rounding.gains])
    names = [name for name in sorted(to_narrow) if name in arrays and can_be_narrowed(arrays[name])]
    for number, name in enumerate(names):
        arrays[name], arrays[_SCALES.format(number)] = narrowed(arrays[name])
    description = {
        "tolerance": report.tolerance,
        "error": report.error,
        "samples": report.samples,
        "is_from_example": report.is_from_example,
        "layers": layers,
        "decisions": report.decisions,
        "narrowed": names,
    }
    arrays[PRECISION] = np.frombuffer(json.dumps(description, separators=(",", ":")).encode(), np.uint8)
    return arrays


def read_precision(arrays: Mapping[str, Array]) -> SavedPrecision | None:
    if PRECISION not in arrays:
        return None
    require(arrays[PRECISION].nbytes <= limits.DESCRIPTION_BYTES, "its plan of precisions is too long")
    try:
        description = json.loads(arrays[PRECISION].tobytes().decode())
    except (ValueError, RecursionError):
        raise LoadError("its plan of precisions is not JSON, or is nested too deeply") from None
    fields = "tolerance", "error", "samples", "is_from_example", "layers", "decisions", "narrowed"
    tolerance, error, samples, is_from_example, layers, decisions, names = members(description, "a plan", *fields)
    require(0 <= typed(error, float, "an error") <= typed(tolerance, float, "a tolerance") < math.inf, "no tolerance")
    formats, roundings = [], {}
    for number, (weight, inputs, outputs, name, side) in enumerate(_rows(layers, 5, "layers")):
        layer = Layer(text(weight, "a layer's name"), count(inputs, "inputs"), count(outputs, "outputs"))
        formats.append(LayerFormat(*layer, text(name, "a format")))
        require(name in (*FORMATS, "float32", "float16", "bfloat16"), f"there is no format {name[:80]!r}")
        require(side is None or (type(side) is int and side in (2, 4)), "a square's side must be 2 or 4")
        if name in FORMATS:
            roundings[layer] = Rounding(FORMATS[name], side, *_balance(arrays.get(_BALANCE.format(number)), inputs))
    decided = tuple(
        Decision(text(operator, "an operator"), text(line, "a line"), count(changed, "a count"))
        for operator, line, changed in _rows(decisions, 3, "decisions")
    )
    facts = count(samples, "samples"), typed(is_from_example, bool, "is_from_example"), tuple(formats), decided
    names = [text(name, "the name of a weight") for name in typed(names, list, "narrowed")]
    require(len(set(names)) == len(names), "a weight is narrowed twice")
    weights = {name: _widened(arrays.get(name), arrays.get(_SCALES.format(k))) for k, name in enumerate(names)}
    return SavedPrecision(PrecisionPlan(roundings), Precision(tolerance, error, *facts), weights)


def _rows(value: Any, length: int, what: str) -> list[Any]:
    rows = typed(value, list, what)
    require(all(type(row) is list and len(row) == length for row in rows), f"{what} needs rows of {length}")
    return rows


def _balance(array: Array | None, inputs: int) -> tuple[Array | None, Array | None]:
    if array is None:
        return None, None
    require(array.dtype == np.float32 and array.shape == (2, inputs), "a layer's balance does not fit it")
    require(np.isfinite(array).all() and (array[1] > 0).all(), "a balance must be finite, with positive gains")
    return array[0], array[1]


def _widened(integers: Array | None, scales: Array | None) -> Array:
    if integers is None or scales is None or (integers.dtype, scales.dtype) != (np.int16, np.float32):
        raise LoadError("a narrowed weight lacks its integers or its scales")
    require(integers.ndim > 1 and scales.shape == integers.shape[:1], "a narrowed weight's scales do not fit it")
    with np.errstate(all="ignore"):
        weight = widened(integers, scales)
    weight.flags.writeable = False
    return weight
