"""Metrics as TensorBoard event files. Like every other record, a file is written whole."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gzero_jax.io.shared_path import SharedPath


def write_events(folder: SharedPath, steps: Iterable[Mapping[str, Any]]) -> None:
    """Writes every number in each step's metrics, at any depth."""
    from tensorboardX import SummaryWriter

    # A bucket cannot append, so the file is made on the side and then copied whole.
    with tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch, max_queue=0) as writer:
            for step, metrics in enumerate(steps):
                for tag, value in _numbers(metrics):
                    writer.add_scalar(tag, value, step)
        (events,) = Path(scratch).iterdir()
        (folder / "events.out.tfevents.gzero").write_bytes(events.read_bytes())


def _numbers(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield f"{prefix}{name}", value
