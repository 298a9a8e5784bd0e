"""A model becomes a trace: it runs on real tensors while two PyTorch modes watch. This stage alone needs PyTorch.

`tracing` drives a run. `functions` answers what Python asks about tensors, `dispatch` sees the operators, and both
write to a `recorder`. `replay` runs a trace in PyTorch, and `difference` holds it against a plain run.
"""

from samewise.capture.difference import find_difference, first_positions, notices_repeats
from samewise.capture.marks import generator_states, set_generator_states
from samewise.capture.operands import operands_of
from samewise.capture.origins import callers_stack_level, origin_of
from samewise.capture.private import is_autocast_on, version_of
from samewise.capture.replay import GuardFailed, replay, run_step
from samewise.capture.runs import rehearse
from samewise.capture.tracing import Capture, capture

__all__ = [
    "Capture",
    "GuardFailed",
    "callers_stack_level",
    "capture",
    "find_difference",
    "first_positions",
    "generator_states",
    "is_autocast_on",
    "notices_repeats",
    "operands_of",
    "origin_of",
    "rehearse",
    "replay",
    "run_step",
    "set_generator_states",
    "version_of",
]
