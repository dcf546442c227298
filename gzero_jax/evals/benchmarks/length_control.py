"""AlpacaEval's length-controlled win rate: what a logistic fit predicts for answers as long as the baseline's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from gzero_jax.io.rows import Row

_GAMED_WEIGHT = 0.1
_FOLDS = 5
_PENALTIES = np.logspace(4, -4, 10)


@dataclass(frozen=True)
class LengthControl:
    features: np.ndarray
    """The length term, the difficulty, and 1 for the model's own rows. Those come first, and then the gamed ones."""
    wins: np.ndarray
    folds: np.ndarray
    problems: int

    @classmethod
    def of(
        cls, wins: np.ndarray, shorter_by: np.ndarray, difficulty: np.ndarray, gamed: Sequence[Row]
    ) -> "LengthControl":
        deviation = shorter_by.std(ddof=1) if len(wins) > 1 else 0
        own = np.stack([np.tanh(shorter_by / (deviation or np.inf)), difficulty, np.ones(len(wins))], axis=1)
        others = [(np.tanh(row.number("std_delta_len")), row.number("instruction_difficulty"), 0) for row in gamed]
        all_wins = np.array([*(row.number("preference") for row in gamed), *wins])
        # The official fit lists the gamed rows first, and deals its folds by position.
        folds = np.roll(np.arange(len(all_wins)) % _FOLDS, -len(gamed))
        return cls(np.vstack([own, *others]), np.roll(all_wins, -len(gamed)), folds, len(wins))

    def win_rates(self, resamples: np.ndarray) -> tuple[float, np.ndarray]:
        """The win rate, and its value for each resample of problem weights. The penalty is chosen once."""
        weights = np.where(np.arange(len(self.wins)) < self.problems, 1, _GAMED_WEIGHT)
        penalty = min(_PENALTIES, key=lambda penalty: self._held_out_loss(weights, penalty))
        fitted = self._fit(weights, penalty, np.zeros(3))

        def win_rate(own: np.ndarray) -> float:
            _, slope, intercept = self._fit(np.concatenate([own, weights[self.problems :]]), penalty, fitted)
            return np.average(special.expit(slope * self.features[: self.problems, 1] + intercept), weights=own)

        return win_rate(weights[: self.problems]), np.array(list(map(win_rate, resamples)))

    def _held_out_loss(self, weights: np.ndarray, penalty: float) -> float:
        return sum(
            self._loss(self._fit(weights * ~held, penalty, np.zeros(3)), weights * held)[0]
            for held in (self.folds == fold for fold in range(_FOLDS))
        )

    def _loss(self, coefficients: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = self.features @ coefficients
        loss = weights @ (np.logaddexp(0, logits) - self.wins * logits)
        return loss, (weights * (special.expit(logits) - self.wins)) @ self.features

    def _fit(self, weights: np.ndarray, penalty: float, start: np.ndarray) -> np.ndarray:
        """Fits the coefficients. Splitting each into a positive and a negative part makes the L1 penalty smooth."""

        def objective(parts: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self._loss(parts[:3] - parts[3:], weights)
            return loss + penalty * parts.sum(), np.concatenate([gradient, -gradient]) + penalty

        split = np.concatenate([start, -start]).clip(0)
        parts = optimize.minimize(objective, split, jac=True, method="L-BFGS-B", bounds=[(0, None)] * 6).x
        return parts[:3] - parts[3:]
