"""Holds any engine against eager PyTorch.

`sizes` and `probes` choose inputs from a trace, `worker` runs one of `engines` in a child process, `reference` runs
eager, and `judging` compares them. `search` drives those and shrinks what it finds, `locating` names the layer, and
`report`, `page` and `script` say it.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samewise.verifying.report import Report

# The packages that each engine needs beyond PyTorch. One that needs any has an extra of its own name.
ENGINES = {
    "samewise": (),
    "trace": (),
    "script": (),
    "inductor": (),
    "onnxruntime": ("onnxruntime", "onnx", "onnxscript"),
    "openvino": ("openvino",),
    "tvm": ("tvm",),
}


def verify(
    model: Callable[..., Any] | str | os.PathLike[str],
    example_inputs: Sequence[Any] = (),
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    engine: str | Callable[..., Callable[..., Any]] = "samewise",
    sizes: Mapping[str, int | tuple[int, int]] | None = None,
    budget: float = 60,
    timeout: float = 300,
    seed: int = 0,
    scripts: str | os.PathLike[str] | None = "samewise-findings",
) -> Report:
    """Looks for inputs on which an engine, given the model and this example, differs from eager PyTorch.

    `engine` is "samewise", "trace", "script", "inductor", "onnxruntime", "openvino", "tvm", or a function that takes
    the model and the example and returns a callable. It runs in a child process, and hangs if one conversion or call
    takes more than `timeout` seconds.

    `sizes` fixes or bounds axes: `{"x.shape[0]": 1, "x.shape[2]": (32, 512)}`. The search ends after `budget` seconds;
    converting the model, and shrinking and locating what was found, come on top. Each finding gets a script in the
    folder `scripts`, unless that is None.
    """
    if not callable(engine) and engine not in ENGINES:
        raise ValueError(f"no engine {engine!r}: choose from {', '.join(ENGINES)}, or pass a function")
    _require(("torch", "cloudpickle"), "verifying a model", "torch")
    if isinstance(engine, str):
        _require(ENGINES[engine], f"the engine {engine}", engine)
    if not (budget >= 0 and timeout > 0):
        raise ValueError(f"budget and timeout are positive numbers of seconds, not {budget} and {timeout}")
    from samewise.capture.archives import model_and_example
    from samewise.verifying.search import search
    from samewise.verifying.subject import Subject

    subject = Subject(*model_and_example(model, example_inputs, example_kwargs))
    return search(subject, engine, sizes or {}, budget, timeout, seed, scripts)


def _require(packages: Sequence[str], purpose: str, extra: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f'{purpose} needs {package}: pip install "samewise[{extra}]"', name=package)
