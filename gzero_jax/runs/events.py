"""Metrics as TensorBoard event files.

A bucket cannot append, and TensorBoard stops following a file that is replaced. So new numbers go into a new file.
"""

import contextlib
import io
import re
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import errors
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New
from tensorboard.summary.writer.record_writer import RecordWriter

from gzero_jax.io.files import children, reading_bytes
from gzero_jax.io.shared_path import SharedPath

_NAME = "events.out.tfevents.gzero"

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
    content = io.BytesIO()
    records = RecordWriter(content)
    records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
    for (step, tag, value), when in times.items():
        event = Event(wall_time=when, step=step, summary={"value": [{"tag": tag, "simple_value": value}]})
        records.write(event.SerializeToString())
    return content.getvalue()


def _read_events(folder: Path) -> tuple[list[str], dict[_Point, float]]:
    """The names of our event files, and the time of each point in them."""
    paths = [path for path in children(folder) if path.name.startswith(_NAME)]
    events = (event for path in paths for event in _events_in(path))
    times = {(event.step, v.tag, v.simple_value): event.wall_time for event in events for v in event.summary.value}
    return [path.name for path in paths], times


def _events_in(path: Path) -> Iterator[Event]:
    """A file's events, up to any damage. What that cost is written again."""
    with reading_bytes(path) as file, tempfile.NamedTemporaryFile(buffering=0) as local:  # It may be in a bucket.
        local.write(file.read())
        records = PyRecordReader_New(local.name)  # The loader above it would import TensorFlow, as Colab has it.
        with contextlib.suppress(errors.OutOfRangeError, errors.DataLossError):
            while True:
                records.GetNext()
                yield Event.FromString(records.record())


def numbers_in(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        tag = prefix + re.sub(r"[^-/\w.]", "_", name)  # Stored tags have no other characters.
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{tag}/")
        elif isinstance(value, int | float) and not isinstance(value, bool):
            yield tag, value
