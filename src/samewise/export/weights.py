"""The file of weights: the constants of every program, each once, and each at the start of a cache line."""

from __future__ import annotations

from typing import Any

import numpy as np

from samewise.system.memory import LINE

_BLOCK_WORDS = 1 << 20


class Weights:
    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []
        self.size = 0
        # The sum of `word[k] * (2 * k + 1)` over the file, modulo 2**64. No change to one word leaves it as it is.
        self.checksum = 0
        self._offsets: dict[int, tuple[int, object]] = {}

    def offset_of(self, array: np.ndarray[Any, Any]) -> int:
        if id(array) not in self._offsets:
            self._offsets[id(array)] = self.size, array
            content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            whole = len(content) // LINE * LINE
            self._append(content[:whole])
            self._append(np.pad(content[whole:], (0, -len(content) % LINE)))
        return self._offsets[id(array)][0]

    def _append(self, content: np.ndarray[Any, Any]) -> None:
        words = content.view(np.uint64)
        for start in range(0, len(words), _BLOCK_WORDS):
            block, first = words[start : start + _BLOCK_WORDS], self.size // 8 + start
            factors = 2 * np.arange(first, first + len(block), dtype=np.uint64) + np.uint64(1)
            self.checksum = (self.checksum + int((block * factors).sum())) % 2**64
        self.pieces.append(content.data)
        self.size += len(content)
