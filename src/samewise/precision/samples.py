"""The calls that a model is calibrated on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from samewise.calls.signatures import as_tensors, is_array
from samewise.calls.trees import flatten, unflatten
from samewise.options import read_options

# More add nothing to the estimate, and a generator may have no end.
MOST_SAMPLES = 256


class Sample:
    """A copy of one call's arguments, which no call can change."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        leaves, self._structure = flatten((tuple(args), dict(kwargs)), is_array)
        self._leaves, self._order = copies_of(leaves), tuple(kwargs)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = unflatten(self._structure, copies_of(self._leaves))
        return args, {name: kwargs[name] for name in self._order}


def with_samples_read(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `compile`, with copies of the samples: a generator can be read only once."""
    given = read_options(**settings).calibration
    return dict(settings) if given is None or isinstance(given, int) else {**settings, "calibration": samples_of(given)}


def samples_of(calibration: Iterable[Any]) -> list[Sample]:
    """Raises `TypeError` or `ValueError` for what is no iterable of calls."""
    samples = [_sample(each, number) for number, each in enumerate(itertools.islice(calibration, MOST_SAMPLES))]
    if not samples:
        raise ValueError("calibration has no samples: give it some, or leave it out to use the example")
    return samples


def _sample(given: Any, number: int) -> Sample:
    if isinstance(given, Sample):
        return given
    if isinstance(given, Mapping):
        return Sample((), given)
    if isinstance(given, tuple | list) or is_array(given):
        return Sample((given,) if is_array(given) else given, {})
    kind = type(given).__name__
    raise TypeError(f"calibration sample {number} must be a tuple of arguments or a dict of keywords, not {kind}")


def copies_of(leaves: Sequence[Any]) -> list[Any]:
    """Arrays and tensors as tensors in memory of their own. One that comes twice is copied once."""
    with torch.inference_mode(False):
        pairs = zip(leaves, as_tensors(leaves), strict=True)
        copies = {id(leaf): x.detach().clone() if isinstance(x, torch.Tensor) else x for leaf, x in pairs}
    return [copies[id(leaf)] for leaf in leaves]
