"""A run folder: where everything lies, which model it belongs to, and the flags that each stage was made from."""

import dataclasses
import importlib.metadata
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gzero_jax import __version__
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.files import as_path, check_writable, children, exists, read_object, remove, write_json, write_text
from gzero_jax.flags import files as flag_files
from gzero_jax.flags.declare import spell
from gzero_jax.flags.parse import parse
from gzero_jax.hosts import Hosts
from gzero_jax.policy import Role
from gzero_jax.progress import say
from gzero_jax.runs.ledger import Ledger

FORMAT_VERSION = 1

# The config groups that each stage reads. Later stages depend on earlier ones through what those wrote.
# The engine's flags are in none of them: a run may move to other hardware.
STAGE_GROUPS = {
    "challenger": ("model", "lora", "proposals", "answers", "grpo"),
    "pool": ("model", "lora", "proposals", "answers", "pool"),
    "pairs": ("pool", "filter"),
    "solver": ("model", "lora", "dpo"),
}
_OUTPUTS = {
    "challenger": ("challenger", "checkpoints/challenger"),
    "pool": ("raw_pool.jsonl",),
    "pairs": ("dpo_data.jsonl",),
    "solver": ("unfinished/watch", "unfinished/eval", "eval", "solver", "checkpoints/solver"),
}
# These name files, which may move. Their contents are compared instead.
_PATH_FLAGS = ("model_name", "adapter", "challenger_prompt_file")
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "tokenizers", "numpy", "sacrebleu")


class Stage(NamedTuple):
    round: int
    name: str

    def __str__(self) -> str:
        return f"round {self.round} {self.name}" if self.round else f"base {self.name}"


