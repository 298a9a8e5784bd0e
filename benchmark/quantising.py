"""The peers' int8, each made as its own guide advises."""

from __future__ import annotations

from pathlib import Path

import llvmlite.binding as llvm
from torch import nn

from benchmark.workloads import Workload


def _is_transformer(workload: Workload) -> bool:
    return sum(isinstance(layer, nn.Conv2d) for layer in workload.model.modules()) < 2


def for_onnxruntime(exported: str, workload: Workload) -> str:
    """Ranges are fixed for convolutions, and found in each call for transformers."""
    import onnx
    from onnxruntime import quantization

    graph, result = onnx.load(exported), str(Path(exported).with_name("int8.onnx"))
    del graph.graph.value_info[:]
    features = llvm.get_host_cpu_features()
    saturates = features.get("avx2", False) and not (features.get("avx512vnni") or features.get("avxvnni"))
    settings = {"per_channel": True, "reduce_range": saturates}
    if _is_transformer(workload):
        quantization.quantize_dynamic(graph, result, weight_type=quantization.QuantType.QInt8, **settings)
        return result
    names = [each.name for each in graph.graph.input]
    feeds = ({name: x.numpy() for name, x in zip(names, call, strict=True)} for call in workload.calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> object:
            return next(feeds, None)

    quantization.quantize_static(graph, result, Reader(), activation_type=quantization.QuantType.QUInt8, **settings)
    return result


def for_openvino(exported: str, workload: Workload) -> str:
    import nncf
    import openvino

    samples = nncf.Dataset([[x.numpy() for x in call] for call in workload.calibration])
    is_transformer = _is_transformer(workload)
    kind = {"model_type": nncf.ModelType.TRANSFORMER} if is_transformer else {"preset": nncf.QuantizationPreset.MIXED}
    model = nncf.quantize(openvino.Core().read_model(exported), samples, subset_size=len(workload.calibration), **kind)
    openvino.save_model(model, result := str(Path(exported).with_name("int8.xml")), compress_to_fp16=False)
    return result
