"""What a run folder holds so far. Nothing is locked or changed, so the run may be going on."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gzero_jax.analysis.report.answers import AnswerList, answer_lists
from gzero_jax.analysis.report.entries import ListedEntries, outcomes
from gzero_jax.method.objectives import objective_of
from gzero_jax.method.pool.filter import PairFilter
from gzero_jax.runs.accounting.budget import Spent
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.collapse import RunResult, result_of
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import GRPO, POOL, SOLVER

Json = Mapping[str, Any]


class EntrySizes(NamedTuple):
    """What the charts need of a pool's entry. A large pool's texts would not fit in memory."""

    delta: float | None
    unhinted_chars: int | None
    hinted_chars: int | None


@dataclass(frozen=True)
class RoundRecord:
    number: int
    stages: Mapping[str, Json]
    """The records of the finished stages."""
    grpo: Sequence[Json]
    solver: Sequence[Json]
    pool: Sequence[EntrySizes]
    window: Sequence[float] | None
    listed: Sequence[str]
    """The entries that the page lists, each as JSON."""
    families: Mapping[str, Json]
    evaluation: Json | None
    watch: Json | None
    calibration: Json | None

    @property
    def deltas(self) -> list[float]:
        return [entry.delta for entry in self.pool if entry.delta is not None]

    @classmethod
    def read(cls, folder: RunFolder, number: int, listed: ListedEntries) -> "RoundRecord":
        stages = folder.records(number)
        stream = functools.partial(folder.stream_pool, number) if POOL.name in stages else tuple
        config = folder.filter_config(number)
        pair_filter = PairFilter(stream(), config)
        needed = objective_of(folder.config).pairs_needed or math.inf
        pool = []
        for index, (entry, outcome) in enumerate(
            outcomes(stream(), pair_filter, config, needed, SOLVER.name in stages)
        ):
            hinted_chars = None if entry.a_assisted is None else len(entry.a_assisted)
            pool.append(EntrySizes(entry.delta, None if entry.delta is None else len(entry.a_hard), hinted_chars))
            listed.offer(index, entry, outcome)
        return cls(
            number=number,
            stages=stages,
            grpo=[row.fields for row in folder.stage(number, GRPO).metrics.read_rows()],
            solver=[row.fields for row in folder.stage(number, SOLVER).metrics.read_rows()],
            pool=pool,
            window=pair_filter.window,
            listed=listed.in_pool_order(),
            families=pair_filter.counts()["families"],
            evaluation=folder.evaluation_summary(number),
            watch=folder.watch_record(number),
            calibration=(folder.calibration(number) / "summary.json").read_object(),
        )


@dataclass(frozen=True)
class RunRecord:
    name: str
    model_name: str
    rounds: Sequence[RoundRecord]
    planned_rounds: int
    base_evaluation: Json | None
    ledger: Sequence[LedgerEntry]
    spent: Spent
    base_watch: Json | None
    stopped: Json | None
    result: RunResult
    sweep: Json | None
    control: str | None
    answers: Sequence[AnswerList]

    @classmethod
    def read(cls, name: str, folder: RunFolder, most_bytes: int) -> "RunRecord":
        """Reads a run, whose listed entries may take `most_bytes`."""
        folder = folder.as_recorded()
        numbers = folder.rounds()
        rounds = [RoundRecord.read(folder, n, ListedEntries(name, n, most_bytes // len(numbers))) for n in numbers]
        result = result_of(folder)
        ledger = folder.ledger.entries()
        spent = Spent.by(folder.path)
        # The command `eval` adds only to the ledger.
        in_the_ledger = sum(sum(entry.seconds.values()) for entry in ledger)
        return cls(
            name=name,
            model_name=folder.config.model.model_name,
            rounds=rounds,
            planned_rounds=folder.planned_rounds(),
            base_evaluation=folder.evaluation_summary(0),
            ledger=ledger,
            spent=spent._replace(hours=max(spent.hours, in_the_ledger / 3600)),
            base_watch=folder.watch_record(0),
            stopped=folder.stop_record(),
            result=result,
            sweep=(folder.sweep / "summary.json").read_object(),
            control=folder.control(),
            answers=answer_lists(folder, [n for n in numbers if n <= (result.round or n)]),
        )

    @property
    def finished_rounds(self) -> int:
        return sum(SOLVER.name in each.stages for each in self.rounds)
