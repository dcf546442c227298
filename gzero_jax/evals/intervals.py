"""95% intervals, resampled by problem.

Each resample gives the problems random weights (the Bayesian bootstrap). That alone is too sure of itself when few
problems are ever solved, and has no width when none is. So each resample also weighs one unseen problem: it is
failed for the interval's lower end, and solved for its upper end. On right-or-wrong scores this is exactly the
Clopper-Pearson interval.

Scores that lie between right and wrong show their own spread. They get Student's t interval instead, as resampled
values too, so that both kinds can be paired, averaged and kept alike.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from scipy import special

RESAMPLES = 2000
_FEWEST_FOR_A_SPREAD = 5


@dataclass(frozen=True)
class BootstrapEstimate:
    """An estimate in [-1, 1], with its resampled values for each end of its interval."""

    value: float
    lows: np.ndarray
    highs: np.ndarray

    @classmethod
    def mean(cls, estimates: Sequence["BootstrapEstimate"]) -> "BootstrapEstimate":
        value, lows, highs = (np.mean([vars(each)[part] for each in estimates], axis=0) for part in vars(estimates[0]))
        return cls(float(value), lows, highs)

    def change_from(self, other: "BootstrapEstimate") -> "BootstrapEstimate":
        """The paired change between two scores' levels."""
        seen, unseen = self.lows - other.lows, np.maximum(self.highs - self.lows, other.highs - other.lows)
        return BootstrapEstimate(self.value - other.value, seen - unseen, seen + unseen)

    def minus(self, other: "BootstrapEstimate") -> "BootstrapEstimate":
        """The paired difference between two changes from one base. It weighs the unseen problem once."""
        seen = (self.lows + self.highs - other.lows - other.highs) / 2
        unseen = np.maximum(self.highs - self.lows, other.highs - other.lows) / 2
        return BootstrapEstimate(self.value - other.value, seen - unseen, seen + unseen)

    def over(self, other: "BootstrapEstimate") -> "BootstrapEstimate":
        """The ratio of two changes from one base. The other has to be a gain."""
        seen = np.maximum((other.lows + other.highs) / 2, np.finfo(np.float32).eps)
        return BootstrapEstimate(self.value / other.value, self.lows / seen, self.highs / seen)

    @property
    def interval(self) -> tuple[float, float]:
        low = np.quantile(self.lows, 0.025)
        high = np.quantile(self.highs, 0.975)
        return min(float(low), self.value), max(float(high), self.value)


@dataclass(frozen=True)
class Score:
    """A share in [0, 1], and its value in each resample."""

    value: float
    resampled: np.ndarray
    unseen: np.ndarray
    """The unseen problem's share of each resample."""

    def level(self) -> BootstrapEstimate:
        seen = (1 - self.unseen) * self.resampled
        return BootstrapEstimate(self.value, seen, seen + self.unseen)

    def change_from(self, base: "Score") -> BootstrapEstimate:
        """The paired change from another score, which was resampled with the same weights."""
        return self.level().change_from(base.level())


class Bootstrap:
    """A task's resampling weights. They depend only on its name and size, so every model gets the same."""

    def __init__(self, task: str, problems: int) -> None:
        weights = np.random.default_rng(zlib.crc32(ascii(task).encode())).exponential(size=(RESAMPLES, problems + 1))
        self.weights = weights[:, 1:]
        self._unseen = weights[:, 0]

    def share(self, won: npt.ArrayLike, out_of: npt.ArrayLike) -> Score:
        """Σ won / Σ out_of over the problems. One with nothing to win does not count."""
        won = np.asarray(won, float)
        out_of = np.asarray(out_of, float)
        return self.score(won.sum() / out_of.sum(), self.weights @ won / (self.weights @ out_of), out_of > 0)

    def mean(self, won: npt.ArrayLike, out_of: npt.ArrayLike) -> Score:
        """`share`, for scores that are not just right or wrong."""
        won, out_of = np.asarray(won, float), np.asarray(out_of, float)
        count = np.count_nonzero(out_of)
        if count < _FEWEST_FOR_A_SPREAD:
            return self.share(won, out_of)
        value = won.sum() / out_of.sum()
        errors = (won - value * out_of) / out_of.sum() * np.sqrt(count / (count - 1))
        # The weights are exponential. Normal ones, over the root of a chi-square, give a t distribution.
        normal = special.ndtri(np.exp(-self.weights))
        chi_square = special.chdtri(count - 1, np.exp(-self._unseen)) / (count - 1)
        return Score(float(value), value + normal @ errors / np.sqrt(chi_square), np.zeros(RESAMPLES))

    def score(self, value: float, resampled: np.ndarray, counted: np.ndarray) -> Score:
        return Score(float(value), resampled, self._unseen / (self._unseen + self.weights @ counted))
