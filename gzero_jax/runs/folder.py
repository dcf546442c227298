"""A run folder: where each file of a run and of its stages lies, and what their records say."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gzero_jax.config import Config, FilterConfig
from gzero_jax.errors import UserError
from gzero_jax.flags.parse import parse
from gzero_jax.io.rows import read_rows
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.method.records import PoolEntry
from gzero_jax.runs.accounting.ledger import Ledger
from gzero_jax.runs.stages import PAIRS, POOL, STAGES, Record, Stage
from gzero_jax.upgrade.records import FIRST_DEFAULTS, dtype_of, upgrade_config, upgrade_manifest, upgrade_watch_record

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    """The files of one run. All hosts make the same calls, and `SharedPath` keeps them in step."""

    path: SharedPath
    config: Config
    label: str = ""
    """What tells it from the other runs of its command, in messages."""
    contents: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    """What the command's files bring: a digest of each of the user's texts, and whether it has a `reward`."""
    questions: Sequence[str] = dataclasses.field(default=(), compare=False)
    """The user's own prompts that the command trains on. They are kept, so that an evaluation can set them apart."""
    former_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """The defaults that the run began with, where today's differ. `config` has them already."""

    def seed_folders(self) -> list["RunFolder"]:
        """The runs in the folder of a job with `--seeds`, in the order of their seeds."""
        paths = {int(path.name[5:]): path for path in self.path.children() if re.fullmatch(r"seed_\d+", path.name)}
        folders = (RunFolder(paths[seed], self.config, f"seed {seed}") for seed in sorted(paths))
        return [folder for folder in folders if folder.manifest()]

    def as_recorded(self) -> "RunFolder":
        return dataclasses.replace(self, config=self.recorded_config())

    def planned_rounds(self) -> int:
        """The rounds that the latest command was to play. It goes by the folder's own flags."""
        return 1 if self.manifest()["inputs"].get("command") == "dpo" else self.recorded_config().rounds.num_rounds

    def labelled(self, message: str) -> str:
        return f"[{self.label}] {message}" if self.label else message

    # What the run was made from.

    def manifest(self) -> dict[str, Any]:
        """The contents of `run.json`, which are empty if there is no run."""
        manifest = (self.path / "run.json").read_object("Restore it from a copy, or choose another --tag.")
        if manifest is not None and manifest.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {manifest.get('format_version')}, and this program reads "
                f"version {FORMAT_VERSION}. Upgrade gzero-jax."
            )
        return upgrade_manifest(manifest, self.path) if manifest else {}

    def recorded_config(self) -> Config:
        """The flags of the latest command that trained."""
        config = (self.path / "config.flags").read(lambda path: parse([f"--flagfile={path}"])[0])
        return upgrade_config(config)

    def dtype(self) -> str:
        """The dtype that the latest command computed in, or `auto` if that is not known."""
        return dtype_of(self.manifest(), self.recorded_config)

    def pinned_commit(self) -> str | None:
        """The hub revision that the run began on. It goes on with that one, even if the hub has moved."""
        model = self.manifest().get("model", {})
        return model.get("commit") if model.get("name") == self.config.model.model_name else None

    def recorded_inputs(self) -> dict[str, str]:
        """The digests of what the run's work was made from. A run without any work is bound by none."""
        has_work = self.round(0).children() or any(stage.saved_flags() is not None for stage in self.stages())
        return self.manifest().get("inputs", {}) if has_work else {}

    def check_inputs(self, inputs: Mapping[str, str]) -> None:
        """Refuses to go on from work that was done by another command, or from other files."""
        recorded = self.recorded_inputs()
        for name, now in inputs.items():
            if recorded.get(name, now) != now:
                raise UserError(f"The run in {self.path} was made with another {name}. Restore it, or change --tag.")

    def add_inputs(self, inputs: Mapping[str, str]) -> None:
        """Records the digests that the run lacks, so that they are checked from now on."""
        manifest = self.manifest()
        if inputs.keys() - manifest["inputs"].keys():
            (self.path / "run.json").write_json(manifest | {"inputs": {**inputs, **manifest["inputs"]}})

    @property
    def questions_file(self) -> SharedPath:
        return self.path / "training_questions.jsonl"

    # Rounds and their stages.

    def round(self, number: int) -> SharedPath:
        """A round's folder. Round 0 is the base model, which is only evaluated."""
        return self.path / (f"round_{number}" if number else "base")

    def rounds(self) -> list[int]:
        matches = (re.fullmatch(r"round_(\d+)", child.name) for child in self.path.children())
        return sorted(int(match[1]) for match in matches if match)

    def stage(self, number: int, stage: Stage) -> "StageFolder":
        return StageFolder(self, number, stage)

    def stages(self) -> list["StageFolder"]:
        """Every stage of every round that has begun, in order."""
        return [self.stage(number, stage) for number in self.rounds() for stage in STAGES.values()]

    def records(self, number: int) -> dict[str, Record]:
        """The records of a round's finished stages, keyed by their names."""
        return {name: record for name, stage in STAGES.items() if (record := self.stage(number, stage).record())}

    def rounds_with(self, stage: Stage) -> list[int]:
        """The rounds in which a stage is finished."""
        return [number for number in self.rounds() if self.stage(number, stage).record()]

    def control(self) -> str | None:
        """The control that the run's pairs were made by, if any. Its flags may name one that its command never read."""
        return (self.stage(1, PAIRS).record() or {}).get("control")

    def pool_file(self, number: int) -> SharedPath:
        return self.round(number) / "raw_pool.jsonl"

    def stream_pool(self, number: int) -> Iterator[PoolEntry]:
        """A pool's entries one at a time. It waits for no host, so the pool has to be finished."""
        return (PoolEntry.from_row(row, needs_delta=False) for row in read_rows(self.pool_file(number).path))

    def whole_pool(self, number: int) -> list[PoolEntry]:
        """A finished pool to go on from. It is refused if it has lost or gained entries."""
        pool = self.pool_file(number).read(lambda _: list(self.stream_pool(number)))
        written = (self.stage(number, POOL).record() or {})["valid"]
        if len(pool) != written:
            raise UserError(
                f"{self.pool_file(number)} has {len(pool)} rows, and was written with {written}. "
                "Restore it, or delete the folder `stages` beside it to redo the round."
            )
        return pool

    def trained_prompts(self, number: int) -> list[str]:
        """The prompts of the pairs of all rounds up to this one."""
        files = (self.round(each) / "dpo_data.jsonl" for each in range(1, number + 1))
        return [row.text("prompt") for file in files for row in file.read_rows()]

    def filter_config(self, number: int) -> FilterConfig:
        """The filter's flags, with the length floor that a round's pairs were made with."""
        record = self.stage(number, PAIRS).record() or {}
        config = self.config.filter
        return dataclasses.replace(config, chosen_min_chars=record.get("floor", config.chosen_min_chars))

    # What measures the run.

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.path / "ledger.json")

    def evaluation(self, number: int) -> SharedPath:
        return self.round(number) / "eval"

    def evaluation_summary(self, number: int) -> Record | None:
        return (self.evaluation(number) / "summary.json").read_object()

    def self_test_file(self, number: int) -> SharedPath:
        return self.round(number) / "self_test.json"

    def self_test_record(self, number: int) -> Record | None:
        return self.self_test_file(number).read_object("Delete it to take the self-test again.")

    def held_out_questions(self) -> list[str]:
        return [row["question"] for row in (self.self_test_record(0) or {}).get("rows", ())]

    def watch_file(self, number: int) -> SharedPath:
        return self.path / "watch" / f"round_{number}.json"

    def watch_record(self, number: int) -> Record | None:
        record = self.watch_file(number).read_object("Delete it to probe that round again.")
        return record and upgrade_watch_record(record)

    @property
    def stop_file(self) -> SharedPath:
        return self.path / "watch" / "stopped.json"

    def stop_record(self) -> Record | None:
        """The `reason` for which the run ended itself, and the round that is its `result`."""
        return self.stop_file.read_object("Delete it.")

    def calibration(self, number: int) -> SharedPath:
        return self.path / "calibration" / f"round_{number}"

    @property
    def sweep(self) -> SharedPath:
        return self.path / "sweep"

    @property
    def check(self) -> "RunFolder":
        """The folder of `gzero check`. It has one of its own, so that a check and a run can share a tag."""
        return dataclasses.replace(self, path=self.path / "check")


