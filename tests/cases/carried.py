"""One call leaves something in an attribute, and a call of another kind uses it."""

import torch
from torch import nn

MAY_FALL_BACK = True


def memory_from_first_call_serves_later_calls():
    """A decoder projects the encoder's output when it is given one, and keeps it for the steps that follow."""

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(4, 4)
            self.memory = torch.zeros(1, 4)

        def forward(self, x, encoded):
            if encoded is not None:
                self.memory = self.project(encoded)
            return (x @ self.memory.T).softmax(-1) @ self.memory

    return Decoder().eval(), [(torch.randn(2, 4), torch.randn(5, 4)), (torch.randn(1, 4), None)]


def skipped_step_reuses_last_residual():
    """Odd steps of a sampler reuse the residual that the even step before them computed."""

    class Skipper(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.residual = nn.Linear(3, 3), None

        def forward(self, x, step):
            if step % 2 == 0:
                self.residual = self.body(x)
            return x + self.residual

    return Skipper().eval(), [(torch.randn(2, 3), step) for step in range(4)]


def streaming_state_restarts_on_request():
    """The first chunk of a stream starts from zeros, and each later one from the state that the last one left."""

    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.hidden = nn.GRU(3, 4), None

        def forward(self, x, is_first):
            y, self.hidden = self.rnn(x, None if is_first else self.hidden)
            return y

    return Stream().eval(), [(torch.randn(5, 1, 3), first) for first in (True, False, False, True, False)]


def streaming_state_is_always_carried():
    """An LSTM that keeps its own state between chunks."""

    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.hidden = nn.LSTM(3, 4), None

        def forward(self, x):
            y, self.hidden = self.rnn(x, self.hidden)
            return y

    return Stream().eval(), [(torch.randn(n, 1, 3),) for n in (5, 5, 2)]


def running_peak_rises_later():
    """A normaliser divides by the highest peak so far. The example does not raise the peak."""

    class Normaliser(nn.Module):
        def __init__(self):
            super().__init__()
            self.peak = 4.0

        def forward(self, x):
            if x.max() > self.peak:
                self.peak = x.max().item()
            return x / self.peak

    return Normaliser().eval(), [(torch.tensor(x),) for x in ([1.0, 2.0], [1.0, 8.0], [1.0, 2.0])]
