"""Phase 3: the objectives that can train the Solver, one in each file."""

from typing import Protocol

from gzero_jax.config import Config
from gzero_jax.method.context import RoundContext
from gzero_jax.method.objectives.distill import Distill
from gzero_jax.method.objectives.dpo import Dpo
from gzero_jax.method.pool.filter import Selection
from gzero_jax.method.trainer import Trainer


class Objective(Protocol):
    @property
    def pairs_needed(self) -> int | None:
        """How many of a round's pairs it reads at most, or None for all. Phase 2 samples no more."""

    def trainer(self, context: RoundContext, selection: Selection) -> Trainer: ...


def objective_of(config: Config) -> Objective:
    """The one that `--objective` names."""
    return Distill(config.distill, config.pool.control) if config.rounds.objective == "distill" else Dpo(config.dpo)
