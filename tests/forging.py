"""Makes saved files that lie, with a right checksum, and runs them. Neither needs PyTorch.

    python forging.py FOLDER FIRST_SEED COUNT

mutates the saved models in FOLDER, loads each mutant and calls it. It prints each seed before trying it and the
outcome after, so the last line names a seed that has killed the process.
"""

import contextlib
import dataclasses
import json
import math
import random
import resource
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np

import samewise
from samewise.calls.trees import unflatten
from samewise.ir.trace import NumberExample, TensorExample
from samewise.options import Options
from samewise.runtime.engine import Engine
from samewise.saving.container import pack, unpack
from samewise.saving.contents import DESCRIPTION
from samewise.saving.loaded import SavedModel, read_file
from samewise.saving.structures import with_classes

_NUMBERS = (0, 1, -1, 2, -2, 3, 5, 7, -9, 64, 1000, 2**20, 2**31, 2**40, 2**48, 2**62, 2**63 - 1, -(2**63), 2**64)
_DTYPES = ("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64", "complex64")
_JUNK = (None, True, "", "{0.__class__}", [], {}, [[]], 0.5, -1e300, {"float": "nan"}, {"slot": 0}, {"dtype": "index"})
_SECONDS = 20


def opened(path):
    """The description of a saved file, and its other arrays."""
    with path.open("rb") as file:
        arrays = {name: array.copy() for name, array in unpack(file, path.stat().st_size)[0].items()}
    return json.loads(arrays.pop(DESCRIPTION).tobytes()), arrays


def forge(path, description, arrays):
    text = description if isinstance(description, bytes) else json.dumps(description).encode()
    path.write_bytes(pack({**arrays, DESCRIPTION: np.frombuffer(text, np.uint8)}))
    return path


def _places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])


def _changed(value, rng, slots):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice((value + 1, value - 1, -value, 2 * value, rng.choice(_NUMBERS), rng.choice(_NUMBERS)))
    if isinstance(value, float):
        return rng.choice((0.0, -value, value * 2.5, 1e-9, 1e18, {"float": "nan"}, {"float": "inf"}))
    if isinstance(value, dict) and "slot" in value and len(value) == 1:
        return {"slot": rng.randrange(slots)}
    if isinstance(value, list) and value:
        return rng.choice((value[1:], value[::-1], [*value, value[-1]], [value[0]] * len(value)))
    return rng.choice(_DTYPES) if value in _DTYPES else rng.choice((*_JUNK, rng.randrange(4)))


def _reshape(variant, arrays, rng):
    """Gives an input or a weight another shape, in every place that the loader compares."""
    trace = variant["trace"]
    owner = rng.choice([each for each in trace["inputs"] + trace["weights"] if "shape" in each["example"]])
    shape = [rng.choice((n, n, n, 0, 1, n + 1, max(n - 1, 0), 3 * n)) for n in owner["example"]["shape"]]
    shape = rng.choice((shape, shape, shape, shape[1:], [*shape, 2]))
    owner["example"].update(shape=shape, strides=[math.prod(shape[k + 1 :]) for k in range(len(shape))])
    if owner in trace["weights"]:
        name = variant["weights"][trace["weights"].index(owner)]
        arrays[name] = np.resize(arrays[name], shape)
    else:
        variant["leaves"][trace["inputs"].index(owner)].update(rank=len(shape), order=None)


def _mutate(description, arrays, operators, rng):
    trace = description["variants"][0]["trace"]
    steps = trace["steps"]
    step = rng.choice(steps)
    slots = max(1, min((each["slot"] for each in step["results"] if each), default=1))
    kind = rng.choices(("arguments", "examples", "anything", "operator", "weight", "shape"), (10, 2, 3, 2, 1, 6))[0]
    if kind == "shape":
        _reshape(description["variants"][0], arrays, rng)
    elif kind == "operator":
        alike = [name for name, count in operators if count == len(step["arguments"])]
        step["operator"] = rng.choice(alike or [step["operator"]])
    elif kind == "weight" and arrays:
        array = arrays[rng.choice(sorted(arrays))]
        array.reshape(-1).view(np.uint8)[:] = np.frombuffer(rng.randbytes(array.nbytes), np.uint8)
    else:
        trees = {"arguments": [step["arguments"], step["keywords"]], "examples": [step["results"]]}
        places = [place for tree in trees.get(kind, [description]) for place in _places(tree)]
        places = [(tree, key) for tree, key in places if key != "slot" or kind == "anything"]
        if places:
            tree, key = rng.choice(places)
            tree[key] = rng.choice(_JUNK) if kind == "anything" else _changed(tree[key], rng, slots)
    return kind != "anything"


