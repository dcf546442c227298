"""A stage's work, as lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gzero_jax.policy import Role
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.accounting.usage import Batch
from gzero_jax.runs.stages import DPO, GRPO, PAIRS, POOL


@dataclass(frozen=True)
class AssumedBatch(Batch):
    hit_rates: float | np.ndarray = 0.0
    """The share of each answer's tokens that a draft would have right."""


class StageWork(NamedTuple):
    stage: str
    batches: Sequence[Batch]
    times: float = 1
    """How often the stage does its batches, one after the other."""
    repeats: float = 1
    """How many rounds, seeds or arms do the same."""
    passes: float = 1
    """How much of a stage each of those is."""
    round: int = 1
    entry: LedgerEntry | None = None
    """Its entry in the ledger, if it has been done."""

    def has_adapter(self, role: Role) -> bool:
        """Whether the role has been trained by then. The Proposer is taken to be, which costs little if it is not."""
        before_dpo = self.stage in (GRPO.name, POOL.name, PAIRS.name, DPO.name)
        return role is Role.PROPOSER or self.round > before_dpo
