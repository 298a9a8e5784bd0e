"""The one assertion that most tests need: a compiled model behaves as eager PyTorch does."""

import copy

import torch

import samewise
from conformance.comparison import (
    beyond_rounding,
    duplicate,
    first_difference,
    further_than,
    observe,
    tree_difference,
    unequal,
)


class Call:
    """The arguments of a call that has keywords. A call without any is just a tuple."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs


def within(tolerance):
    """A `mismatch` with one relative and absolute tolerance for every float dtype."""
    return lambda _, ours, theirs: further_than(tolerance, ours, theirs)


def within_share_of_largest(share):
    """A `mismatch` for deep networks, where every output carries the rounding of the largest activations."""

    def mismatch(_, ours, theirs):
        if not theirs.is_floating_point():
            return ours != theirs
        largest = theirs.nan_to_num(0, 0, 0).abs().max().item()
        return ~torch.isclose(ours, theirs, rtol=0, atol=share * largest, equal_nan=True)

    return mismatch


def assert_same_as_eager(
    model,
    *calls,
    variants=None,
    fallback=False,
    target=None,
    threads=None,
    mismatch=beyond_rounding,
    reference=None,
    reference_calls=None,
):
    """Compiles `model` on the first call, makes every call, and returns the compiled model.

    Each call must give eager's results or eager's type of error, leave its inputs and the model's buffers as eager
    does (untouched, if it raises), and share memory with its inputs as eager does. The compiled model gets the very
    tensors of `calls`, and eager gets copies.

    `variants` is the number of variants expected at the end. `reference` is the twin of `model` that runs eagerly;
    the default is a deep copy, which will not do for a function that keeps state in its closure.

    A function among the calls changes the model that it is given. The twin is changed by the same function, or by the
    one at that position in `reference_calls`.
    """
    __tracebackhide__ = True
    calls = [call if isinstance(call, Call) or callable(call) else _as_call(call) for call in calls]
    reference = copy.deepcopy(model) if reference is None else reference

    example = duplicate((calls[0].args, calls[0].kwargs))
    state = duplicate(_state(model))
    compiled = samewise.compile(
        model, example[0], example_kwargs=example[1] or None, fallback=fallback, target=target, threads=threads
    )
    _require(tree_difference(example, (calls[0].args, calls[0].kwargs), "input", unequal), "compiling changed")
    _require(tree_difference(_state(model), state, "state", unequal), "compiling changed")

    for number, (call, twin_change) in enumerate(zip(calls, reference_calls or calls, strict=True)):
        if callable(call):
            with torch.no_grad():
                call(model), twin_change(reference)
            continue
        before = duplicate((call.args, call.kwargs) if call.kwargs else call.args)
        buffers = duplicate(_buffers(reference))
        expected = observe(reference, *duplicate((call.args, call.kwargs)))
        got = observe(compiled, call.args, call.kwargs)
        _require(first_difference(got, expected, before, mismatch), f"call {number}:", got.error)
        if expected.error is not None:
            # Eager keeps what it wrote before the error. We write nothing, so the twin is wound back.
            for name, buffer in _buffers(reference).items():
                if name in buffers:
                    buffer.data = buffers[name]
        _require(tree_difference(_buffers(model), _buffers(reference), "buffer"), f"call {number}:")

    if variants is not None:
        assert compiled.variants == variants, f"{compiled.variants} variants, not {variants}"
    if not fallback:
        assert not compiled.fallbacks, f"falls back: {', '.join(map(str, compiled.fallbacks))}"
    return compiled


def _as_call(call):
    if isinstance(call, dict):
        return Call(**call)
    # Unpacking a bare tensor would silently make each of its rows an argument.
    assert isinstance(call, tuple | list), f"a call is a tuple of arguments, not a {type(call).__name__}"
    return Call(*call)


def _buffers(model):
    return dict(model.named_buffers()) if isinstance(model, torch.nn.Module) else {}


def _state(model):
    return {**_buffers(model), **model.state_dict()} if isinstance(model, torch.nn.Module) else {}


def _require(difference, context, cause=None):
    __tracebackhide__ = True
    if difference:
        raise AssertionError(f"{context} {difference}") from cause
