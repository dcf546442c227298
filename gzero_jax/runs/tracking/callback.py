"""What follows a run without changing it: its status file, and Weights & Biases."""

from collections.abc import Callable

from gzero_jax.method.trainer import Metrics
from gzero_jax.runs.folder import StageFolder


class Callback:
    """Each method does nothing, unless a subclass has a use for it."""

    def on_stage_begin(self, stage: StageFolder, seconds_spent: Callable[[], float]) -> None:
        """`seconds_spent` gives the stage's seconds over all tries, without compilation."""

    def on_work(self) -> None:
        """Follows each piece of work on the device. Hosts call it at different points, so it must wait for none."""

    def on_step(self, stage: StageFolder, metrics: Metrics) -> None:
        pass

    def on_round_end(self, number: int) -> None:
        """Follows a round's monitoring and evaluation. Round 0 is the base model."""
