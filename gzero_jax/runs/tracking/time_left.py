"""The time that a run has left, from its own pace.

A stage takes what it took in the last round. One that has never run is sized by its assumed tokens.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from gzero_jax.config import Config
from gzero_jax.hardware.prices import Prices
from gzero_jax.io.progress import STEP, Progress, TokenKind
from gzero_jax.method.material import Material
from gzero_jax.runs.accounting.expected import ExpectedBatch, ExpectedRound
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.folder import StageFolder
from gzero_jax.runs.stages import EVAL, STAGES, WATCH
from gzero_jax.runs.tracking.callback import Callback

# A token's time against that of a sampled one: a backward pass costs two forward ones, and decoding reads far more.
_WEIGHTS: Mapping[TokenKind, float] = {"sampled": 1.0, "prefilled": 0.25, "scored": 0.25, "trained": 0.75}
# A stage starts with prompts, whose pace says little.
_FIRST_SHARE = 0.1


def assumed_tokens(config: Config, material: Material | None = None) -> dict[str, float]:
    """The weighted tokens of each stage that a round has."""
    tokens = dict[str, float]()
    for work in ExpectedRound(config, Prices.load(config.cost.prices).assumed, material).all_stages():
        tokens[work.stage] = tokens.get(work.stage, 0) + work.times * sum(map(_weighted_tokens, work.batches))
    return tokens


class Pace:
    """What each stage of a run should take, by the stages that it has finished."""

    def __init__(self, tokens: Mapping[str, float], entries: Iterable[LedgerEntry]) -> None:
        self._tokens = tokens
        self._seconds = defaultdict[tuple[int, str], float](float)
        for entry in entries:
            if entry.stage in tokens:
                self._seconds[entry.round, entry.stage] += sum(entry.seconds.values()) - entry.seconds["compiling"]
        # Probes and evaluations are partly sampled in the time of other stages, so they would seem too quick.
        timed = [(seconds, tokens[stage]) for (_, stage), seconds in self._seconds.items() if stage in STAGES]
        seconds, counted = np.sum([(0, 0), *timed], axis=0)
        self.seconds_per_token: float | None = float(seconds / counted) if counted else None

    def unfinished(self, first_round: int, rounds: int) -> Counter[str]:
        """How often each stage is left from this round on, with the measurement of the round before it."""
        firsts = {stage: first_round - (stage in (WATCH.name, EVAL.name)) for stage in self._tokens}
        planned = Counter({stage: rounds - first + 1 for stage, first in firsts.items()})
        return planned - Counter(stage for number, stage in self._seconds if firsts[stage] <= number <= rounds)

    def seconds_for(self, stages: Counter[str], seconds_per_token: float) -> float:
        latest = {stage: seconds for (_, stage), seconds in sorted(self._seconds.items())}
        return sum(n * latest.get(stage, self._tokens.get(stage, 0) * seconds_per_token) for stage, n in stages.items())


class TimeLeft(Callback):
    def __init__(self, tokens: Mapping[str, float], rounds: int, progress: Progress) -> None:
        self._tokens = tokens
        self._rounds = rounds
        self._progress = progress
        self._started: float | None = None
        self._pace = Pace(tokens, ())
        self._current = Counter[str]()
        self._later = self._pace.unfinished(1, rounds)
        self._seconds_spent: Callable[[], float] = lambda: 0.0

    def on_stage_begin(self, stage: StageFolder, seconds_spent: Callable[[], float]) -> None:
        self._started = self._started or self._progress.working_seconds()
        self._pace = Pace(self._tokens, stage.run.ledger.entries())
        self._current = Counter([stage.stage.name])
        self._later = self._pace.unfinished(max(1, stage.round), self._rounds) - self._current
        self._seconds_spent = seconds_spent

    def on_round_end(self, number: int) -> None:
        if number == self._rounds:
            self._current = self._later = Counter[str]()

    def seconds(self) -> float | None:
        """None until there is a pace to go by."""
        per_token = self._pace.seconds_per_token
        if per_token is None:
            so_far = sum(_WEIGHTS[kind] * count for kind, count in self._progress.tokens.items())
            is_early = so_far <= _FIRST_SHARE * sum(self._tokens.get(stage, 0) for stage in self._current)
            if is_early or self._started is None:
                return None
            per_token = (self._progress.working_seconds() - self._started) / so_far
        in_this_stage = self._pace.seconds_for(self._current, per_token) - self._seconds_spent()
        task = self._progress.outermost
        if task and (left := task.seconds_left()) is not None and len(self._progress.estimates) == 1:
            # A training stage's steps are all of it. Any other task is only a part of its stage.
            in_this_stage = left if task.name == STEP else max(left, in_this_stage)
        return max(0.0, in_this_stage) + self._pace.seconds_for(self._later, per_token)


def _weighted_tokens(batch: ExpectedBatch) -> float:
    answers = _WEIGHTS[batch.kind] * min(batch.mean_length, batch.limit)
    prompts = _WEIGHTS["prefilled" if batch.kind == "sampled" else batch.kind] * batch.prompt / batch.answers_per_prompt
    return batch.answers * (prompts + answers)
