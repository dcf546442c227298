"""What a run folder holds so far. Nothing is locked or changed, so the run may be going on."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gzero_jax.config import Config
from gzero_jax.files import exists
from gzero_jax.method.dpo import pairs_needed
from gzero_jax.method.filter import KEPT, Sieve
from gzero_jax.method.records import PoolRow
from gzero_jax.rows import read_rows
from gzero_jax.runs.budget import Spent
from gzero_jax.runs.folder import STAGE_GROUPS, RunFolder, Stage, summary_in
from gzero_jax.runs.ledger import Entry

Json = Mapping[str, Any]

TRAINED = "trained on"


@dataclass(frozen=True)
class RoundRecord:
    number: int
    stages: Mapping[str, Json]
    """The markers of those that are finished."""
    grpo: Sequence[Json]
    dpo: Sequence[Json]
    pool: Sequence[PoolRow]
    window: Sequence[float] | None
    fates: Sequence[str]
    """What became of each row of the pool: `TRAINED`, or its fate in the sieve."""
    families: Mapping[str, Json]
    evaluation: Json | None
    watch: Json | None
    calibration: Json | None

    @classmethod
    def read(cls, folder: RunFolder, number: int, config: Config) -> "RoundRecord":
        stages = {name: marker for name in STAGE_GROUPS if (marker := folder.finished(Stage(number, name)))}
        grpo, dpo = (
            [row.fields for row in read_rows(path)] if exists(path) else []
            for path in (folder.metrics(Stage(number, name)) for name in ("challenger", "solver"))
        )
        pool = list(map(PoolRow.from_row, read_rows(folder.pool(number)))) if "pool" in stages else []
        floor = stages.get("pairs", {}).get("floor", config.filter.chosen_min_chars)
        sieve = Sieve(pool, dataclasses.replace(config.filter, chosen_min_chars=floor))
        fates = list(_fates(pool, sieve, pairs_needed(config.dpo) or len(pool) if "solver" in stages else 0))
        later = folder.evaluation_summary(number), folder.watched(number), summary_in(folder.calibration(number))
        return cls(number, stages, grpo, dpo, pool, sieve.window, fates, sieve.counts()["families"], *later)


@dataclass(frozen=True)
class RunRecord:
    name: str
    config: Config
    rounds: Sequence[RoundRecord]
    planned_rounds: int
    base_evaluation: Json | None
    ledger: Sequence[Entry]
    spent: Spent
    base_watch: Json | None
    stopped: Json | None
    sweep: Json | None

    @classmethod
    def read(cls, name: str, folder: RunFolder) -> "RunRecord":
        config = folder.recorded_config()
        rounds = [RoundRecord.read(folder, number, config) for number in folder.rounds()]
        planned = config.rounds.num_rounds if folder.manifest()["inputs"]["command"] == "run" else 1
        # An older run has only its stages' seconds, and the command `eval` adds only to the ledger.
        ledger, spent = folder.ledger.entries(), Spent.by(folder)
        in_stages = sum(marker["seconds"] for each in rounds for marker in each.stages.values())
        in_the_ledger = sum(sum(entry.seconds.values()) for entry in ledger)
        spent = spent._replace(hours=max(spent.hours, in_stages / 3600, in_the_ledger / 3600))
        later = folder.watched(0), folder.stopped(), summary_in(folder.sweep)
        return cls(name, config, rounds, planned, folder.evaluation_summary(0), ledger, spent, *later)

    @property
    def finished_rounds(self) -> int:
        return sum("solver" in each.stages for each in self.rounds)


def _fates(pool: Sequence[PoolRow], sieve: Sieve, wanted: int) -> Iterator[str]:
    for fate in map(sieve.fate, pool):
        yield TRAINED if fate == KEPT and (wanted := wanted - 1) >= 0 else fate
