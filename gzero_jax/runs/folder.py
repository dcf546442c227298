"""A run folder: where everything lies, and which model it belongs to."""

import dataclasses
import importlib.metadata
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gzero_jax import __version__
from gzero_jax.config import Config, FilterConfig
from gzero_jax.errors import UserError
from gzero_jax.flags import files as flag_files
from gzero_jax.flags.parse import parse
from gzero_jax.io.files import as_path, exists
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.io.rows import read_rows
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.method.records import PoolEntry
from gzero_jax.runs.accounting.ledger import Ledger
from gzero_jax.runs.collapse import collapses_in, result_of
from gzero_jax.runs.stage_folder import StageFolder
from gzero_jax.runs.stages import DPO, PAIRS, POOL, STAGES, Record, Stage
from gzero_jax.runs.upgrade import defaults_in_force, upgrade_config, upgrade_manifest

FORMAT_VERSION = 1
RECORDED_FLAGS = ("renderer_name", "system_prompt", "max_prompt_tokens", "seed", "eval_seed", "lora", "quantize")
"""The flags that a command takes from the run that it reads, whatever it is given."""
Kind = Literal["run", "seeds", "sweep"]
"""What a folder is opened for. A sweep may build on a run's pool; otherwise, each keeps to its own folder."""

# What a run would write over, and the files by which a model, an adapter or an evaluation is known.
_NOT_FOR_A_NEW_RUN = re.compile(
    r"round_\d+|base|watch|sweep|calibration|tensorboard|config\.flags"
    r"|(ledger|rounds_summary|config|adapter_config|summary)\.json"
)
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "tokenizers", "numpy", "sacrebleu")


