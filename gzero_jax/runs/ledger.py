"""`ledger.json`: for each finished stage, its tokens and their lengths, its machine, and its seconds."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.files import exists, read_json, write_text
from gzero_jax.machine import Machine
from gzero_jax.runs.stopwatch import ACTIVITIES
from gzero_jax.runs.tally import Tally


@dataclass(frozen=True)
class Entry:
    round: int
    stage: str
    """One of a round's stages, `eval`, a part of `check`, or `start` for all before a command's first stage."""
    machine: Machine | None
    """None if the stage began on one machine and ended on another."""
    seconds: Mapping[str, float]
    tally: Tally

    @classmethod
    def start(cls, machine: Machine, seconds: float) -> "Entry":
        return cls(0, "start", machine, dict.fromkeys(ACTIVITIES, 0.0) | {"other": round(seconds, 3)}, Tally())

    def as_json(self) -> dict[str, Any]:
        machine = vars(self.machine) if self.machine else None
        head = {"round": self.round, "stage": self.stage, "machine": machine, "seconds": self.seconds}
        return head | self.tally.as_json()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Entry":
        machine = Machine(**fields["machine"]) if fields["machine"] else None
        seconds = {activity: float(fields["seconds"][activity]) for activity in ACTIVITIES}
        return cls(int(fields["round"]), fields["stage"], machine, seconds, Tally.from_json(fields))


@dataclass(frozen=True)
class Ledger:
    path: Path

    def entries(self) -> list[Entry]:
        try:
            return list(map(Entry.from_json, read_json(self.path))) if exists(self.path) else []
        except (UserError, LookupError, TypeError, ValueError):
            raise UserError(f"{self.path} is not a ledger that can be read. Restore it, or delete it.") from None

    def record(self, entry: Entry) -> None:
        """A stage is finished once, and replaces what a killed try left. An evaluation may be added to."""
        self.write([*(self.entries() if entry.stage == "eval" else self._without(entry.round, entry.stage)), entry])

    def forget(self, number: int, *stages: str) -> None:
        if exists(self.path):
            self.write(self._without(number, *stages))

    def write(self, entries: Iterable[Entry]) -> None:
        write_text(self.path, "[\n" + ",\n".join(json.dumps(entry.as_json()) for entry in entries) + "\n]\n")

    def _without(self, number: int, *stages: str) -> list[Entry]:
        return [entry for entry in self.entries() if entry.round != number or entry.stage not in stages]
