"""What GRPO and the Solver's objectives have in common."""

from typing import Protocol

Metrics = dict[str, float]


class Trainer(Protocol):
    """A phase of training: `prepare`, and then `step` for each index up to `num_steps`."""

    num_steps: int

    def prepare(self) -> None:
        """Does all that needs the weights as they are before the first step."""

    def step(self, index: int) -> Metrics: ...
