"""The mode that sees operators at the dispatcher, and keeps sizes symbolic on their way there."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from samewise.calls.autocast import NO_AUTOCAST, autocast_in_force
from samewise.capture import private
from samewise.capture.inner_casts import apply_under_autocast
from samewise.capture.recorder import Recorder
from samewise.capture.schemas import flat, signature_of
from samewise.capture.symbols import Node, wrap

aten = torch.ops.aten

_CONVERSIONS = ("to", "type_as")
# Whether these return their argument depends on dtypes and flags alone, so when they do, they always do.
_IDENTITIES = frozenset(
    {"resolve_conj", "resolve_neg", "real", "conj", "conj_physical", "positive", "detach_", "requires_grad_"}
)
_DROPOUTS = frozenset(
    f"{kind}dropout{suffix}" for kind in ("", "feature_", "alpha_", "feature_alpha_") for suffix in ("", "_")
)
# These answer from dtypes and ranks, which a trace fixes.
_QUESTIONS = frozenset({"result_type", "can_cast", "promote_types", "is_floating_point", "is_complex", "is_signed"})
_VIEWS_IN_PLACE = ("unsqueeze_", "squeeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_")
# What `torch.Tensor(...)`, `torch.from_numpy` and `Variable` dispatch. They are no functions that a mode sees.
_CONSTRUCTORS = frozenset({"lift_fresh", "empty", "to", "detach", "detach_", "alias", "item"})
# Far from any number that a model would write, and exact as a double.
_FIRST_TOKEN = 0x5A3E_715E_0001


class _TokenLost(BaseException):
    """A binding did more with a token than hand it to its operator."""


class OperatorMode(private.DispatchMode):
    """Records each operator whole: under `inference_mode` nothing has decomposed it yet."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._depth = 0
        # As the latest binding found it. Inside a dispatch mode, autocast is always off.
        self._autocast = NO_AUTOCAST
        self._awaited: str | None = None
        self._tokens: dict[float, Node] = {}

    def call_binding(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a function of PyTorch that leads to the dispatcher.

        For a parameter of type `int` or `float` the binding wants a plain number, which would pin a size. It gets a
        token instead, and the token is exchanged for the symbolic number when it arrives. If it does not arrive, as
        it is, in the operator that has the function's name, then the call is made again with guards.
        """
        self._depth += 1
        self._autocast = autocast_in_force()
        try:
            self._awaited = getattr(function, "__name__", "").partition(".")[0]
            if not isinstance(function, FunctionType):
                self._recorder.intercept_pin = self._issue_token
            try:
                result = function(*args, **kwargs)
                if not self._tokens:
                    return result
            except _TokenLost:
                pass
            except Exception:
                if not self._tokens:
                    raise
            finally:
                self._stop_issuing()
            return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def _issue_token(self, node: Node) -> Any:
        if type(node.value) is bool:
            raise _TokenLost
        token = next((token for token, each in self._tokens.items() if each is node), _FIRST_TOKEN + len(self._tokens))
        self._tokens[token] = node
        return type(node.value)(token)

    def _stop_issuing(self) -> dict[float, Node]:
        tokens, self._tokens = self._tokens, {}
        self._awaited = self._recorder.intercept_pin = None
        return tokens

    def _redeem(self, family: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        awaited, tokens = self._awaited, self._stop_issuing()
        if not tokens:
            return args, kwargs
        numbers = {x for x in flat([args, list(kwargs.values())]) if type(x) in (int, float)}
        if awaited != family or not numbers.issuperset(tokens):
            raise _TokenLost

        def exchange(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [exchange(member) for member in value]
            if type(value) not in (int, float) or value not in tokens:
                return value
            node = tokens[value]
            if type(value) is not type(node.value):
                node = self._recorder.compute("float" if type(value) is float else "trunc", node)
            return wrap(node)

        return tuple(exchange(args)), {name: exchange(value) for name, value in kwargs.items()}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_function_modes():
            return self._dispatch(operator, args, kwargs or {})

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder, signature = self._recorder, signature_of(operator)
        if signature.name.startswith("profiler."):
            return operator(*args, **kwargs)
        family = signature.family if signature.name.startswith("aten.") else ""
        if signature.name in private.ITEM_OPERATORS and self._awaited != family:
            return recorder.query("item", args[0]).pin()
        args, kwargs = self._redeem(signature.family, args, kwargs)
        if self._depth == 0 and family not in _CONSTRUCTORS:
            recorder.refuse(f"a C++ extension calls {signature.name}, with sizes that no trace can follow")
        if not torch.is_inference_mode_enabled():
            recorder.refuse("the model leaves inference mode")
        if signature.name in private.ITEM_OPERATORS:
            return recorder.query("item", args[0]).pin()
        if family == "lift_fresh":
            recorder.add_literal(args[0])
            return args[0]
        if family in _QUESTIONS:
            return operator(*args, **kwargs)
        if family in ("detach_", "requires_grad_") or (family in _DROPOUTS and not args[2] and 0 <= args[1] <= 1):
            return args[0]
        if family in _IDENTITIES and operator(*args, **kwargs) is args[0]:
            return args[0]
        if family in _CONVERSIONS:
            names = [parameter.name for parameter in signature.parameters]
            return self._convert(dict(zip(names, signature.bind(args, kwargs), strict=True)))
        if signature.changes_geometry:
            return self._change_geometry(operator, args, kwargs)
        if self._autocast is not NO_AUTOCAST:
            return apply_under_autocast(recorder, self._autocast, operator, args, kwargs)
        return recorder.apply(operator, *args, **kwargs)

    def _convert(self, named: dict[str, Any]) -> Any:
        """Every spelling of `to` becomes `aten.to.dtype`, `aten.to.device` or nothing."""
        tensor, other = named["self"], named.get("other")
        device = named.get("device") if other is None else other.device
        dtype = (named.get("dtype") or tensor.dtype) if other is None else other.dtype
        if (device is not None and device.type not in ("cpu", "cuda")) or named.get("layout") not in (
            None,
            torch.strided,
        ):
            self._recorder.refuse(f"a tensor is moved to {device or named['layout']}")
        copy, memory_format = named.get("copy", False), named.get("memory_format")
        if device is not None and _resolved(device) != tensor.device:
            return self._recorder.apply(aten.to.device, tensor, _resolved(device), dtype, False, True, memory_format)
        if dtype == tensor.dtype and not copy and memory_format in (None, torch.preserve_format):
            return tensor
        return self._recorder.apply(aten.to.dtype, tensor, dtype, False, copy, memory_format)

    def _change_geometry(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records `unsqueeze_` and its kin as views: the shape in a slot never changes, but an object's slot can."""
        recorder, tensor = self._recorder, args[0]
        _, family, overload = signature_of(operator).name.split(".")
        if family not in _VIEWS_IN_PLACE:
            recorder.refuse(f"{family} changes the size or the memory of a tensor in place")
        if not recorder.is_intermediate(tensor):
            recorder.refuse(f"{family} changes the shape of an input or a weight in place")
        packet = getattr(aten, family.removesuffix("_"))
        view = recorder.apply(getattr(packet, "int" if family == "transpose_" else overload), *args, **kwargs)
        tensor.as_strided_(view.shape, view.stride(), view.storage_offset())
        recorder.move_slot(view, tensor)
        return tensor


def _resolved(device: torch.device) -> torch.device:
    """The device as a tensor that lies there names it."""
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
