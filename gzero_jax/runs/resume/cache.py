"""The samples and scores of an unfinished stage, in numbered files that are written once."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gzero_jax.errors import BadFile
from gzero_jax.hardware.machine import Machine
from gzero_jax.io.files import children, read_object
from gzero_jax.io.progress import say
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.policy import Request, Sample
from gzero_jax.runs.accounting.stopwatch import Stopwatch
from gzero_jax.upgrade.records import upgrade_work


class ResultCache:
    def __init__(
        self, folder: SharedPath, flags: Mapping[str, str], save_seconds: float, machine: Machine, stopwatch: Stopwatch
    ) -> None:
        """Loads what earlier tries saved. `flags` are those on which the results depend, beyond their keys."""
        self._folder = folder
        self._flags = flags
        self._save_seconds = save_seconds
        self.loaded: dict[str, Any] = {}
        """The results of earlier tries."""
        self._unsaved: dict[str, Any] = {}
        self.machine: Machine | None = machine
        """The machine that the stage runs on, or None if an earlier try ran on another."""
        self.stopwatch = stopwatch
        """The stage's seconds, over all tries."""
        self._files = 0
        folder.read(self._load)
        self._saved_at = time.monotonic()

    @property
    def resumed(self) -> bool:
        return self._files > 0

    def add(self, results: Mapping[str, Any]) -> None:
        """Adds results, which are saved together or not at all."""
        self._unsaved |= results
        self.save_if_due()

    def add_sample(self, request: Request, sample: Sample) -> None:
        self.add_samples({request: sample})

    def add_samples(self, samples: Mapping[Request, Sample]) -> None:
        self.add({_key(request, each.finish_reason == "abort"): each.as_json() for request, each in samples.items()})

    def sample_for(self, request: Request) -> Sample | None:
        """What an earlier try saved for the request."""
        if not self.loaded:
            return None
        saved = self.loaded.get(_key(request, aborted=False)) or self.loaded.get(_key(request, aborted=True))
        return Sample.from_json(saved) if saved else None

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= self._save_seconds:
            self.save()

    def save(self, even_if_empty: bool = False) -> None:
        if not self._unsaved and not even_if_empty:
            return
        if not self._files:
            (self._folder / "flags.json").write_json(self._flags)
        seconds = self.stopwatch.read()
        machine = vars(self.machine) if self.machine else None
        content = {
            "seconds": sum(seconds.values()),
            "activities": seconds,
            "decode_steps": self.stopwatch.decode_steps,
            "machine": machine,
            "results": self._unsaved,
        }
        (self._folder / f"work_{self._files + 1:06}.json").write_rows([content])
        self._files += 1
        self._unsaved = {}
        self._saved_at = time.monotonic()

    def discard(self) -> None:
        self._folder.remove(and_empty_parent=True)

    def _load(self, folder: Path) -> None:
        earlier_seconds: dict[str, float] = {}
        earlier_steps = 0
        for path in children(folder):
            if path.match("work_??????.json"):
                self._files = int(path.stem.removeprefix("work_"))
                try:
                    content = upgrade_work(read_object(path))
                    self.loaded |= content["results"]
                    earlier_seconds = content["activities"]
                    earlier_steps = content["decode_steps"] or 0
                    if self.machine and content["machine"] != vars(self.machine):
                        self.machine = None
                except (BadFile, KeyError):
                    say(f"Note: {path} is damaged, so the work in it is done again.")
        self.stopwatch.add(earlier_seconds, earlier_steps)


def _key(request: Request, aborted: bool) -> str:
    """An aborted sample serves only a request with the same limit."""
    return f"{request.digest()}>{request.max_chars}" if aborted else request.digest()
