"""The ways to run a workload. Each peer gets its best case: a build for the one size that is raced."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmark import quantising
from benchmark.models import FEATURES
from benchmark.workloads import Workload

Run = Callable[[], Any]


@dataclass(frozen=True)
class Engine:
    prepare: Callable[[Workload, int, Path], Run]  # From the workload, a number of threads and an empty folder.
    packages: tuple[str, ...] = ()
    forest_only: bool = False

    @property
    def missing(self) -> list[str]:
        return [package for package in self.packages if importlib.util.find_spec(package) is None]


def _samewise(workload: Workload, threads: int, _folder: Path) -> Run:
    import samewise

    compiled = samewise.compile(workload.model, workload.inputs, fallback=False, threads=threads)
    return lambda: compiled(*workload.inputs)


def _samewise_resized(workload: Workload, threads: int, _folder: Path) -> Run:
    import samewise

    compiled = samewise.compile(workload.model, workload.other_inputs, fallback=False, threads=threads)
    return lambda: compiled(*workload.inputs)


def _samewise_within(tolerance: float, workload: Workload, threads: int, _folder: Path) -> Run:
    import samewise

    settings = {"tolerance": tolerance, "calibration": workload.calibration}
    compiled = samewise.compile(workload.model, workload.inputs, fallback=False, threads=threads, **settings)
    return lambda: compiled(*workload.inputs)


def _eager(workload: Workload, _threads: int, _folder: Path) -> Run:
    return lambda: workload.model(*workload.inputs)


def _inductor(workload: Workload, _threads: int, _folder: Path) -> Run:
    compiled = torch.compile(workload.model, dynamic=False, options={"freezing": True, "cpp_wrapper": True})
    return lambda: compiled(*workload.inputs)


def _onnxruntime(workload: Workload, threads: int, folder: Path) -> Run:
    return _session(_export(workload, folder), workload, threads)


def _onnxruntime_int8(workload: Workload, threads: int, folder: Path) -> Run:
    return _session(quantising.for_onnxruntime(_export(workload, folder), workload), workload, threads)


def _openvino(workload: Workload, threads: int, folder: Path) -> Run:
    # Left alone, it computes in bfloat16 wherever the CPU can.
    return _request(_export(workload, folder), workload, threads, INFERENCE_PRECISION_HINT="f32")


def _openvino_default(workload: Workload, threads: int, folder: Path) -> Run:
    return _request(_export(workload, folder), workload, threads)


def _openvino_int8(workload: Workload, threads: int, folder: Path) -> Run:
    return _request(quantising.for_openvino(_export(workload, folder), workload), workload, threads)


def _request(file: str, workload: Workload, threads: int, **hints: Any) -> Run:
    import openvino

    hints |= {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(file, "CPU", hints).create_infer_request()
    arrays = [x.numpy() for x in workload.inputs]
    return lambda: request.infer(arrays, share_inputs=True)[0]


def _lightgbm(workload: Workload, threads: int, _folder: Path) -> Run:
    booster, rows = _booster(workload), workload.inputs[0].numpy()
    return lambda: booster.predict(rows, num_threads=threads)


def _onnxruntime_trees(workload: Workload, threads: int, _folder: Path) -> Run:
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    graph = convert_lightgbm(_booster(workload), initial_types=[("rows", FloatTensorType([None, FEATURES]))])
    return _session(graph.SerializeToString(), workload, threads)


def _tl2cgen(workload: Workload, threads: int, folder: Path) -> Run:
    import tl2cgen
    import treelite

    library = folder / "forest.so"
    forest = treelite.frontend.from_lightgbm(_booster(workload))
    tl2cgen.export_lib(forest, toolchain="gcc", libpath=library, params={"quantize": 1, "parallel_comp": 8})
    predictor, rows = tl2cgen.Predictor(library, nthread=threads), workload.inputs[0].double().numpy()
    return lambda: predictor.predict(tl2cgen.DMatrix(rows))


def _export(workload: Workload, folder: Path) -> str:
    file = str(folder / "model.onnx")
    torch.onnx.export(workload.model, workload.inputs, file, dynamo=True, verbose=False)
    return file


def _session(graph: str | bytes, workload: Workload, threads: int) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    arrays = {argument.name: x.numpy() for argument, x in zip(session.get_inputs(), workload.inputs, strict=True)}
    return lambda: session.run(None, arrays)[0]


def _booster(workload: Workload) -> Any:
    import lightgbm

    return lightgbm.Booster(model_str=workload.model.lightgbm_text)


IN_FLOAT32 = {
    "samewise": Engine(_samewise),
    "samewise-resized": Engine(_samewise_resized),
    "eager": Engine(_eager),
    "inductor": Engine(_inductor),
    "onnxruntime": Engine(_onnxruntime, ("onnxruntime", "onnx", "onnxscript")),
    "openvino": Engine(_openvino, ("openvino", "onnx", "onnxscript")),
    "lightgbm": Engine(_lightgbm, ("lightgbm",), forest_only=True),
    "ort-trees": Engine(_onnxruntime_trees, ("onnxruntime", "onnxmltools"), forest_only=True),
    "tl2cgen": Engine(_tl2cgen, ("tl2cgen", "treelite"), forest_only=True),
}

# These may lower precision, and are raced on workloads that have inputs to calibrate on.
LOWERING = {
    "samewise": IN_FLOAT32["samewise"],
    **{f"samewise@{t}": Engine(functools.partial(_samewise_within, t)) for t in (0.002, 0.01, 0.1)},
    "onnxruntime": IN_FLOAT32["onnxruntime"],
    "onnxruntime-int8": Engine(_onnxruntime_int8, IN_FLOAT32["onnxruntime"].packages),
    "openvino-default": Engine(_openvino_default, IN_FLOAT32["openvino"].packages),
    "openvino-int8": Engine(_openvino_int8, (*IN_FLOAT32["openvino"].packages, "nncf")),
}
ENGINES = IN_FLOAT32 | LOWERING
