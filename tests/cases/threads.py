"""A forward that hands part of its work to another thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

MAY_FALL_BACK = True


def ensemble_members_run_in_a_pool():
    """Two members run side by side, and a third runs on the calling thread."""

    class Ensemble(nn.Module):
        def __init__(self):
            super().__init__()
            self.members = nn.ModuleList(nn.Linear(3, 2) for _ in range(3))

        def forward(self, x):
            with ThreadPoolExecutor(2) as pool:
                others = list(pool.map(lambda member: member(x), self.members[1:]))
            return self.members[0](x) + sum(others)

    return Ensemble().eval().requires_grad_(False), [(torch.randn(1, 3),), (torch.randn(1, 3),)]


def statistic_is_computed_on_a_worker():
    """A worker finds the peak, by which the caller divides."""

    def model(x):
        found = []
        worker = threading.Thread(target=lambda: found.append(x.abs().max()))
        worker.start()
        worker.join()
        return x / found[0]

    return model, [(torch.tensor([4.0, 1.0, 2.0]),), (torch.tensor([1.0, 10.0, 2.0]),)]
