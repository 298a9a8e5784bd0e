"""Each engine converts a model as its own manual says to, with every axis dynamic, and returns a callable.

That callable may have `fixed_axes`: the (tensor, axis) pairs for which the converted model declares one size.

The source of these functions is copied into scripts, so they use no global name but `torch`, `pytree` and `Flat`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree

# Set before an engine is imported. OpenVINO has no switch of its own, but sends nothing from CI.
NO_TELEMETRY = {"CI": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class Flat(torch.nn.Module):
    """The model as converters want it: from tensors to a tuple of tensors."""

    def __init__(self, model: Any, args: Any, kwargs: Any) -> None:
        super().__init__()
        self.model, self.training = model, False
        leaves, self.structure = pytree.tree_flatten((args, kwargs or {}))
        self.others = {k: leaf for k, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        self.example = self.tensors(args, kwargs)

    @staticmethod
    def tensors(args: Any, kwargs: Any) -> tuple[torch.Tensor, ...]:
        return tuple(leaf for leaf in pytree.tree_leaves((args, kwargs or {})) if isinstance(leaf, torch.Tensor))

    @staticmethod
    def array(x: torch.Tensor) -> Any:
        """NumPy has no bfloat16, so that comes as its bits, and the engine must be told."""
        return (x.view(torch.int16) if x.dtype is torch.bfloat16 else x).contiguous().numpy(force=True)

    def dynamic_shapes(self) -> Any:
        return (tuple(dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in self.example),)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves = list(tensors)
        for position, leaf in self.others.items():
            leaves.insert(position, leaf)
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = [each for each in pytree.tree_leaves(self.model(*args, **kwargs)) if each is not None]
        return tuple(each if isinstance(each, torch.Tensor) else torch.tensor(each) for each in results)


def with_samewise(model: Any, example_inputs: Any, example_kwargs: Any = None) -> Callable[..., Any]:
    import samewise

    return samewise.compile(model, example_inputs, example_kwargs=example_kwargs)


def with_trace(model: Any, example_inputs: Any, example_kwargs: Any = None) -> Callable[..., Any]:
    flat = Flat(model, example_inputs, example_kwargs)
    traced = torch.jit.trace(flat, flat.example, check_trace=False)  # type: ignore[no-untyped-call]
    return lambda *args, **kwargs: traced(*flat.tensors(args, kwargs))


def with_script(model: Any, example_inputs: Any, example_kwargs: Any = None) -> Callable[..., Any]:
    scripted: Callable[..., Any] = torch.jit.script(model)
    return scripted


def with_inductor(model: Any, example_inputs: Any, example_kwargs: Any = None) -> Callable[..., Any]:
    # Past these limits, eager would run in its place.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    compiled: Callable[..., Any] = torch.compile(model, dynamic=True)
    compiled(*example_inputs, **(example_kwargs or {}))
    return compiled


def with_onnxruntime(model: Any, example_inputs: Any, example_kwargs: Any = None) -> Callable[..., Any]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    flat = Flat(model, example_inputs, example_kwargs)
    program: Any = torch.onnx.export(flat, flat.example, dynamo=True, dynamic_shapes=flat.dynamic_shapes())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options, ["CPUExecutionProvider"])
    inputs = session.get_inputs()

    def native(x: torch.Tensor) -> Any:
        if x.dtype is torch.bfloat16:
            return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(flat.array(x), 16)  # ONNX's BFLOAT16
        return onnxruntime.OrtValue.ortvalue_from_numpy(flat.array(x))

    def run(*args: Any, **kwargs: Any) -> Any:
        tensors = flat.tensors(args, kwargs)
        values = {each.name: native(x) for each, x in zip(inputs, tensors, strict=True)}
        return [
            torch.utils.dlpack.from_dlpack(each).clone()
            if each.data_type().startswith(("tensor(bfloat16", "tensor(float8"))
            else each.numpy().copy()
            for each in session.run_with_ort_values(None, values)
        ]

    fixed = [(k, axis) for k, each in enumerate(inputs) for axis, n in enumerate(each.shape) if isinstance(n, int)]
    vars(run)["fixed_axes"] = fixed
    return run


def with_openvino(model: Any, example_inputs: Any, example_kwargs: Any = None) -> Callable[..., Any]:
    import openvino

    flat = Flat(model, example_inputs, example_kwargs)
    converted = openvino.convert_model(flat, example_input=flat.example)
    # Left alone, it computes in bfloat16 wherever the CPU can.
    hints = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(converted, "CPU", hints)

    def native(x: torch.Tensor) -> Any:
        if x.dtype is not torch.bfloat16:
            return flat.array(x)
        tensor = openvino.Tensor(openvino.Type.bf16, list(x.shape))
        tensor.data.view("int16")[...] = flat.array(x)
        return tensor

    def run(*args: Any, **kwargs: Any) -> Any:
        results = compiled.create_infer_request().infer(list(map(native, flat.tensors(args, kwargs))))
        # It gives the bits of bfloat16 as an array of float16.
        return [
            torch.from_numpy(results[each]).view(torch.bfloat16)
            if each.get_element_type() == openvino.Type.bf16
            else results[each]
            for each in compiled.outputs
        ]

    shapes = [each.get_partial_shape() for each in compiled.inputs]
    fixed = [(k, axis) for k, shape in enumerate(shapes) for axis, n in enumerate(shape) if n.is_static]
    vars(run)["fixed_axes"] = fixed
    return run


def with_tvm(model: Any, example_inputs: Any, example_kwargs: Any = None) -> Callable[..., Any]:
    import tvm
    from tvm.relax.frontend.torch import from_exported_program

    flat = Flat(model, example_inputs, example_kwargs)

    def build(dynamic_shapes: Any) -> tuple[Any, Any]:
        program = torch.export.export(flat, flat.example, dynamic_shapes=dynamic_shapes)
        return program, tvm.relax.VirtualMachine(tvm.compile(from_exported_program(program), "llvm"), tvm.cpu())

    try:
        program, machine = build(flat.dynamic_shapes())
    except Exception:
        # Many of its operators take static shapes only.
        program, machine = build(None)

    def native(x: torch.Tensor) -> Any:
        # Importing TVM has taught NumPy that name, through ml_dtypes.
        return tvm.runtime.tensor(flat.array(x).view("bfloat16") if x.dtype is torch.bfloat16 else flat.array(x))

    def run(*args: Any, **kwargs: Any) -> Any:
        results = machine["main"](*map(native, flat.tensors(args, kwargs)))
        # Written inputs come first among its results.
        kinds = [spec.kind.name for spec in program.graph_signature.output_specs]
        return [each.numpy() for each in list(results)[-kinds.count("USER_OUTPUT") :]]

    given = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    shapes = [node.meta["val"].shape for node in given]
    fixed = [(k, axis) for k, shape in enumerate(shapes) for axis, n in enumerate(shape) if str(n).isdigit()]
    vars(run)["fixed_axes"] = fixed
    return run


def named(engine: str) -> Callable[..., Callable[..., Any]]:
    function: Callable[..., Callable[..., Any]] = globals()[f"with_{engine}"]
    return function
