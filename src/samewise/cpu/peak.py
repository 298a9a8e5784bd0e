"""A loop of nothing but independent multiply-adds: the most arithmetic that a core can do."""

from __future__ import annotations

from samewise.codegen.builder import Function, module
from samewise.codegen.targets import Target

NAME = "samewise_peak"


def chains(target: Target) -> int:
    """As many as the registers hold beside the operand, which is more than latency times throughput on any core."""
    return target.registers * 3 // 4


def peak_text(target: Target) -> str:
    """`void (i64 steps, ptr place)`, where `place` holds a vector of zeros for each chain."""
    f = Function(NAME, ["i64", "ptr"])
    steps, place = f.parameters
    places = [place.at(k * target.lanes) for k in range(chains(target))]
    sums = [f.variable(f.load(each, lanes=target.lanes)) for each in places]
    factor = f.load(place, lanes=target.lanes) + 0.001
    with f.loop(0, steps):
        for total in sums:
            total.set(f.fma(factor, factor, total.get()))
    for total, each in zip(sums, places, strict=True):
        f.store(total.get(), each)
    return module(f)
