"""Names the user's tensors that an operator was given, when it rejects their dtypes."""

from __future__ import annotations

import re

from samewise.capture.recorder import Recorder
from samewise.ir.dtypes import DType
from samewise.ir.trace import Slot, Step, TensorExample

_NOTE = "_samewise_operands"
# PyTorch spells a dtype in several ways, and has no type of error for them.
_ABOUT_DTYPES = re.compile(r"type|\b(long|int|int32|int64|float|double|half|bool|byte|bfloat16)\b", re.IGNORECASE)


def note_operands(error: Exception, recorder: Recorder) -> None:
    """Leaves on the error what `operands_of` gives, if the latest step raised it."""
    if not recorder.steps or recorder.steps[-1].raised != type(error).__name__ or not _ABOUT_DTYPES.search(str(error)):
        return
    examples = {each.example.slot: each.example for each in recorder.inputs}
    examples |= {each.example.slot: each.example for each in recorder.weights}
    names = {each.example.slot: each.name for each in recorder.inputs}
    names |= {each.example.slot: each.name for each in recorder.weights if not each.literal}
    makers: dict[Slot, Step] = {}
    for step in recorder.steps:
        for result in step.results:
            if result is not None and result.slot not in examples:
                examples[result.slot], makers[result.slot] = result, step
    dtypes = {slot: each.dtype for slot, each in examples.items() if isinstance(each, TensorExample)}

    def describe(slot: Slot) -> str:
        dtype = dtypes[slot]
        spelt = dtype.value if isinstance(dtype, DType) else dtype.name
        source: Slot | None = slot
        # A tensor most often has its dtype from the first operand that has it too.
        while source is not None and source not in names:
            operands = makers[source].reads if source in makers else ()
            source = next((each for each in operands if dtypes.get(each) == dtype), None)
        if source is None:
            return f"a computed tensor is {spelt}"
        return f"{names[source]} is {spelt}" if source == slot else f"a tensor made from {names[source]} is {spelt}"

    operands = [slot for slot in recorder.steps[-1].reads if slot in dtypes]
    vars(error)[_NOTE] = ", ".join(dict.fromkeys(map(describe, operands)))


def operands_of(error: Exception) -> str:
    """As in "x is float64, layer.weight is float32", or nothing."""
    return str(vars(error).pop(_NOTE, ""))
