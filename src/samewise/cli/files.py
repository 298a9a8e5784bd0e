"""Named arrays in `.npy`, `.npz` and `.safetensors` files."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy

from samewise.cli.reporting import CommandError

Arrays: TypeAlias = "dict[str, np.ndarray[Any, Any]]"

SUFFIXES = (".npy", ".npz", ".safetensors")


def format_of(path: Path) -> str:
    return path.suffix.lower()


def files_in(path: Path) -> list[Path]:
    """A folder's own files of arrays, without hidden ones such as the `._x.npy` of macOS. A file stands for itself."""
    if not path.is_dir():
        return [path]
    visible = sorted(each for each in path.iterdir() if not each.name.startswith(".") and not each.is_dir())
    if not (found := [each for each in visible if format_of(each) in SUFFIXES]):
        raise CommandError(f"the folder {path} has no file that ends in one of {', '.join(SUFFIXES)}")
    return found


def read_arrays(path: Path) -> Arrays:
    if format_of(path) not in SUFFIXES:
        raise CommandError(f"its name must end in one of {', '.join(SUFFIXES)}")
    with path.open("rb") as file:
        try:
            if format_of(path) == ".safetensors":
                return safetensors.numpy.load(file.read())
            if format_of(path) == ".npy":
                return {"arr_0": np.lib.format.read_array(file, allow_pickle=False)}
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except Exception as error:
            raise CommandError(f"it cannot be read as {format_of(path)}: {error}") from error


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray[Any, Any]]) -> Path:
    """Writes all or nothing, and returns the path: one that ends in `.npz` if `.npy` cannot hold the arrays."""
    path = path.with_suffix(".npz") if format_of(path) == ".npy" and len(arrays) != 1 else path
    if format_of(path) != ".safetensors":  # NumPy's files cannot name bfloat16, and float32 holds all its values.
        arrays = {name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for name, x in arrays.items()}
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if format_of(path) == ".safetensors":
                file.write(safetensors.numpy.save(dict(arrays)))
            elif format_of(path) == ".npy":
                np.save(file, next(iter(arrays.values())))
            else:
                # `np.savez` takes names as keywords, and so cannot write one called "file".
                with zipfile.ZipFile(file, "w") as archive:
                    for name, array in arrays.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.lib.format.write_array(member, array)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path