class _AnyShape(tuple):
    """Stands for the shape that a careful forger would have worked out to fit the step."""

    def __ne__(self, other):
        return False


def _with_fitting_shapes(contents):
    def fitted(example):
        is_tensor = isinstance(example, TensorExample)
        return dataclasses.replace(example, shape=_AnyShape(example.shape)) if is_tensor else example

    first = contents.recordings[0]
    steps = tuple(dataclasses.replace(step, results=tuple(map(fitted, step.results))) for step in first.trace.steps)
    first = dataclasses.replace(first, trace=dataclasses.replace(first.trace, steps=steps))
    return dataclasses.replace(contents, recordings=(first, *contents.recordings[1:]))


def _arguments(recording, rng, change):
    numbers, leaves = np.random.default_rng(rng.randrange(2**32)), []
    for each in recording.trace.inputs:
        if isinstance(each.example, NumberExample):
            leaves.append(each.example.value)
            continue
        shape = [change(extent) for extent in each.example.shape]
        shape = shape if math.prod(shape) < 10**5 else [2] * len(shape)
        values = numbers.normal(0, 3, shape) if each.example.dtype.is_float else numbers.integers(0, 2, shape)
        leaves.append(np.asarray(values * rng.choice((1, 1, 1, -5, 10**6))).astype(each.example.dtype.numpy))
    for position, number in sorted(recording.fixed.items()):
        leaves.insert(position, number)
    return unflatten(with_classes(recording.signature[0]), leaves)


def _try(path, rng):
    try:
        contents = read_file(path)
        fitted = _with_fitting_shapes(contents) if rng.random() < 0.8 else contents
        model = SavedModel(fitted, Engine(Options(threads=1)))
    except (samewise.LoadError, MemoryError):
        return "refused"
    outcome = "raised"
    for change in (int, lambda n: n + 3 * (n % 2), lambda n: rng.choice((n, n, n, 0, 1, n + 1, 2 * n))):
        args, kwargs = _arguments(contents.recordings[0], rng, change)
        with contextlib.suppress(Exception):
            results = model.call(args, kwargs)
            for result in results if isinstance(results, tuple | list) else [results]:
                if isinstance(result, np.ndarray) and result.size < 10**6:
                    result.copy()
            outcome = "ran"
    return outcome


class _TooSlow(BaseException):
    pass


def _interrupt(*_):
    raise _TooSlow


def main(folder, first, count):
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    signal.signal(signal.SIGPROF, _interrupt)
    files = sorted(Path(folder).glob("*.samewise"))
    steps = [step for file in files for step in opened(file)[0]["variants"][0]["trace"]["steps"]]
    operators = sorted({(step["operator"], len(step["arguments"])) for step in steps})
    with tempfile.TemporaryDirectory() as scratch, np.errstate(all="ignore"):
        for seed in range(int(first), int(first) + int(count)):
            rng = random.Random(seed)
            description, arrays = opened(file := rng.choice(files))
            print(seed, file.stem, end=" ", flush=True)
            for _ in range(rng.choice((1, 1, 2, 3))):
                with contextlib.suppress(
                    TypeError, LookupError, AttributeError
                ):  # There may be nothing left to change.
                    if not _mutate(description, arrays, operators, rng):
                        break
            signal.setitimer(signal.ITIMER_PROF, _SECONDS)
            try:
                print(_try(forge(Path(scratch) / "mutant", description, arrays), rng), flush=True)
            except _TooSlow:
                print("hung", flush=True)
            signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
