"""Runs TorchScript's graphs in Python, where the modes see each operator and an `if` on a size becomes a guard."""

from __future__ import annotations

import functools
import operator
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from samewise.capture import private
from samewise.capture.holders import ABSENT, is_same
from samewise.capture.origins import call_in_script
from samewise.capture.recorder import Recorder
from samewise.capture.schemas import flat, operator_named
from samewise.capture.survey import Survey
from samewise.capture.symbols import is_symbolic, pinned
from samewise.capture.torchscript import primitives
from samewise.capture.torchscript.attributes import ScriptAttributes, frozen
from samewise.capture.torchscript.graphs import Block, Instruction, block_of, program_of
from samewise.capture.torchscript.values import Text, admitted, bound, conforms, copied, for_people, mapped, tuple_of
from samewise.errors import Unsupported

Values = dict[int, Any]

_MAKE_TEXT = ("aten::format", "aten::str")
_PASS_TEXT_ON = (*_MAKE_TEXT, "aten::add", "prim::RaiseException", "aten::warn", "prim::Print")
# The blocks that change nothing in a call without gradients, once the casts are in the graph.
_IDLE_CONTEXTS = ("no_grad", "record_function", "autocast")
# The dtypes that `tolist` takes, by the code of the list's type.
_LISTED = {0: (torch.int64,), 1: (torch.float32, torch.float64), 2: (torch.bool,)}


class _Thrown(Exception):
    """A `raise` or a failed `assert` in the script."""


class _Operator(NamedTuple):
    name: str
    overload: str
    keywords: tuple[str, ...]
    is_dispatched: bool
    is_pure: bool


@functools.cache
def _operator_of(text: str) -> _Operator:
    schema = private.parse_schema(text)
    full_name = f"{schema.name}.{schema.overload_name}".removesuffix(".")
    keywords = tuple(each.name for each in schema.arguments if each.kwarg_only)
    is_pure = not schema.is_mutable and not any("Tensor" in str(each.type) for each in schema.returns)
    return _Operator(schema.name, schema.overload_name, keywords, private.is_dispatched(full_name), is_pure)


