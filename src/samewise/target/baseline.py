"""The instructions that every CPU of an architecture has, for code that must run whatever the model's target is."""

from __future__ import annotations

import dataclasses

from samewise.target.cpu import TARGETS, Target

_X86_64 = dataclasses.replace(TARGETS["avx2"], name="sse2", cpu="x86-64", features="", needs=())


def baseline_of(target: Target) -> Target:
    return _X86_64 if target.architecture == "x86_64" else target
