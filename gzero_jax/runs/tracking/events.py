"""Metrics as TensorBoard event files.

A bucket cannot append, and TensorBoard stops following a file that is replaced. So new numbers go into a new file.
"""

import re
import struct
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gzero_jax.io.files import children, reading_bytes
from gzero_jax.io.shared_path import SharedPath

_NAME = "events.out.tfevents.gzero"
_HEADER = struct.Struct("<Q4x")
_CHECKSUM_BYTES = 4

_Point = tuple[int, str, float]
"""A step, a tag, and the value in float32, as the files hold it."""


def update_events(
    folder: SharedPath, steps: Iterable[Mapping[str, Any]], times: Mapping[int, float] | None = None
) -> None:
    """Makes the folder hold every number in each step's metrics. `times` say when steps ended, if not just now."""
    wanted = [
        (step, tag, float(np.float32(value)))
        for step, metrics in enumerate(steps)
        for tag, value in numbers_in(metrics)
    ]
    files, written = folder.read(_read_events)
    # An event cannot be taken back. Where work was redone, the files are replaced by one that keeps the other times.
    outdated = files if written.keys() - set(wanted) else []
    new = wanted if outdated else [point for point in wanted if point not in written]
    if new:
        now = time.time()
        timed = {point: written.get(point) or (times or {}).get(point[0], now) for point in new}
        (folder / f"{_NAME}.{time.time_ns()}").write_bytes(_as_event_file(timed))
    for name in outdated:
        (folder / name).remove()


def _as_event_file(times: Mapping[_Point, float]) -> bytes:
    from tensorboardX import SummaryWriter

    with tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch, max_queue=0) as writer:
            for (step, tag, value), when in times.items():
                writer.add_scalar(tag, value, step, walltime=when)
        (events,) = Path(scratch).iterdir()
        return events.read_bytes()


def _read_events(folder: Path) -> tuple[list[str], dict[_Point, float]]:
    """The names of our event files, and the time of each point in them. TensorBoard's reader takes no bucket."""
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event

    paths = [path for path in children(folder) if path.name.startswith(_NAME)]
    times: dict[_Point, float] = {}
    for path in paths:
        with reading_bytes(path) as file:
            try:
                while header := file.read(_HEADER.size):
                    event = Event.FromString(file.read(_HEADER.unpack(header)[0]))
                    file.read(_CHECKSUM_BYTES)
                    times |= {(event.step, v.tag, v.simple_value): event.wall_time for v in event.summary.value}
            except (struct.error, DecodeError, OverflowError, MemoryError):
                continue  # What a damaged file lacks is written again.
    return [path.name for path in paths], times


def numbers_in(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        tag = prefix + re.sub(r"[^-/\w.]", "_", name)  # The writer allows no other characters.
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{tag}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield tag, value
