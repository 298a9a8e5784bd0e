"""A check that fails in compiled code is an error once PyTorch has been seen to raise for it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from samewise.capture import operands_of, origin_of
from samewise.errors import located
from samewise.runtime.program import Miss
from samewise.runtime.variant import Variant, error_for


class Confirmations:
    """The checks that need no trace the next time that they fail."""

    def __init__(self) -> None:
        self._confirmed: weakref.WeakKeyDictionary[Variant, set[tuple[int, str]]] = weakref.WeakKeyDictionary()

    def raise_if_known(self, checks: Sequence[tuple[Variant, Miss]]) -> None:
        for variant, miss in checks:
            if (miss.reason.step, miss.reason.message) in self._confirmed.get(variant, ()):
                raise error_for(miss)

    def explained(self, error: Exception, checks: Sequence[tuple[Variant, Miss]]) -> Exception:
        """What to raise for an error of the model's own, in a call that has failed these checks."""
        operands = operands_of(error)
        for variant, miss in checks:
            if miss.reason.error == type(error).__name__:
                self._confirmed.setdefault(variant, set()).add((miss.reason.step, miss.reason.message))
                return error_for(miss, f"PyTorch says: {error}")
        if len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
            error.args = (located(error.args[0], origin_of(error), operands),)
        return error