@dataclass(frozen=True)
class RunFolder:
    """The files of one run. All hosts make the same calls, and `SharedPath` keeps them in step."""

    path: SharedPath
    config: Config
    label: str = ""
    """What tells it from the other runs of its command, in messages."""
    contents: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    """What the command's files bring: a digest of its `questions` or `documents`, and whether it has a `reward`."""
    questions: Sequence[str] = dataclasses.field(default=(), compare=False)
    """The user's own prompts that the command trains on. They are kept, so that an evaluation can set them apart."""
    former_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """The defaults that the run began with, where today's differ. `config` has them already."""

    @classmethod
    def at(cls, config: Config, hosts: Hosts) -> "RunFolder":
        """The folder that `--storage_path` and `--tag` name, whether or not it holds a run."""
        return cls(SharedPath(config.run.folder, hosts), config)

    @classmethod
    def for_training(cls, config: Config, hosts: Hosts, kind: Kind = "run") -> "RunFolder":
        """A folder in which work of this kind can begin or go on. Nothing in it is changed yet."""
        folder = cls.at(config, hosts)
        (folder.path / "run.json").check_writable()
        # All are always read: until the lock is taken, hosts may see different files and would branch apart.
        manifest, children, seeds = folder.manifest(), folder.path.children(), folder.seed_folders()
        arms, has_pairs = folder.sweep.children(), folder.stage(1, PAIRS).has_begun()
        names = [child.name for child in children]
        if not manifest and (foreign := next(filter(_NOT_FOR_A_NEW_RUN.fullmatch, names), None)):
            raise UserError(f"{folder.path} holds {foreign}, and is no run's folder. Choose another --tag.")
        if arms and not (kind == "sweep" or has_pairs or "watch" in names):
            raise UserError(f"{folder.path} holds a sweep. Go on with `gzero sweep`, or choose another --tag.")
        if manifest and kind == "seeds":
            raise UserError(f"{folder.path} holds a run of one seed. Leave --seeds out, or choose another --tag.")
        if seeds and not (manifest or kind == "seeds"):
            named = ",".join(each.path.name.removeprefix("seed_") for each in seeds)
            raise UserError(
                f"{folder.path} holds a job of several seeds. Go on with `gzero run --seeds={named}`, "
                "or choose another --tag."
            )
        folder = folder._as_begun(manifest or (seeds[0].manifest() if seeds else {}))
        for name in folder.former_defaults:
            if name in config.given and config.flags(name) != folder.config.flags(name):
                say(f"Note: this run began before --{name} existed, so it takes that only from the command line.")
        return folder

    @classmethod
    def existing(cls, config: Config, hosts: Hosts) -> "RunFolder":
        """A run to read. The model's flags become the run's own, unless they name a file that has moved."""
        folder = cls.at(config, hosts)
        manifest = folder.manifest()
        if not manifest:
            raise UserError(f"There is no run in {folder.path}. Name one with --storage_path and --tag.")
        folder = folder._as_begun(manifest)
        config, recorded = folder.config, folder.recorded_config()
        # A flag file may have been written for another run, so it is heeded only where this one's own file is gone.
        local = {"adapter": recorded.model.adapter}
        if not manifest["model"]["commit"]:
            local["model_name"] = recorded.model.model_name
        gone = {name for name, path in local.items() if path and not exists(as_path(path))}
        moved = {"model_name", "adapter"} & (config.typed | (config.given & gone))
        model = dataclasses.replace(recorded.model, **{name: getattr(config.model, name) for name in moved})
        own = dataclasses.replace(config, model=model, lora=recorded.lora, typed=config.typed - set(RECORDED_FLAGS))
        return dataclasses.replace(folder, config=own.with_flags(**recorded.flags("eval_seed", "quantize")))

    @classmethod
    def named(
        cls, name: str, flag_name: str, config: Config, hosts: Hosts, or_check: bool = False, or_job: bool = False
    ) -> "RunFolder":
        """Another run than the command's own, by its tag or its folder. A check, or a job of seeds, may do too."""
        places = [as_path(name)] if "://" in name else [as_path(config.run.storage_path) / name, as_path(name)]
        for place in places:
            folder = cls(SharedPath(place, hosts), config)
            if folder.manifest() or (or_job and folder.seed_folders()):
                return folder
            if or_check and folder.check.manifest():
                return folder.check
        raise UserError(f"{flag_name}: there is no run in {places[0]}. Name a tag, or a run's folder.")

    @classmethod
    def all_named(cls, names: Iterable[str], flag_name: str, config: Config, hosts: Hosts) -> list["RunFolder"]:
        """The runs of these names, each once. A job with `--seeds` stands for all of its runs."""
        named = (cls.named(name, flag_name, config, hosts, or_job=True) for name in names)
        runs = (run for folder in named for run in ([folder] if folder.manifest() else folder.seed_folders()))
        return list({str(run.path): run for run in runs}.values())

    @classmethod
    def tags_in(cls, config: Config, hosts: Hosts) -> list[str]:
        """`--tag` as a list, for the commands that take several. A folder's own name may have a comma."""
        tag = config.run.tag
        return [tag] if cls.at(config, hosts).path.exists() else list(filter(None, tag.split(",")))

    def seed_folders(self) -> list["RunFolder"]:
        """The runs in the folder of a job with `--seeds`, in the order of their seeds."""
        paths = {int(path.name[5:]): path for path in self.path.children() if re.fullmatch(r"seed_\d+", path.name)}
        folders = (RunFolder(paths[seed], self.config, f"seed {seed}") for seed in sorted(paths))
        return [folder for folder in folders if folder.manifest()]

    def _as_begun(self, manifest: Mapping[str, Any]) -> "RunFolder":
        former = defaults_in_force(self.config, manifest.get("former_defaults", {}))
        return dataclasses.replace(self, config=self.config.with_flags(**former), former_defaults=former)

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
        return upgrade_manifest(manifest) if manifest else {}

    def recorded_config(self) -> Config:
        """The flags of the latest command that trained."""
        config = (self.path / "config.flags").read(lambda path: parse([f"--flagfile={path}"])[0])
        return upgrade_config(config)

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
        """Records the digests that an earlier release did not take, so that they are checked from now on."""
        manifest = self.manifest()
        if inputs.keys() - manifest["inputs"].keys():
            (self.path / "run.json").write_json(manifest | {"inputs": {**inputs, **manifest["inputs"]}})

    def begin(
        self, model: Mapping[str, Any], inputs: Mapping[str, str], engine: Mapping[str, Any], plugin: str | None
    ) -> None:
        """Writes `run.json` and `config.flags`. All work in the folder must agree with the `plugin` of that digest."""
        libraries = {"gzero-jax": __version__} | {name: importlib.metadata.version(name) for name in _LIBRARIES}
        manifest = {
            "format_version": FORMAT_VERSION,
            "model": model,
            "inputs": inputs,
            "contents": self.contents,
            "plugin": plugin,
            "former_defaults": self.former_defaults,
            "libraries": libraries,
            "engine": engine,
        }
        (self.path / "run.json").write_json(manifest)
        if self.questions:
            self.questions_file.write_rows({"prompt": question} for question in self.questions)
        else:
            self.questions_file.remove()
        # Read back as a flag file, it must neither wait for other hosts nor throw work away.
        lasting = dataclasses.replace(self.config.with_flags(redo=False), hosts=Config().hosts)
        (self.path / "config.flags").write_text(flag_files.render(lasting.groups().values()))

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

    def stage(self, number: int, stage: Stage) -> StageFolder:
        return StageFolder(self, number, stage)

    def stages(self) -> list[StageFolder]:
        """Every stage of every round that has begun, in order."""
        return [self.stage(number, stage) for number in self.rounds() for stage in STAGES.values()]

    def records(self, number: int) -> dict[str, Record]:
        """The records of a round's finished stages, keyed by their names."""
        return {name: record for name, stage in STAGES.items() if (record := self.stage(number, stage).record())}

    def rounds_with(self, stage: Stage) -> list[int]:
        """The rounds in which a stage is finished."""
        return [number for number in self.rounds() if self.stage(number, stage).record()]

    def choose_round(self, number: int) -> int:
        """The round that `--round` means. 0 is the run's result: its last sound round."""
        finished = self.rounds_with(DPO)
        if not finished:
            raise UserError(f"The run in {self.path} has no finished round yet. Go on with it first.")
        if number:
            if number not in finished:
                raise UserError(f"--round={number}: the finished rounds are {', '.join(map(str, finished))}.")
            if collapse := collapses_in(self).get(number):
                say(self.labelled(f"Note: round {number} collapsed: {collapse}."))
            return number
        result, stopped = result_of(self), self.stop_record()
        if not result.round:
            raise UserError(f"{self.path}: {result.collapse} Train at a lower --dpo_lr, or name one in --round.")
        if reason := result.collapse or (stopped or {}).get("reason"):
            say(self.labelled(f"Note: taking round {result.round}. {reason}"))
        elif self.watch_record(0) and not self.watch_record(result.round):
            say(self.labelled(f"Note: round {result.round} has not been probed for a collapse. Going on does that."))
        return result.round

    def control(self) -> str | None:
        """The control that the run's pairs were made by, if any. Its flags may name one that its command never read."""
        return (self.stage(1, PAIRS).record() or {}).get("control")

    def solver_checkpoint(self, number: int) -> Path | None:
        """The checkpoint with the Solver as a round left it. The base model, round 0, has none."""
        return self.stage(number, DPO).checkpoint.path if number else None

    def pool_file(self, number: int) -> SharedPath:
        return self.round(number) / "raw_pool.jsonl"

    def stream_pool(self, number: int) -> Iterator[PoolEntry]:
        """A pool's entries one at a time. It waits for no host, so the pool has to be finished."""
        return map(PoolEntry.from_row, read_rows(self.pool_file(number).path))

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

    def watch_file(self, number: int) -> SharedPath:
        return self.path / "watch" / f"round_{number}.json"

    def watch_record(self, number: int) -> Record | None:
        return self.watch_file(number).read_object("Delete it to probe that round again.")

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