class Interpreter:
    """Serves one traced run. `reach` adds to the survey a tensor or a function that only a graph refers to."""

    def __init__(self, survey: Survey, recorder: Recorder, reach: Callable[[object, str], None]) -> None:
        self._survey, self._recorder, self._reach = survey, recorder, reach
        # The copies of the modules' containers that the running call has, each with what it held.
        self._borrowed: dict[tuple[int, str], tuple[ScriptAttributes, Any, Any]] = {}
        self._read: dict[tuple[int, str], ScriptAttributes] = {}

    def call(self, script: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Calls a method or a function. Its errors have the types that TorchScript gives them."""
        is_method = isinstance(script, torch.ScriptMethod)
        arguments = bound(script.schema, (script.owner, *args) if is_method else args, kwargs)
        was_in_script, self._recorder.in_script = self._recorder.in_script, True
        try:
            return copied(self._run(script, arguments))
        except (Unsupported, NotImplementedError):
            raise
        except Exception as error:
            kind = torch.jit.Error if isinstance(error, _Thrown) else RuntimeError
            raise kind(str(error)).with_traceback(error.__traceback__) from None
        finally:
            self._give_back()
            self._recorder.in_script = was_in_script

    def close(self) -> None:
        """Has the survey watch the contents of the containers and strings that were read, and not written."""
        for (_, key), holder in self._read.items():
            surveyed = self._survey.holders[holder.identity][1]
            if key in surveyed and is_same(frozen(surveyed[key]), frozen(holder.get(key))):
                self._survey.watch_answer(holder.name_of(key), functools.partial(_contents, holder, key))

    def _run(self, script: Any, arguments: Sequence[Any]) -> Any:
        return self._plain(self._block(program_of(script), arguments, {})[0])

    def _block(self, block: Block, arguments: Sequence[Any], values: Values) -> list[Any]:
        values.update(zip(block.inputs, arguments, strict=True))
        for instruction in block.instructions:
            results = call_in_script(instruction, self._execute, instruction, values)
            values.update(zip(instruction.outputs, results, strict=True))
            for number in instruction.dead:
                del values[number]
        return [values[number] for number in block.outputs]

    def _execute(self, instruction: Instruction, values: Values) -> Sequence[Any]:
        kind, args = instruction.kind, [values[number] for number in instruction.inputs]
        if kind == "prim::If":
            return self._block(instruction.blocks[0 if args[0] else 1], (), values)
        if kind == "prim::Loop":
            most, goes_on, *carried = args
            for count in range(most if goes_on else 0):
                goes_on, *carried = self._block(instruction.blocks[0], (count, *carried), values)
                if not goes_on:
                    break
            return carried
        result = self._apply(instruction, args if kind in _PASS_TEXT_ON else list(map(self._plain, args)))
        if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
            if len(result) != len(instruction.outputs):
                raise RuntimeError(f"Expected {len(instruction.outputs)} elements in a list but found {len(result)}")
            return list(result)
        return (result,) if len(instruction.outputs) == 1 else result if instruction.outputs else ()

    def _apply(self, instruction: Instruction, args: list[Any]) -> Any:
        kind, node = instruction.kind, instruction.node
        if kind in primitives.FOR_ANY:
            return primitives.FOR_ANY[kind](*args)
        match kind:
            case "prim::Constant":
                return self._constant(node.output())
            case "prim::GetAttr":
                return self._get(args[0], node.s("name"))
            case "prim::ModuleContainerIndex":
                return self._get(args[0], str(pinned(args[1])))
            case "prim::SetAttr":
                return self._set(args[0], node.s("name"), args[1])
            case "prim::CreateObject":
                return types.SimpleNamespace()
            case "prim::CallMethod" if isinstance(args[0], torch.ScriptModule):  # Through an interface.
                return self._run(private.method_of_script(args[0], node.s("name")), args)
            case "prim::fork":
                return self._block(block_of(node.g("Subgraph")), args, {})[0]
            case "prim::PythonOp":
                return self._call_python(node, args)
            case "prim::Enter" | "prim::Exit" if node.inputsAt(0).type().name() in _IDLE_CONTEXTS:
                return args[0]
            case "prim::TupleConstruct":
                return tuple_of(node.output().type(), args)
            case "prim::ListUnpack" | "prim::TupleUnpack":
                return args[0]
            case "prim::isinstance":
                answers = [conforms(args[0], each) for each in node.tys("types")]
                if True in answers or None not in answers:
                    return True in answers
            case "prim::tolist":
                tensor, rank, code = args
                if tensor.dim() == rank and tensor.dtype in _LISTED.get(code, ()):
                    return tensor.tolist()
            case "prim::RaiseException":
                raise _Thrown(f"{args[1] or 'builtins.RuntimeError'}: {for_people(args[0])}".removeprefix("builtins."))
            case "aten::warn":
                return warnings.warn(for_people(args[0]), stacklevel=1)
            case "prim::Print":
                return print(*map(for_people, args))
            case "aten::add" if any(isinstance(each, Text) for each in args):
                return Text(operator.add, args)
            case _ if kind in _MAKE_TEXT:
                return Text(operator_named(kind.replace("::", ".")), args)
            case _ if (schema := node.schema()) != "(no schema)":
                if (result := _call_operator(_operator_of(schema), args)) is not NotImplemented:
                    return result
        return self._recorder.refuse(f"TorchScript's {kind} cannot be followed here")

    def _plain(self, value: Any) -> Any:
        def pin(part: Any) -> Any:
            if isinstance(part, torch.Tensor):
                self._recorder.refuse("TorchScript makes use of the text of a tensor")
            return pinned(part)

        return value.spelt(pin) if isinstance(value, Text) else value

    def _constant(self, output: Any) -> Any:
        if output.type().kind() == "FunctionType":
            return None  # Its calls are inlined.
        value = output.toIValue()
        for tensor in flat(list(value.values()) if isinstance(value, dict) else value):
            if isinstance(tensor, torch.Tensor):
                # Freezing names a constant after its attribute.
                name = output.debugName().removeprefix("self.")
                self._reach(tensor, f"constant{name}" if name.isdigit() else name)
        return value

    def _call_python(self, node: Any, args: list[Any]) -> Any:
        """An ignored method, or an autograd function in a traced graph, whose plain arguments lie in the node."""
        function, given, fixed = node.pyobj(), iter(copied(args)), iter(node.scalar_args())
        self._reach(function, node.pyname())
        self._give_back()
        result = function(*(next(given if way == "d" else fixed) for way in node.cconv()))
        return admitted(result, node.output().type())

    def _holder(self, module: Any) -> ScriptAttributes:
        holder = ScriptAttributes("", module)
        if holder.identity not in self._survey.holders:
            self._recorder.refuse("a script module comes from somewhere that samewise cannot watch")
        return self._survey.holders[holder.identity][0]  # type: ignore[return-value]

    def _get(self, owner: Any, key: str) -> Any:
        if not isinstance(owner, torch.ScriptObject):
            return getattr(owner, key)
        holder = self._holder(owner)
        if (holder.address, key) in self._borrowed:
            return self._borrowed[holder.address, key][1]
        value = holder.get(key)
        if value is ABSENT:
            self._recorder.refuse(f"{holder.name_of(key)} is an object of a class that only TorchScript has")
        if not isinstance(value, torch.Tensor | torch.ScriptObject | int | float | None):
            self._read[holder.address, key] = holder
            self._borrowed[holder.address, key] = holder, value, frozen(value)
        return value

    def _set(self, owner: Any, key: str, value: Any) -> None:
        if isinstance(owner, torch.ScriptObject):
            holder = self._holder(owner)
            self._borrowed[holder.address, key] = holder, value, ABSENT
        else:
            setattr(owner, key, value)

    def _give_back(self) -> None:
        """Stores in the modules what has been assigned to their attributes, or done to their containers."""
        borrowed, self._borrowed = self._borrowed, {}
        for (_, key), (holder, value, before) in borrowed.items():
            if not is_same(before, frozen(value)):
                holder.set(key, value)


def _contents(holder: ScriptAttributes, key: str) -> Any:
    return frozen(holder.get(key))


def _call_operator(called: _Operator, args: list[Any]) -> Any:
    """NotImplemented if its C++ would read a tensor unseen."""
    count = len(args) - len(called.keywords)
    args, kwargs = args[:count], dict(zip(called.keywords, args[count:], strict=True))
    name, takes_tensor = called.name, bool(args) and isinstance(args[0], torch.Tensor)
    if takes_tensor and name in primitives.FOR_TENSORS:
        return primitives.FOR_TENSORS[name](*args, **kwargs)
    if called.is_dispatched:
        return _own(called)(*args, **kwargs)
    table = primitives.FOR_OTHER_OVERLOADS if takes_tensor else primitives.FOR_PLAIN_VALUES
    primitive = table.get(f"{name}.{called.overload}") or table.get(name)
    if name in primitives.ARITHMETIC and all(isinstance(x, int | float) and not is_symbolic(x) for x in args):
        primitive = None
    if primitive is not None and (result := primitive(*args, **kwargs)) is not NotImplemented:
        return result
    if not called.is_pure or any(isinstance(each, torch.Tensor | dict) for each in flat(args)):
        return NotImplemented
    args, kwargs = mapped(pinned, (args, kwargs))
    with private.without_function_modes():
        return _own(called)(*args, **kwargs)


def _own(called: _Operator) -> Any:
    return operator_named(f"{called.name.replace('::', '.')}.{called.overload or 'default'}")
