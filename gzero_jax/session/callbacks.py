"""The callbacks that a command gives each of its runs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from gzero_jax.io.progress import Progress
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.tracking.callback import Callback
from gzero_jax.runs.tracking.time_left import TimeLeft, assumed_tokens
from gzero_jax.runs.tracking.weights_and_biases import WeightsAndBiases

CallbacksOf = Callable[[RunFolder, Progress, bool], contextlib.AbstractContextManager[Sequence[Callback]]]
"""Opens a run's callbacks. The last argument says whether some of its work is about to be redone."""


@contextlib.contextmanager
def no_callbacks(folder: RunFolder, progress: Progress, redoes: bool) -> Iterator[Sequence[Callback]]:
    yield ()


@contextlib.contextmanager
def tracking(folder: RunFolder, progress: Progress, redoes: bool) -> Iterator[Sequence[Callback]]:
    if not folder.config.run.wandb_project:
        yield ()
        return
    tracker = WeightsAndBiases(folder, starts_anew=redoes)
    with tracker.connected():
        yield (tracker,)


@contextlib.contextmanager
def tracking_and_timing(folder: RunFolder, progress: Progress, redoes: bool) -> Iterator[Sequence[Callback]]:
    time_left = TimeLeft(assumed_tokens(folder.config), folder.config.rounds.num_rounds, progress)
    progress.estimates.append(time_left.seconds)
    with tracking(folder, progress, redoes) as trackers:
        yield (time_left, *trackers)
