"""What a compiled model accepts, returns and does, as plain data that prints well. It needs no PyTorch."""

from __future__ import annotations

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samewise.calls.effects import output_names
from samewise.errors import Origin, located
from samewise.ir import sizes
from samewise.ir.domain import Domain, domain_of, is_range
from samewise.ir.dtypes import BOOL, INDEX
from samewise.ir.elements import Tensor
from samewise.ir.expr import Expr, Term, dtype_of
from samewise.ir.graph import Alias, Condition, DataCheck, Failure, Graph
from samewise.ir.printer import formula
from samewise.ir.rewriting import symbols
from samewise.ir.scalars import not_, parts_of
from samewise.ir.trace import NumberExample, Slot, Step, TensorExample, Trace

if TYPE_CHECKING:
    from samewise.model.fallbacks import Fallback
    from samewise.runtime.variant import Variant


@dataclass(frozen=True)
class Described:
    """An argument or a result. An argument's `shape` has what each axis may be, and a result's has formulas.

    A number has no shape, and a result that is a number has a `formula`.
    """

    name: str
    dtype: str
    shape: tuple[str, ...] | None
    formula: str | None = None

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{', '.join(self.shape)}]"
        return f"{self.name}: {self.dtype}{shape}" + (f" = {self.formula}" if self.formula else "")


@dataclass(frozen=True)
class Remark:
    text: str
    origin: Origin

    def __str__(self) -> str:
        return located(self.text, self.origin)


@dataclass(frozen=True)
class VariantExplanation:
    """`checks` are what eager needs beyond the ranges in `inputs`. `fused` has the layers of each fused kernel."""

    inputs: tuple[Described, ...]
    outputs: tuple[Described, ...]
    writes: tuple[str, ...]
    checks: tuple[Remark, ...]
    guards: tuple[Remark, ...]
    resizes: tuple[Remark, ...]
    kernels: int
    fused: tuple[tuple[str, ...], ...]

    def __str__(self) -> str:
        return "\n".join(
            [
                *_section("Accepts", self.inputs),
                *_section("Returns", self.outputs),
                *_section("Writes to", self.writes),
                *_section("Raises, as eager does", self.checks),
                *_section("Guards (where one fails, the model's Python takes another path)", self.guards),
                *_section("Resizes that PyTorch floors, and image libraries round", self.resizes),
                *_section(f"Fused ({len(self.fused)} of {self.kernels} kernels)", map(" + ".join, self.fused)),
            ]
        )


@dataclass(frozen=True)
class Explanation:
    variants: tuple[VariantExplanation, ...]
    fallbacks: tuple[Fallback, ...]

    def as_dict(self) -> dict[str, Any]:
        """The same facts, ready for `json.dumps`."""
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        parts = list(map(str, self.variants))
        if len(parts) > 1:
            parts = [f"Variant {k} of {len(parts)}\n{textwrap.indent(part, '  ')}" for k, part in enumerate(parts, 1)]
        return "\n".join([*parts, *(_section("Fallbacks", self.fallbacks) or ["No fallbacks."])])

    __repr__ = __str__


def explain(variants: Iterable[Variant], fallbacks: Iterable[Fallback]) -> Explanation:
    return Explanation(tuple(map(_explain_variant, variants)), tuple(fallbacks))


def _section(title: str, entries: Iterable[object]) -> list[str]:
    lines = [textwrap.indent(str(entry), "  ") for entry in entries]
    return [title, *lines] if lines else []


def _explain_variant(variant: Variant) -> VariantExplanation:
    graph, trace = variant.program.graph, variant.recording.trace
    variant.program.build()
    conditions = [node for node in graph.nodes if isinstance(node, Condition)]
    own = {size for argument in graph.arguments for size in argument.shape}
    checked = [part for node in conditions if node.reason.failure is Failure.CHECK for part in _parts(node)]
    domain = domain_of(part for part in checked if own.issuperset(symbols(part)))
    nodes = dict.fromkeys(kernel.node for segment in variant.program.segments for kernel in segment.kernels)
    names = [each.name for each in graph.arguments] + [each.name for each in trace.weights]
    outputs = zip(output_names(variant.recording.result), graph.results, strict=True)
    return VariantExplanation(
        inputs=tuple(_inputs(graph, domain)),
        outputs=tuple(_output(name, result, graph, trace, domain) for name, result in outputs),
        writes=tuple(names[position] for external, _ in graph.writes for position in external.positions),
        checks=tuple(_remarks(graph, Failure.CHECK, domain)),
        guards=tuple(_remarks(graph, Failure.GUARD, domain)),
        resizes=tuple(dict.fromkeys(_resizes(trace))),
        kernels=len(nodes),
        fused=tuple(_layers(node.origins) for node in nodes if len(node.origins) > 1),
    )


def _inputs(graph: Graph, domain: Domain) -> Iterator[Described]:
    def allowed(size: Expr) -> str:
        low, high = domain.range_of(size)
        if high == size.high:
            return f">= {low}" if low else "any"
        return str(low) if low == high else f"{low} to {high}"

    for argument, dtype in zip(graph.arguments, graph.dtypes, strict=False):
        if argument.value is None:
            yield Described(argument.name, dtype.value, tuple(map(allowed, argument.shape)))
        else:
            yield Described(argument.name, _python_type(argument.value), None)


