"""What a run measured, and its JSON form."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# Of the largest output. An engine that is further from eager has not done the same work, and does not place.
LARGEST_ERROR = 1e-4


@dataclass(frozen=True)
class Entry:
    """One engine on one workload. Memory is what it adds to a process that holds PyTorch and the model."""

    engine: str
    threads: int
    failure: str = ""
    seconds: float = 0
    turns: Sequence[float] = ()  # The median of each.
    first_result_seconds: float = 0
    peak_bytes: int = 0
    running_bytes: int = 0
    error: float = 0
    rms: float = 0  # Of the error over that of the result, on a workload's judged inputs.

    @property
    def is_ours(self) -> bool:
        return self.engine.startswith("samewise")

    @property
    def placed(self) -> bool:
        return not self.failure and self.error <= LARGEST_ERROR


@dataclass(frozen=True)
class Race:
    workload: str
    flops: int
    entries: tuple[Entry, ...]

    @property
    def fastest_peer(self) -> Entry | None:
        peers = [entry for entry in self.entries if entry.placed and not entry.is_ours]
        return min(peers, key=lambda entry: entry.seconds, default=None)


def is_level(a: Entry, b: Entry) -> bool:
    """Whether their difference is within the noise: each is ahead in some of the middle half of the turns."""
    ratios = [ours / theirs for ours, theirs in zip(a.turns, b.turns, strict=True)]
    if len(ratios) < 2:
        return False
    low, _, high = statistics.quantiles(ratios)
    return low <= 1 <= high


@dataclass(frozen=True)
class Results:
    processor: str
    threads: int
    peak_flops: float  # Each second, on all of `threads`.
    versions: dict[str, str]
    races: tuple[Race, ...]

    def write(self, file: Path) -> None:
        file.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    @staticmethod
    def read(file: Path) -> Results:
        fields = json.loads(file.read_text())
        races = [Race(**race | {"entries": tuple(Entry(**one) for one in race["entries"])}) for race in fields["races"]]
        return Results(**fields | {"races": tuple(races)})
