"""The functions that make a `CompiledModel`."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from samewise.api.compiled import CompiledModel
from samewise.options import read_options
from samewise.runtime.engine import Engine
from samewise.saving.loaded import load_file

if TYPE_CHECKING:
    from torch import nn

Module = TypeVar("Module", bound="nn.Module")


def compile(
    model: Callable[..., Any] | str | os.PathLike[str],
    example_inputs: Sequence[Any] = (),
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    fallback: bool = True,
    target: str | None = None,
    threads: int | None = None,
    tolerance: float | None = None,
    calibration: Iterable[Any] | int | None = None,
) -> CompiledModel:
    """Compiles a module or a function, for every size of its inputs.

    It also takes TorchScript, an `ExportedProgram`, whose own example is the default, and the path of a file that
    holds either. Such a file can run any code.

    The model is run on copies of the example, `model(*example_inputs, **example_kwargs)`; neither is changed. If
    PyTorch rejects the example, its error is raised. Each call then gives what the model would give at that moment.

    What samewise cannot compile runs in PyTorch, with one `FallbackWarning`; with `fallback=False` it is a
    `CompileError`. `target` is "avx512", "avx2" or "neon", by default the best that this CPU has. A model whose
    tensors are on an NVIDIA GPU runs there. With "cuda" one whose tensors are on the CPU does too, and
    "cuda-simulated" runs the GPU's code on the CPU. `threads` is by default the number of cores that the process
    may use.

    With a `tolerance`, layers run in the fastest formats that keep the root mean square of each float result's error
    within that share of the result's own, on inputs like those in `calibration`. That is an iterable of argument tuples
    or keyword dicts, or a number of first calls to take as such. By default the example serves, with a wider margin.
    """
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError('compiling a model needs PyTorch: pip install "samewise[torch]"', name="torch")
    from samewise.capture.archives import model_and_example
    from samewise.model.following.original import Original
    from samewise.precision.model import live_model
    from samewise.precision.samples import with_samples_read

    settings = {"fallback": fallback, "target": target, "threads": threads}
    options = read_options(**with_samples_read({**settings, "tolerance": tolerance, "calibration": calibration}))
    model, args, kwargs = model_and_example(model, example_inputs, example_kwargs)
    live = live_model(Original(model), Engine(options))
    live.prepare(args, kwargs)
    return CompiledModel(live)


def accelerate(model: Module, **options: Any) -> Module:
    """Speeds a module up in place, and returns it. It takes the options of `compile`, and compiles at the first call.

    It stays the user's module, with its class, attributes and hooks, and can be copied and pickled. In training mode it
    runs in PyTorch, and it never loses a gradient. `model.forward` becomes a `CompiledModel`, whose `undo()` ends this.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        cure = "pass its module, such as pipe.model or pipe.unet, or use samewise.compile for a function"
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}: {cure}")
    from samewise.api.accelerated import AcceleratedForward

    AcceleratedForward(model, options)
    return model


def load(path: str | os.PathLike[str], *, target: str | None = None, threads: int | None = None) -> CompiledModel:
    """Loads what `CompiledModel.save` wrote, on any CPU and without PyTorch.

    `target` and `threads` are as for `compile`. With "cuda", which needs PyTorch, results lie where the arguments do.

    A file that is cut short, altered, foreign or of a newer format raises `LoadError`.
    """
    return CompiledModel(load_file(Path(path), Engine(read_options(target=target, threads=threads))))
