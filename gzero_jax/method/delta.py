"""δ: how far a hint moves the Solver's log-probability of the answer that it gave without one."""

from dataclasses import dataclass

import numpy as np

from gzero_jax.policy import LogProbs


@dataclass(frozen=True)
class Shift:
    logp_q: float
    """mean_t log p(a_t | q, a_<t)"""
    logp_qh: float
    """mean_t log p(a_t | q, h, a_<t)"""

    @classmethod
    def between(cls, unhinted: LogProbs, hinted: LogProbs) -> "Shift":
        return cls(float(unhinted.mean(dtype=np.float64)), float(hinted.mean(dtype=np.float64)))

    @property
    def delta(self) -> float:
        return self.logp_q - self.logp_qh
