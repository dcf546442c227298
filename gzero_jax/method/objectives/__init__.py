"""Phase 3: the objectives that can train the Solver, one in each file."""

from collections.abc import Sequence
from typing import Protocol

from gzero_jax.method.context import RoundContext
from gzero_jax.method.records import Pair
from gzero_jax.method.trainer import Trainer


class Objective(Protocol):
    @property
    def pairs_needed(self) -> int | None:
        """How many of a round's pairs it reads at most, or None for all. Phase 2 samples no more."""

    def trainer(self, context: RoundContext, pairs: Sequence[Pair]) -> Trainer: ...
