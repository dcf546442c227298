"""`ledger.json`: for each finished stage, its tokens and their lengths, its machine, seconds and decode steps."""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gzero_jax.errors import BadFile, UserError
from gzero_jax.hardware.machine import Machine
from gzero_jax.io.files import exists, read_json
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.runs.accounting.stopwatch import ACTIVITIES
from gzero_jax.runs.accounting.usage import TokenUsage
from gzero_jax.runs.stages import EVAL
from gzero_jax.upgrade.records import upgrade_work


@dataclass(frozen=True)
class LedgerEntry:
    round: int
    stage: str
    """A stage's name, a part of `check`, or `start` for all before a command's first stage."""
    machine: Machine | None
    """The machine that it ran on, or None if it began on one and ended on another."""
    seconds: Mapping[str, float]
    usage: TokenUsage
    decode_steps: int | None = 0
    """None if they were not counted."""

    @classmethod
    def start(cls, machine: Machine, seconds: float) -> "LedgerEntry":
        return cls(0, "start", machine, dict.fromkeys(ACTIVITIES, 0.0) | {"other": round(seconds, 3)}, TokenUsage())

    def as_json(self) -> dict[str, Any]:
        machine = vars(self.machine) if self.machine else None
        head = {"round": self.round, "stage": self.stage, "machine": machine, "seconds": self.seconds}
        return head | {"decode_steps": self.decode_steps} | self.usage.as_json()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "LedgerEntry":
        machine = Machine(**fields["machine"]) if fields["machine"] else None
        seconds = {activity: float(fields["seconds"][activity]) for activity in ACTIVITIES}
        return cls(
            int(fields["round"]),
            fields["stage"],
            machine,
            seconds,
            TokenUsage.from_json(fields),
            fields["decode_steps"],
        )


@dataclass(frozen=True)
class Ledger:
    file: SharedPath

    def entries(self) -> list[LedgerEntry]:
        return self.file.read(_read_entries)

    def entry(self, number: int, stage: str) -> LedgerEntry | None:
        return next((entry for entry in self.entries() if (entry.round, entry.stage) == (number, stage)), None)

    def record(self, entry: LedgerEntry) -> None:
        """Adds an entry. It replaces any that a killed try at that stage left, but an evaluation may be added to."""

        def is_replaced(earlier: LedgerEntry) -> bool:
            same_stage = (earlier.round, earlier.stage) == (entry.round, entry.stage)
            return same_stage and (entry.stage != EVAL.name or earlier.usage.lengths() == entry.usage.lengths())

        self.write([*itertools.filterfalse(is_replaced, self.entries()), entry])

    def forget(self, number: int, stage: str) -> None:
        if self.file.exists():
            self.write([entry for entry in self.entries() if (entry.round, entry.stage) != (number, stage)])

    def write(self, entries: Iterable[LedgerEntry]) -> None:
        self.file.write_text("[\n" + ",\n".join(json.dumps(entry.as_json()) for entry in entries) + "\n]\n")


def _read_entries(path: Path) -> list[LedgerEntry]:
    try:
        return [LedgerEntry.from_json(upgrade_work(each)) for each in read_json(path)] if exists(path) else []
    except (BadFile, LookupError, TypeError, ValueError):
        raise UserError(f"{path} is not a ledger that can be read. Restore it, or delete it.") from None
