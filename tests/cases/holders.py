"""State that lives in something other than a plain attribute, dict or list. Compiling must not advance it."""

import collections
import dataclasses

import torch
from torch import nn

MAY_FALL_BACK = True


def _chunks():
    return [(torch.randn(2, 3),) for _ in range(3)]


def history_in_a_dict_subclass():
    """The keys so far are kept in a dict whose items can be read as attributes."""

    class Bag(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.past = Bag(keys=None, seen=torch.zeros(0, 3))

        def forward(self, x):
            self.past.seen = torch.cat([self.past.seen, x])
            return x @ self.past.seen.T

    return Attend().eval(), _chunks()


def position_in_a_slotted_dataclass():
    """The offset of the next token is a field of a dataclass with slots."""

    @dataclasses.dataclass(slots=True)
    class Cursor:
        offset: int = 0

    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.cursor = Cursor()

        def forward(self, x):
            start = self.cursor.offset
            self.cursor.offset += x.shape[0]
            return x + torch.arange(start, start + x.shape[0])[:, None]

    return Positions().eval(), _chunks()


def warm_up_counted_in_a_counter():
    """The first twenty calls are damped, and a Counter counts them."""

    class Warm(nn.Module):
        def __init__(self):
            super().__init__()
            self.tally = collections.Counter()

        def forward(self, x):
            self.tally["calls"] += 1
            return x * (0.5 if self.tally["calls"] <= 20 else 1.0)

    return Warm().eval(), [(torch.ones(2),) for _ in range(22)]
