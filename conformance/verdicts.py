"""What is asked about an operator, what the answer is, and the journal that lets a run be resumed."""

from __future__ import annotations

import dataclasses
import enum
import json
from dataclasses import dataclass
from pathlib import Path

DTYPES = ("float32", "float64", "int64", "int32", "uint8", "bool", "float16", "bfloat16", "complex64")
FORMS = ("function", "inplace", "out")


class Status(str, enum.Enum):
    """In order of severity."""

    UNTESTED = "untested"  # Eager accepts none of the samples, so there is nothing to compile.
    SAME = "same"
    REFUSED = "refused"
    WRONG = "wrong"


@dataclass(frozen=True)
class Trial:
    """One entry of `op_db`, in one dtype, called in one of `FORMS`."""

    entry: str
    dtype: str
    form: str = "function"

    def __str__(self) -> str:
        return f"{self.entry} {self.dtype}" + ("" if self.form == "function" else f" ({self.form})")


@dataclass(frozen=True)
class Effort:
    """How hard a trial tries."""

    samples: int | None = None  # None is all of them.
    harsh: bool = False
    seed: int = 0
    device: str = "cpu"

    def covers(self, other: Effort) -> bool:
        enough = self.samples is None or (other.samples is not None and self.samples >= other.samples)
        return enough and self.harsh >= other.harsh and (self.seed, self.device) == (other.seed, other.device)


@dataclass(frozen=True)
class Verdict:
    trial: Trial
    effort: Effort
    status: Status
    call: str = ""  # The first call that was not the same.
    reason: str = ""
    blockers: tuple[str, ...] = ()  # What each refusal lacked: mostly ATen operators.


class Journal:
    """Verdicts on disk, one a line. The last one about a trial counts."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = folder / "verdicts.jsonl"
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        self.verdicts = {verdict.trial: verdict for verdict in map(_parse, lines)}

    def add(self, verdict: Verdict) -> None:
        self.verdicts[verdict.trial] = verdict
        with self._file.open("a") as file:
            file.write(json.dumps(dataclasses.asdict(verdict)) + "\n")


def _parse(line: str) -> Verdict:
    fields = json.loads(line)
    return Verdict(
        Trial(**fields["trial"]),
        Effort(**fields["effort"]),
        Status(fields["status"]),
        fields["call"],
        fields["reason"],
        tuple(fields["blockers"]),
    )
