"""Run a saved model on files of arrays. It needs no PyTorch.

Each file is one call, and a folder stands for its files. A .npy file is the only argument; a .npz or .safetensors
file has one array for each argument, under the name that `samewise explain` shows. An array of another dtype is cast,
with a note, if no whole number in it changes. Results get the input's name and format, or .npz where a .npy file
cannot hold them. An input that fails is reported, and the others go on.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from samewise.api.compiled import CompiledModel
from samewise.cli.calls import call_with, named_results, recordings_of
from samewise.cli.cluster import Outcome, spread
from samewise.cli.files import Arrays, files_in, format_of, read_arrays, write_arrays
from samewise.cli.fitting import fitted
from samewise.cli.models import add_engine_arguments, load_saved
from samewise.cli.reporting import CommandError, Report, describe_error, say
from samewise.system.progress import progress

EXAMPLES = """\
samewise run resnet.samewise photos/*.npy -o scores
samewise run resnet.samewise photos -o scores --add-batch-axis
samewise run bert.samewise batch.safetensors -o results --json
samewise run resnet.samewise photos/*.npy -o scores --dask tcp://scheduler:8786
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FILE", help="a saved model")
    parser.add_argument(
        "inputs", nargs="+", type=Path, metavar="INPUT", help="a .npy, .npz or .safetensors file, or a folder of them"
    )
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FOLDER", help="where the results go")
    parser.add_argument(
        "--add-batch-axis", action="store_true", help="give an array that lacks an axis a first one of 1"
    )
    parser.add_argument("--dask", metavar="ADDRESS", help="spread the inputs over the workers of this Dask scheduler")
    add_engine_arguments(parser)


def run(options: argparse.Namespace) -> Report:
    inputs, folder = list(dict.fromkeys(path for each in options.inputs for path in files_in(each))), options.output
    if options.dask and (options.target or options.threads is not None):
        raise CommandError("with --dask, set SAMEWISE_TARGET and SAMEWISE_THREADS where the workers run")
    _require_room(inputs, folder)
    model = load_saved(options.model, target=options.target, threads=options.threads)
    folder.mkdir(parents=True, exist_ok=True)
    entries: dict[Path, dict[str, Any]] = {}
    recordings = recordings_of(model)
    notes: dict[Path, list[str]] = {}
    said: set[str] = set()

    def read(path: Path) -> Arrays:
        arrays, notes[path] = fitted(recordings, read_arrays(path), options.add_batch_axis)
        for note in (each for each in notes[path] if each not in said):
            said.add(note)
            say(f"samewise: {path}: {note}" + ", as for any later file like it" * (path != inputs[-1]))
        return arrays

    outcomes = spread(answer, model, inputs, read, options.dask) if options.dask else _in_turn(model, inputs, read)
    with progress(f"0 of {len(inputs)} inputs done") as state:
        for path, outcome in outcomes:
            entry = entries[path] = {"input": str(path), **_keep(outcome, folder / path.name)}
            if notes.get(path):
                entry["notes"] = notes[path]
            if "error" in entry:
                say(f"samewise: error: {path}: {entry['error'].removeprefix(f'{path}: ')}")
            state.doing = f"{len(entries)} of {len(inputs)} inputs done"
    failed = sum("error" in entry for entry in entries.values())
    text = f"Wrote the results of {len(inputs) - failed} of {len(inputs)} inputs to {folder}"
    return Report(text, {"results": [entries[path] for path in inputs], "failed": failed}, 1 if failed else 0)


def answer(model: CompiledModel, arrays: Arrays) -> Arrays:
    args, kwargs = call_with(model, arrays)
    return named_results(model(*args, **kwargs))


def _in_turn(
    model: CompiledModel, inputs: Sequence[Path], read: Callable[[Path], Arrays]
) -> Iterator[tuple[Path, Outcome]]:
    for path in inputs:
        try:
            yield path, answer(model, read(path))
        except Exception as error:
            yield path, error


def _keep(outcome: Outcome, path: Path) -> dict[str, str]:
    if isinstance(outcome, BaseException):
        return {"error": describe_error(outcome)}
    try:
        return {"output": str(write_arrays(path, outcome))}
    except OSError as error:
        return {"error": f"its results cannot be written: {error.strerror}"}


def _require_room(inputs: Sequence[Path], folder: Path) -> None:
    """No result may replace an input, or another result."""
    taken: dict[str, Path] = {}
    given = {path.resolve() for path in inputs}
    for path in inputs:
        for name in (path.name, f"{path.stem}.npz") if format_of(path) == ".npy" else (path.name,):
            if (folder / name).resolve() in given:
                raise CommandError(f"results would replace the input {folder / name}: choose another folder")
            if taken.setdefault(name, path) != path:
                raise CommandError(f"the results of {taken[name]} and {path} could have one name: rename one of them")
