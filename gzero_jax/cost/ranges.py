"""Hours or dollars, with their range and whether they were measured."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Range:
    value: float
    low: float
    high: float
    measured: bool

    @classmethod
    def exactly(cls, value: float) -> "Range":
        return cls(value, value, value, measured=True)

    @classmethod
    def within(cls, value: float, factor: float) -> "Range":
        return cls(value, value / factor, value * factor, measured=False)

    @classmethod
    def total(cls, amounts: Iterable["Range"]) -> "Range":
        """The sum of several ranges. One model's errors all go the same way, so their ends simply add up."""
        parts = list(amounts)
        value, low, high = (sum(getattr(part, end) for part in parts) for end in ("value", "low", "high"))
        return cls(value, low, high, all(part.measured for part in parts))

    def times(self, low: float, high: float | None = None) -> "Range":
        high = low if high is None else high
        return Range(self.value * (low + high) / 2, self.low * low, self.high * high, self.measured)

    def as_json(self) -> dict[str, Any]:
        basis = "measured" if self.measured else "estimated"
        return {"value": self.value, "low": self.low, "high": self.high, "basis": basis}
