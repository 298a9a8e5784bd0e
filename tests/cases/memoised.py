"""Helpers behind functools.lru_cache that are keyed by a shape. Each model has a cache of its own."""

import functools

import torch
import torch.nn.functional as F


def reshape_plan_is_memoised():
    """As in einops: the target shape is worked out once for each input shape."""

    @functools.lru_cache
    def plan(shape):
        return [shape[0], shape[1] * shape[2]]

    return lambda x: x.reshape(plan(x.shape)) * 2, [(torch.randn(*size),) for size in ((2, 3, 4), (1, 5, 2), (2, 3, 4))]


def same_padding_is_memoised():
    @functools.lru_cache
    def padding(height, width):
        return 0, -width % 4, 0, -height % 4

    return lambda x: F.pad(x, padding(*x.shape)), [(torch.randn(*size),) for size in ((5, 6), (3, 9), (5, 6))]
