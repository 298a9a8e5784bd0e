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


def read_arrays(path: Path) -> Arrays:
    if path.suffix not in SUFFIXES:
        raise CommandError(f"its name must end in one of {', '.join(SUFFIXES)}")
    with path.open("rb") as file:
        try:
            if path.suffix == ".safetensors":
                return safetensors.numpy.load(file.read())
            if path.suffix == ".npy":
                return {"arr_0": np.lib.format.read_array(file, allow_pickle=False)}
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except Exception as error:
            raise CommandError(f"it cannot be read as {path.suffix}: {error}") from error


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray[Any, Any]]) -> Path:
    """Writes all or nothing, and returns the path: one that ends in `.npz` if `.npy` cannot hold the arrays."""
    path = path.with_suffix(".npz") if path.suffix == ".npy" and len(arrays) != 1 else path
    if path.suffix != ".safetensors":  # NumPy's files cannot name bfloat16, and float32 holds each of its values.
        arrays = {name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x for name, x in arrays.items()}
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if path.suffix == ".safetensors":
                file.write(safetensors.numpy.save(dict(arrays)))
            elif path.suffix == ".npy":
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
