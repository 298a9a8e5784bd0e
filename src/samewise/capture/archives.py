"""The model in a file of `torch.jit.save` or `torch.export.save`, or in an exported program."""

from __future__ import annotations

import os
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from samewise.calls.signatures import is_array

# The members by which the archives differ. All three kinds are zip files, and `.pt` names two of them.
_OF_SCRIPT, _OF_EXPORT, _OF_PICKLE = "constants.pkl", ("archive_format", "serialized_exported_program.json"), "data.pkl"


def model_and_example(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """What the arguments of `compile` and `verify` stand for. An exported program brings an example of its own."""
    if is_array(args):
        args = (args,)
    if not isinstance(args, tuple | list):
        cure = ": pass keywords as example_kwargs" if isinstance(args, Mapping) else ""
        raise TypeError(f"example_inputs must be a tuple of arguments, not {type(args).__name__}{cure}")
    if isinstance(model, str | os.PathLike):
        model = _load(Path(model))
    if isinstance(model, torch.export.ExportedProgram):
        if not args and not kwargs:
            args, kwargs = model.example_inputs or ((), {})
        model = model.module()
    if not callable(model):
        raise TypeError(f"the model must be a module or a function, not {type(model).__name__}")
    return model, tuple(args), dict(kwargs or {})


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = {name.split("/", 1)[-1] for name in archive.namelist()}
        except zipfile.BadZipFile:
            members = set()
        file.seek(0)
        if not members.isdisjoint(_OF_EXPORT):
            return torch.export.load(file)
        if _OF_SCRIPT in members:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*torch.jit.load.* is deprecated")
                return torch.jit.load(file, None if torch.cuda.is_available() else "cpu")  # type: ignore[no-untyped-call]
    if _OF_PICKLE in members:
        raise ValueError(
            f"{path} is a file of torch.save, which has weights and no code: build the model, load them into it, and "
            "compile that"
        )
    raise ValueError(f"{path} is no file of torch.export.save or torch.jit.save, or it is cut short")