@dataclass(frozen=True)
class StageFolder:
    run: RunFolder
    round: int
    stage: Stage

    def __str__(self) -> str:
        name = f"round {self.round} {self.stage.title}" if self.round else f"base {self.stage.title}"
        return self.run.labelled(name)

    def heading(self, rounds: int) -> str:
        """Its name in the progress lines of a command that plays so many rounds."""
        return self.run.labelled(f"round {self.round} of {rounds}, {self.stage.title}") if self.round else str(self)

    @property
    def logs(self) -> SharedPath:
        """The folder of a training stage's metrics and TensorBoard events."""
        return self.run.round(self.round) / self.stage.name

    @property
    def metrics(self) -> SharedPath:
        return self.logs / "metrics.jsonl"

    @property
    def checkpoint(self) -> SharedPath:
        return self.run.round(self.round) / "checkpoints" / self.stage.name

    @property
    def unfinished(self) -> SharedPath:
        """The folder of what the stage has saved so far."""
        return self.run.round(self.round) / "unfinished" / self.stage.name

    def flag_values(self) -> dict[str, str]:
        """What the stage's result depends on, as the command has it."""
        return self.stage.flag_values(self.run.config, self.run.contents)

    def record(self) -> Record | None:
        """The contents of the stage's marker, or None if the stage is not finished."""
        return self._marker.read_object("Delete it to redo that stage.")

    def finish(self, record: Mapping[str, Any]) -> None:
        """Writes the marker. That comes after the stage's files, so a stage that has a marker is whole."""
        self._marker.write_json({**record, "flags": self.flag_values()})

    def saved_flags(self) -> dict[str, str] | None:
        """The flags that the stage's saved work depends on, or None if it has saved nothing."""
        record = self.record()
        flags = record["flags"] if record else (self.unfinished / "flags.json").read_object("Delete its folder.")
        if flags is None:
            return None
        if record or self.stage.role:
            return self.stage.flag_values(FIRST_DEFAULTS, {}) | flags
        # A flag that an unfinished pool did not save has the value of the latest command.
        return self.stage.sample_flag_values(self.run.recorded_config()) | flags

    def has_begun(self) -> bool:
        return any([self._marker.exists(), self.unfinished.exists()])  # Every host makes both calls.

    def has_outputs(self) -> bool:
        outputs = (self.run.path / output.format(self.round) for output in self.stage.outputs)
        return any(path.exists() for path in (self.checkpoint, *outputs))

    def discard(self) -> None:
        """Removes the marker first, and then all that the stage wrote and all that was made from it."""
        self._marker.remove()
        self.discard_followers()
        if self.stage is POOL and self.round == 1:
            self.run.sweep.remove()
        for output in self.stage.outputs:
            (self.run.path / output.format(self.round)).remove()
        if self.stage.role:
            self.logs.remove()
            self.checkpoint.remove()
        self.unfinished.remove()
        self.run.ledger.forget(self.round, self.stage.name)

    def discard_followers(self) -> None:
        """Removes what only measures the stage's result."""
        for follower in self.stage.followers:
            StageFolder(self.run, self.round, follower).discard()
        if self.stage is POOL and self.round == 1:
            (self.run.sweep / "summary.json").remove()

    @property
    def _marker(self) -> SharedPath:
        return self.run.round(self.round) / "stages" / f"{self.stage.name}.json"
