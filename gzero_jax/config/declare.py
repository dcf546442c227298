"""A flag is a field of a frozen dataclass, declared once with its type, default, range and help."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, TypeVar

from gzero_jax.errors import UserError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Spec:
    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    choices: tuple[str, ...] = ()
    largest_count: float = math.inf
    """A bound on a whole number that only a slip would pass, and so is left out of the help."""

    @property
    def allowed(self) -> str:
        """The legal values in words, or nothing where every value is legal."""
        if self.choices:
            return "one of " + ", ".join(self.choices)
        bounds = {"at least": self.at_least, "above": self.above, "at most": self.at_most}
        return " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)

    def admits(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return all(self.admits(item) for item in value)
        return (
            (not self.choices or value in self.choices)
            and (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
        )


def flag(default: T, help: str, **legal: Any) -> T:
    """Declares a flag. Its type is the type of its default; `legal` holds the limits of a `Spec`."""
    return dataclasses.field(default=default, metadata={"spec": Spec(help, **legal)})


def declared(group: Any) -> Iterator[tuple[str, Any, Spec]]:
    """The name, value and spec of each flag in a group."""
    for field in dataclasses.fields(group):
        yield field.name, getattr(group, field.name), field.metadata["spec"]


def spell(value: Any) -> str:
    """A flag's value as the command line takes it."""
    if isinstance(value, tuple):
        return ",".join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def check_ranges(group: Any) -> None:
    for name, value, spec in declared(group):
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"--{name} must be a finite number, not {value}.")
        if type(value) is int and value > spec.largest_count:
            raise UserError(f"--{name} must be at most {spec.largest_count:,}, not {value}.")
        if not spec.admits(value):
            raise UserError(f"--{name} must be {spec.allowed}, not {spell(value)!r}.")
