"""Says why a call needs a compilation."""

from __future__ import annotations

from collections.abc import Sequence

from samewise.calls.signatures import Invocation, Kind, Signature, TensorKind
from samewise.calls.trees import Structure, leaf_names, walk
from samewise.errors import located
from samewise.model.following.situations import Follower
from samewise.runtime.program import Miss
from samewise.runtime.variant import Variant, needs


def why_compiling(name: str, call: Invocation, misses: Sequence[tuple[Variant, Miss]], follower: Follower) -> str:
    """`name` is the model's, and `misses` are those of the variants that have the call's signature."""
    known, start = call.binding.situation.variants, f"compiling {name}"
    if misses:
        miss = max((miss for _, miss in misses), key=lambda each: each.reason.step)
        return located(f"{start} again: this call takes another path", miss.reason.origin, needs(miss))
    if known.get(call.signature):
        return f"{start} again: a number among its arguments has a new value, or they share memory in a new way"
    if others := [signature for signature, variants in known.items() if variants]:
        return f"{start} again: {_difference(call.signature, others[-1])}"
    return (
        f"{start} again: {follower.last_change} has changed" if follower.last_change else f"{start} for its first call"
    )


def _difference(new: Signature, old: Signature) -> str:
    now, before = _described(new), _described(old)
    for path in (*now, *before):
        if now.get(path) != before.get(path):
            return f"{path} is now {now.get(path, 'left out')}, and was {before.get(path, 'left out')}"
    return "its arguments or PyTorch's settings are new"


def _described(signature: Signature) -> dict[str, str]:
    """Each leaf and each constant of a call, by its path."""
    positional, keywords = signature[0].children
    named: list[tuple[str, Structure]] = [(f"argument {k}", each) for k, each in enumerate(positional.children)]
    named += zip(keywords.detail, keywords.children, strict=True)
    paths = [path for name, argument in named for path in leaf_names(argument, name)]
    nodes = [(path, node) for name, argument in named for path, node in walk(argument, name)]
    constants = {path: repr(node.detail)[:40] for path, node in nodes if node.kind == "constant"}
    return constants | dict(zip(paths, map(_kind, signature[1]), strict=False))


def _kind(kind: Kind) -> str:
    if not isinstance(kind, TensorKind):
        return kind
    layout = "" if kind.order is None else f", lying in the order {kind.order}"
    return f"{kind.dtype} with {kind.rank} axes{layout}" + ("" if kind.device == "cpu" else f", on {kind.device}")
