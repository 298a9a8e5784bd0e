"""MODEL: a PyTorch model with an example, from a Python file, an archive of PyTorch's, timm or Hugging Face."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import samewise
from samewise.cli.reporting import CommandError
from samewise.cli.shapes import InputShape, filled
from samewise.codegen.targets import GPU_TARGETS, TARGETS
from samewise.system.progress import progress

_KINDS = "file.py:function, a TorchScript file (.pt), a torch.export file (.pt2), timm:NAME or hf:NAME"
_ZIP_START = b"PK\x03\x04"


@dataclass(frozen=True)
class Source:
    """`model(*args, **kwargs)` is the example."""

    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


def add_model_arguments(parser: argparse.ArgumentParser, may_be_saved: bool = False) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model, " * may_be_saved + _KINDS)
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        type=InputShape.parse,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="one argument of the example, such as 1x3x224x224 or input_ids=1x16:int64; repeat it for each",
    )
    parser.add_argument("--untrained", action="store_true", help="give a timm: or hf: model random weights")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=[*TARGETS, *GPU_TARGETS], help="default: the best that this CPU has")
    parser.add_argument("--threads", type=int, metavar="N", help="default: all that this process may use")


def is_saved(name: str) -> bool:
    """Whether MODEL can only be a saved model."""
    return not (name.startswith(("timm:", "hf:")) or _is_python(name) or _is_archive(name))


def _is_python(name: str) -> bool:
    return name.lower().endswith(".py") or ".py:" in name.lower()


def _is_archive(name: str) -> bool:
    """Whether it is one of PyTorch's files, which go by many names, or is meant to be one."""
    path = Path(name)
    is_named = path.suffix.lower() in (".pt", ".pt2", ".pth")
    if not path.is_file():
        return is_named
    with path.open("rb") as file:
        start = file.read(9)
    # A saved model starts with the length of its header, and then with that header's JSON.
    return start.startswith(_ZIP_START) or (is_named and start[8:] != b"{")


def load_source(options: argparse.Namespace) -> Source:
    """The model that the arguments of `add_model_arguments` describe."""
    return with_inputs(load_model(options), options)


def load_model(options: argparse.Namespace) -> Source:
    """MODEL with its own example, which may be empty."""
    name: str = options.model
    if is_saved(name):
        raise CommandError(f"MODEL must be {_KINDS}, and {name!r} is none of them")
    with progress(f"loading {name}"):
        _require("torch", '"samewise[torch]"')
        if name.startswith("timm:"):
            return _from_timm(name.removeprefix("timm:"), options.untrained)
        if name.startswith("hf:"):
            return _from_hugging_face(name.removeprefix("hf:"), options.untrained)
        return _from_python(name) if _is_python(name) else _source(name)


def with_inputs(source: Source, options: argparse.Namespace) -> Source:
    """The source with the example that `--input` describes, if it does."""
    import torch

    if options.input:
        given = [(each.name, torch.from_numpy(each.array())) for each in options.input]
        return Source(source.model, tuple(x for key, x in given if not key), {key: x for key, x in given if key})
    if not source.args and not source.kwargs:
        raise CommandError(f"{options.model} comes with no example: describe each argument, as in --input 1x3x224x224")
    return source


def compile_source(source: Source, **settings: Any) -> samewise.CompiledModel:
    with progress("compiling"):
        return samewise.compile(source.model, source.args, example_kwargs=source.kwargs, **settings)


def require_saved(path: str) -> None:
    if not is_saved(path):
        raise CommandError(f"{path} is no saved model: make one with `samewise compile`")


def load_saved(path: str, **settings: Any) -> samewise.CompiledModel:
    require_saved(path)
    with progress(f"loading {path}"):
        return samewise.load(path, **settings)


def _require(module: str, package: str) -> Any:
    if importlib.util.find_spec(module) is None:
        raise CommandError(f"this MODEL needs {module}: pip install {package}")
    return importlib.import_module(module)


def _from_python(name: str) -> Source:
    file, _, function = name.rpartition(":") if ".py:" in name.lower() else (name, "", "")
    if not function:
        raise CommandError(f"name the function that returns the model and an example, as in {file}:build")
    path = Path(file).resolve(strict=True)
    # As for a script, its neighbours can be imported. Its own name must not displace a module that is in use.
    sys.path.insert(0, str(path.parent))
    own_name = f"_samewise_model_{path.stem}" if path.stem in sys.modules else path.stem
    specification = importlib.util.spec_from_file_location(own_name, path, loader=SourceFileLoader(own_name, str(path)))
    assert specification is not None and specification.loader is not None
    module = sys.modules[own_name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    if not callable(getattr(module, function, None)):
        raise CommandError(f"{file} has no function {function}")
    built = getattr(module, function)()
    model, *example = built if isinstance(built, tuple | list) and built else (built,)
    kwargs = dict(example.pop()) if example and isinstance(example[-1], Mapping) else {}
    if not callable(model) or len(example) > 1:
        raise CommandError(f"{name} must return the model, then a tuple of arguments, a dict of keywords, or both")
    args = example[0] if example else ()
    return _source(model, args if isinstance(args, tuple | list) else (args,), kwargs)


def _source(model: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Source:
    from samewise.capture.archives import model_and_example

    try:
        return Source(*model_and_example(model, args, kwargs))
    except ValueError as error:
        raise CommandError(str(error)) from error


def _from_timm(name: str, untrained: bool) -> Source:
    import torch

    model = _require("timm", "timm").create_model(name, pretrained=not untrained).eval()
    return Source(model, (torch.from_numpy(filled((1, *model.pretrained_cfg["input_size"]), "float32")),))


def _from_hugging_face(name: str, untrained: bool) -> Source:
    import torch

    transformers = _require("transformers", "transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False
    kind = _saved_class(transformers, config, name)
    if not untrained:
        # Casting afterwards would be too late for the tables that a model computes in its dtype as it is built.
        model = kind.from_pretrained(name, config=config, dtype=torch.float32, trust_remote_code=False)
    elif kind is transformers.AutoModel:
        model = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    else:
        model = kind(config)
    example = {key: torch.from_numpy(filled(*each)) for key, each in _inputs_of(model.main_input_name, config).items()}
    return Source(model.float().eval(), (), example)


def _saved_class(transformers: Any, config: Any, name: str) -> Any:
    """The class that the checkpoint was saved from. It has the head, which AutoModel would leave out."""
    if not config.architectures:
        return transformers.AutoModel
    kind = getattr(transformers, config.architectures[0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise CommandError(
            f"{name} was saved from {config.architectures[0]}, which is no model of transformers "
            f"{transformers.__version__}: load it in a function of your own, and pass that as file.py:function"
        )
    return kind


def _inputs_of(main_input: str, config: Any) -> dict[str, tuple[tuple[int, ...], str]]:
    """The keywords that the model's tokenizer or processor gives."""
    inputs: dict[str, tuple[tuple[int, ...], str]] = {}
    if main_input == "input_ids":
        names = ["input_ids", "attention_mask", *["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)]
        inputs = dict.fromkeys(names, ((1, 16), "int64"))
    elif main_input == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else tuple(side)
        inputs[main_input] = (1, getattr(config, "num_channels", 3), *sides), "float32"
    elif main_input == "input_values":
        inputs[main_input] = (1, 16000), "float32"
    elif main_input == "input_features" and hasattr(config, "num_mel_bins"):
        inputs[main_input] = (1, config.num_mel_bins, 2 * config.max_source_positions), "float32"
    if inputs and config.is_encoder_decoder and main_input != "pixel_values":
        inputs["decoder_input_ids"] = (1, 8), "int64"
    return inputs