@dataclass(frozen=True)
class RunFolder:
    """Its reads are this host's own. Where others may be writing, callers put them inside `hosts.read`."""

    path: Path
    config: Config
    hosts: Hosts

    @classmethod
    def open(cls, config: Config, hosts: Hosts) -> "RunFolder":
        """For a command that trains. Changes nothing."""
        folder = cls(config.storage.folder, config, hosts)
        check_writable(folder.path / "run.json")
        if hosts.read(lambda: not folder.manifest() and folder.rounds()):
            raise UserError(f"{folder.path} holds rounds that this program did not write. Choose another --tag.")
        return folder

    @classmethod
    def existing(cls, config: Config, hosts: Hosts) -> "RunFolder":
        """For a command that reads a run. The model's flags are the run's own, unless they name a moved file."""
        folder = cls(config.storage.folder, config, hosts)
        if not folder.manifest():
            raise UserError(f"There is no run in {folder.path}. Name one with --storage_path and --tag.")
        recorded = folder.recorded_config()
        moved = {name: getattr(config.model, name) for name in ("model_name", "adapter")}
        moved = {name: value for name, value in moved.items() if value != getattr(Config().model, name)}
        model = dataclasses.replace(recorded.model, **moved)
        return cls(folder.path, dataclasses.replace(config, model=model, lora=recorded.lora), hosts)

    @classmethod
    def named(cls, name: str, flag_name: str, config: Config, hosts: Hosts, or_check: bool = False) -> "RunFolder":
        """Another run than the command's own: by its tag, or by its folder. Else, if asked, the check under it."""
        places = [as_path(name)] if "://" in name else [as_path(config.storage.storage_path) / name, as_path(name)]
        for folder in (cls(place, config, hosts) for place in places):
            if folder.manifest():
                return folder
            if or_check and folder.check.manifest():
                return folder.check
        raise UserError(f"{flag_name}: there is no run in {places[0]}. Name a tag, or a run's folder.")

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.path / "ledger.json")

    @property
    def check(self) -> "RunFolder":
        """A folder of its own, so that a check and a run can share a tag."""
        return dataclasses.replace(self, path=self.path / "check")

    def recorded_config(self) -> Config:
        """The flags of the latest command that trained."""
        return parse([f"--flagfile={self.path / 'config.flags'}"])[0]

    def manifest(self) -> dict[str, Any]:
        if not exists(path := self.path / "run.json"):
            return {}
        manifest = _read_record(path, "Restore it from a copy, or choose another --tag.")
        if manifest.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {manifest.get('format_version')}, and this program reads "
                f"version {FORMAT_VERSION}. Upgrade gzero-jax."
            )
        return manifest

    def pinned_commit(self) -> str | None:
        """The hub revision that the run began on. It goes on with that one, even if the hub has moved."""
        model = self.manifest().get("model", {})
        return model.get("commit") if model.get("name") == self.config.model.model_name else None

    def check_inputs(self, inputs: Mapping[str, str]) -> None:
        """Refuses to go on from work that was done by another command, or from other files."""
        recorded = self.manifest().get("inputs", {}) if self.records() or children(self.round(0)) else {}
        for name, now in inputs.items():
            if recorded.get(name, now) != now:
                raise UserError(f"The run in {self.path} was made with another {name}. Restore it, or change --tag.")

    def begin(self, model: Mapping[str, Any], inputs: Mapping[str, str], engine: Mapping[str, Any]) -> None:
        libraries = {"gzero-jax": __version__} | {name: importlib.metadata.version(name) for name in _LIBRARIES}
        manifest = {
            "format_version": FORMAT_VERSION,
            "model": model,
            "inputs": inputs,
            "libraries": libraries,
            "engine": engine,
        }
        # Read back as a flag file, it must neither wait for other hosts nor throw work away.
        lasting = dataclasses.replace(self.config.with_flags(redo=False), hosts=Config().hosts)
        self.hosts.write(write_json, self.path / "run.json", manifest)
        self.hosts.write(write_text, self.path / "config.flags", flag_files.render(lasting.groups().values()))

    def round(self, number: int) -> Path:
        """Round 0 is the base model, which is only evaluated."""
        return self.path / (f"round_{number}" if number else "base")

    def rounds(self) -> list[int]:
        return sorted(int(m[1]) for path in children(self.path) if (m := re.fullmatch(r"round_(\d+)", path.name)))

    def choose_round(self, number: int) -> int:
        """`--round`, where 0 asks for the result: the last finished one, unless the run stopped itself."""
        finished = [each for each in self.rounds() if self.finished(Stage(each, "solver"))]
        if not finished:
            raise UserError(f"The run in {self.path} has no finished round yet. Go on with it first.")
        if number and number not in finished:
            raise UserError(f"--round={number}: the finished rounds are {', '.join(map(str, finished))}.")
        if not number and (stopped := self.stopped()):
            say(f"Note: taking round {stopped['result']}. {stopped['reason']}")
            return stopped["result"]
        return number or finished[-1]

    def metrics(self, stage: Stage) -> Path:
        return self.round(stage.round) / stage.name / "metrics.jsonl"

    def pool(self, number: int) -> Path:
        return self.round(number) / "raw_pool.jsonl"

    def evaluation(self, number: int) -> Path:
        return self.round(number) / "eval"

    def evaluation_summary(self, number: int) -> dict[str, Any] | None:
        return summary_in(self.evaluation(number))

    def watch(self, number: int) -> Path:
        return self.path / "watch" / f"round_{number}.json"

    def watched(self, number: int) -> dict[str, Any] | None:
        return (
            _read_record(path, "Delete it to probe that round again.") if exists(path := self.watch(number)) else None
        )

    @property
    def stop_notice(self) -> Path:
        return self.path / "watch" / "stopped.json"

    def stopped(self) -> dict[str, Any] | None:
        """Why the run ended itself, and the round that is its `result`."""
        return _read_record(self.stop_notice, "Delete it.") if exists(self.stop_notice) else None

    def calibration(self, number: int) -> Path:
        return self.path / "calibration" / f"round_{number}"

    @property
    def sweep(self) -> Path:
        return self.path / "sweep"

    def checkpoint(self, stage: Stage) -> Path:
        return self.round(stage.round) / "checkpoints" / stage.name

    def unfinished(self, stage: Stage) -> Path:
        return self.round(stage.round) / "unfinished" / stage.name

    def finished(self, stage: Stage) -> dict[str, Any] | None:
        return _read_record(marker, "Delete it to redo that stage.") if exists(marker := self._marker(stage)) else None

    def finish(self, stage: Stage, record: Mapping[str, Any]) -> None:
        """The marker is written after the stage's files, so a stage that has one is whole."""
        self.hosts.write(write_json, self._marker(stage), {**record, "flags": self.flags(stage)})

    def records(self) -> dict[Stage, dict[str, Any]]:
        """In order, each finished stage's marker, and `{flags}` for each that has saved some work."""
        records = {}
        for stage in (Stage(number, name) for number in self.rounds() for name in STAGE_GROUPS):
            if record := self.finished(stage):
                records[stage] = record
            elif exists(flags := self.unfinished(stage) / "flags.json"):
                records[stage] = {"flags": _read_record(flags, "Delete its folder.")}
        for stage, record in records.items():
            if stage.name in set(Role) or self.finished(stage):
                # A record that lacks a flag was made before the flag was, and so with its default.
                record["flags"] = dataclasses.replace(self, config=Config()).flags(stage) | record["flags"]
        return records

    def discard(self, stage: Stage) -> None:
        outputs = (self.round(stage.round) / name for name in _OUTPUTS[stage.name])
        made_from_it = {
            "pool": [self.calibration(stage.round), *[self.sweep] * (stage.round == 1)],
            "solver": [self.stop_notice, self.watch(stage.round)],
        }
        for path in (self._marker(stage), *made_from_it.get(stage.name, ()), *outputs, self.unfinished(stage)):
            self.hosts.write(remove, path)
        self.hosts.write(
            self.ledger.forget, stage.round, stage.name, *(["watch", "eval"] if stage.name == "solver" else [])
        )

    def flags(self, stage: Stage) -> dict[str, str]:
        config = self.config
        groups = STAGE_GROUPS[stage.name]
        flags = {name: value for group in groups for name, value in vars(getattr(config, group)).items()}
        if stage.name == "pool":
            flags["run_phase1"] = config.grpo.run_phase1
            del flags["full_pool"]
        if stage.name == "pairs" and not config.pool.full_pool:
            flags |= {"dpo_max_steps": config.dpo.dpo_max_steps, "dpo_batch_size": config.dpo.dpo_batch_size}
        return {name: spell(value) for name, value in flags.items() if name not in _PATH_FLAGS}

    def _marker(self, stage: Stage) -> Path:
        return self.round(stage.round) / "stages" / f"{stage.name}.json"


def summary_in(folder: Path) -> dict[str, Any] | None:
    """Of an evaluation, a sweep or a calibration."""
    return read_object(path) if exists(path := folder / "summary.json") else None


def _read_record(path: Path, way_out: str) -> dict[str, Any]:
    try:
        return read_object(path)
    except UserError as error:
        raise UserError(f"{error} {way_out}") from None
