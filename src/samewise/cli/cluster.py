"""Spreads calls over a Dask cluster. Files are read and written here, so the workers need no shared disk."""

from __future__ import annotations

import functools
import importlib.util
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from samewise.api.compiled import CompiledModel
from samewise.cli.files import Arrays
from samewise.cli.reporting import CommandError, say

Outcome: TypeAlias = "Arrays | BaseException"

# Enough to keep a thread busy while results travel, and few enough that the inputs need not fit in memory.
_CALLS_PER_THREAD = 3


def spread(
    answer: Callable[[CompiledModel, Arrays], Arrays],
    model: CompiledModel,
    inputs: Sequence[Path],
    read: Callable[[Path], Arrays],
    address: str,
) -> Iterator[tuple[Path, Outcome]]:
    """The outcome of each input, as it arrives."""
    if importlib.util.find_spec("distributed") is None:
        raise CommandError('--dask needs Dask: pip install "samewise[dask]"')
    distributed: Any = importlib.import_module("distributed")
    warnings.filterwarnings("ignore", "Sending large graph")
    try:
        client = distributed.Client(address, set_as_default=False)
    except OSError as error:
        raise CommandError(f"no Dask scheduler answers at {address}: {error}") from error
    with client:
        if not client.nthreads():
            say(f"samewise: waiting for a worker to join {address}")
        # Scattered data dies with its worker. What is part of a task stays with the scheduler, which runs it again.
        # The scheduler unpickles tasks and may lack samewise, so they hold only bytes and Python's own functions.
        remote = client.submit(pickle.loads, pickle.dumps(functools.partial(_call, answer, model)), pure=False)
        running: dict[Any, Path] = {}
        waiting, finished = deque(inputs), distributed.as_completed(loop=client.loop)
        while waiting or running:
            room = _CALLS_PER_THREAD * max(sum(client.nthreads().values()), 1)
            while waiting and len(running) < room:
                path = waiting.popleft()
                try:
                    arrays = pickle.dumps(read(path))
                    future = client.submit(functools.partial.__call__, remote, arrays, pure=False)
                except Exception as error:
                    yield path, error
                else:
                    running[future] = path
                    finished.add(future)
            if running:
                future = next(finished)
                yield running.pop(future), _outcome(future)


def _call(answer: Callable[[CompiledModel, Arrays], Arrays], model: CompiledModel, pickled: bytes) -> Outcome:
    """The arrays travel pickled, so that the model may write to them, and Dask takes none of their names for a key."""
    try:
        return answer(model, pickle.loads(pickled))
    except Exception as error:
        return error


def _outcome(future: Any) -> Outcome:
    try:
        outcome: Outcome = future.result()
    except Exception as error:
        return error
    return outcome
