"""Compares a few elements of weights whose memory the host cannot read, as on a GPU. That waits for the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from samewise.capture import private
from samewise.capture.autocast import without_autocast

_SAMPLES = 16


class RemoteSample(NamedTuple):
    """`view` has some elements of a weight, and `expected` the bytes that they had."""

    view: torch.Tensor
    expected: torch.Tensor


def remote_sample(tensor: torch.Tensor) -> RemoteSample:
    """Along the diagonal from its first element towards its last, which is one stride in any layout."""
    count = min(max(tensor.shape, default=1), _SAMPLES)
    steps = ((extent - 1) // max(count - 1, 1) for extent in tensor.shape)
    stride = sum(step * own for step, own in zip(steps, tensor.stride(), strict=True))
    view = tensor.detach().as_strided((count,), (stride,))
    return RemoteSample(view, _bytes_of([view]))


class RemoteSamples:
    """Many samples, with one comparison for each dtype and device."""

    def __init__(self, samples: Iterable[RemoteSample]) -> None:
        groups = defaultdict(list)
        for sample in samples:
            groups[sample.view.dtype, sample.view.device].append(sample)
        with private.unobserved():
            self._groups = [([s.view for s in each], torch.cat([s.expected for s in each])) for each in groups.values()]

    def hold(self) -> bool:
        for views, expected in self._groups:
            # Nothing can be read while the user captures a CUDA graph, which will not follow changes anyway.
            is_capturing = expected.is_cuda and torch.cuda.is_current_stream_capturing()
            with private.unobserved():
                if not is_capturing and not torch.equal(_bytes_of(views), expected):
                    return False
        return True


def _bytes_of(views: list[torch.Tensor]) -> torch.Tensor:
    """As bytes, NaN equals itself."""
    with without_autocast():
        joined = torch.cat(views)
    return joined.as_strided(joined.shape, (1,)).view(torch.uint8)  # One element alone may have any stride.