def _output(name: str, result: Any, graph: Graph, trace: Trace, domain: Domain) -> Described:
    if not isinstance(result, Tensor | Alias | Slot):
        return Described(name, _python_type(result), None, formula(domain.simplified(result)))
    if isinstance(result, Slot):
        shapes = [*(each.shape for each in graph.arguments), *(each.example.shape for each in trace.weights)]
        dtype, shape = graph.dtypes[result.number], shapes[result.number]
    else:
        dtype, shape = result.dtype, result.shape
    return Described(name, dtype.value, tuple(formula(domain.simplified(size)) for size in shape))


def _python_type(number: Term) -> str:
    return {INDEX: "int", BOOL: "bool"}.get(dtype_of(number), "float")


def _parts(node: Condition) -> list[Term]:
    # `int()` checks that a float is finite, which one that is computed from sizes is in any model that works.
    is_conversion = node.reason.message.startswith("number.") and "cannot make an integer" in node.reason.message
    if is_conversion and all(each.dtype is INDEX for each in symbols(node.holds)):
        return []
    return parts_of("and", _without_cast(node.holds))


def _without_cast(condition: Term) -> Term:
    """A guard on a bool is recorded as `int(condition) == 1`, or 0."""
    if isinstance(condition, Expr) and condition.op == "zero":
        parts, constant = sizes.terms(condition.args[0])
        term = next(iter(parts))
        if len(parts) == 1 and term.op == "cast" and dtype_of(term.args[0]) is BOOL:
            return term.args[0] if constant else not_(term.args[0])
    return condition


def _remarks(graph: Graph, failure: Failure, domain: Domain) -> Iterator[Remark]:
    said: set[object] = set()
    for node in graph.nodes:
        if not isinstance(node, Condition | DataCheck) or node.reason.failure is not failure:
            continue
        reason, is_check = node.reason, failure is Failure.CHECK
        if isinstance(node, DataCheck):
            message = reason.message.format(*map(formula, reason.values)).strip()
            texts = [f"{reason.error} if {message}" if is_check else f"on the values that reach {message}"]
        else:
            parts = _parts(node)
            parts = [p for p in parts if not (is_check and is_range(p) and symbols(p)[0] in domain.ranges)]
            left = [formula(part) for part in map(domain.simplified, parts) if part is not True]
            texts = [f"{reason.error} unless {text}" if is_check else text for text in left]
        for text in texts:
            # The first line to need a condition is the one that raises. Guards are worth knowing at every line.
            key = text if is_check and isinstance(node, Condition) else (text, reason.origin)
            if key not in said:
                said.add(key)
                yield Remark(text, reason.origin)


def _layers(origins: Sequence[Origin]) -> tuple[str, ...]:
    def name(origin: Origin) -> str:
        return origin.layer or (f"{Path(origin.file).name}:{origin.line}" if origin.file else "the model")

    return tuple(dict.fromkeys(map(name, origins)))


def _resizes(trace: Trace) -> Iterator[Remark]:
    given = [each.example for each in trace.inputs] + [each.example for each in trace.weights]
    examples: dict[Slot, Any] = {example.slot: example for example in given}
    makers: dict[Slot, Step] = {}
    for step in trace.steps:
        for made in filter(None, step.results):
            examples[made.slot], makers[made.slot] = made, step
        if not ("upsample_" in step.operator or "adaptive_avg_pool" in step.operator) or step.raised:
            continue
        source, result = examples.get(step.arguments[0]), step.results[0]  # type: ignore[arg-type]
        factors = [examples[f].value if isinstance(f, Slot) else f for f in _floored_factors(step, makers)]
        if factors and isinstance(source, TensorExample) and isinstance(result, TensorExample):
            scaled = [size * factor for size, factor in zip(source.shape[2:], factors, strict=True)]
            if any(round(each) != math.floor(each) for each in scaled):
                rounded = (*source.shape[:2], *map(round, scaled))
                cure = "samewise.interpolate(..., round_with_scale_factor=True)"
                text = f"interpolate makes {source.shape} into {result.shape}; {cure} would give {rounded}"
                yield Remark(text, step.origin)


def _floored_factors(step: Step, makers: dict[Slot, Step]) -> Sequence[Any]:
    """The scale factors of a plain `interpolate`. If it recomputes them, they show as `int(x.size(axis) * factor)`."""
    source, size, *rest = step.arguments
    if size is None and rest and isinstance(rest[-1], tuple):
        return rest[-1]

    def operands(argument: Any, operator: str) -> tuple[Any, ...]:
        maker = makers.get(argument) if isinstance(argument, Slot) else None
        is_own = maker is not None and maker.operator == operator and isinstance(maker.results[0], NumberExample)
        return maker.arguments if maker and is_own else (None, None)

    products = [operands(operands(each, "number.trunc")[0], "number.mul") for each in size or ()]  # type: ignore[union-attr]
    is_plain = all(operands(extent, "size") == (source, axis) for axis, (extent, _) in enumerate(products, 2))
    return [factor for _, factor in products] if is_plain else ()
