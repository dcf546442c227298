"""A run folder's identity: its format, its model, and the flags that each finished stage was made from."""

import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gzero_jax import __version__
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.files import check_writable, read_object, write_json, write_text
from gzero_jax.flags import files as flag_files
from gzero_jax.flags.declare import spell

FORMAT_VERSION = 1

# The config groups that each stage reads. Later stages depend on earlier ones through what those wrote.
# The engine's flags are in none of them: a run may move to other hardware.
STAGE_GROUPS = {
    "challenger": ("model", "lora", "proposals", "answers", "grpo"),
    "pool": ("model", "lora", "proposals", "answers", "pool"),
    "pairs": ("pool", "filter"),
    "solver": ("model", "lora", "dpo"),
}
# These name files, which may move. Their contents are compared instead.
_PATH_FLAGS = ("model_name", "adapter", "challenger_prompt_file")
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "tokenizers", "numpy", "sacrebleu")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    config: Config

    @classmethod
    def open(cls, config: Config) -> "RunFolder":
        """Checks that this config may go on with whatever the folder holds. Writes nothing."""
        folder = cls(Path(config.storage.storage_path).expanduser() / config.storage.tag, config)
        check_writable(folder.path / "run.json")
        manifest = folder.manifest()
        if not manifest and any(folder.path.glob("round_*")):
            raise UserError(f"{folder.path} holds rounds that this program did not write. Choose another --tag.")
        if manifest and manifest.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{folder.path} has format version {manifest.get('format_version')}, and this program reads "
                f"version {FORMAT_VERSION}. Upgrade gzero-jax."
            )
        for marker in folder._markers():
            folder._check_flags(marker)
        return folder

    def manifest(self) -> dict[str, Any]:
        return read_object(self.path / "run.json") if (self.path / "run.json").exists() else {}

    def pinned_commit(self) -> str | None:
        """The hub revision that the run began on. It goes on with that one, even if the hub has moved."""
        model = self.manifest().get("model", {})
        return model.get("commit") if model.get("name") == self.config.model.model_name else None

    def check_inputs(self, inputs: Mapping[str, str]) -> None:
        """Refuses to go on from stages that were made by another command, or from other files."""
        recorded = self.manifest().get("inputs", {}) if self._markers() else {}
        for name, now in inputs.items():
            if recorded.get(name, now) != now:
                raise UserError(f"The run in {self.path} was made with another {name}. Restore it, or change --tag.")

    def begin(self, model: Mapping[str, Any], inputs: Mapping[str, str]) -> None:
        self.check_inputs(inputs)
        libraries = {"gzero-jax": __version__} | {name: importlib.metadata.version(name) for name in _LIBRARIES}
        manifest = {"format_version": FORMAT_VERSION, "model": model, "inputs": inputs, "libraries": libraries}
        write_json(self.path / "run.json", manifest)
        write_text(self.path / "config.flags", flag_files.render(self.config.groups().values()))

    def round(self, number: int) -> Path:
        return self.path / f"round_{number}"

    def finished(self, number: int, stage: str) -> dict[str, Any] | None:
        marker = self._marker(number, stage)
        return read_object(marker) if marker.exists() else None

    def finish(self, number: int, stage: str, record: Mapping[str, Any]) -> None:
        """The marker is written last, so a stage that has one is whole."""
        write_json(self._marker(number, stage), {**record, "flags": self._flags(stage)})

    def _marker(self, number: int, stage: str) -> Path:
        return self.round(number) / "stages" / f"{stage}.json"

    def _markers(self) -> list[Path]:
        return sorted(path for stage in STAGE_GROUPS for path in self.path.glob(f"round_*/stages/{stage}.json"))

    def _flags(self, stage: str) -> dict[str, str]:
        config = self.config
        flags = {name: value for group in STAGE_GROUPS[stage] for name, value in vars(getattr(config, group)).items()}
        if stage == "pool":
            flags["run_phase1"] = config.grpo.run_phase1
        if stage == "pairs" and not config.pool.full_pool:
            flags |= {"dpo_max_steps": config.dpo.dpo_max_steps, "dpo_batch_size": config.dpo.dpo_batch_size}
        return {name: spell(value) for name, value in flags.items() if name not in _PATH_FLAGS}

    def _check_flags(self, marker: Path) -> None:
        now = self._flags(marker.stem)
        for name, then in read_object(marker).get("flags", {}).items():
            if now.get(name, then) != then:
                raise UserError(
                    f"{marker.parents[1]} was made with --{name}={then}, not {now[name]}. "
                    "Set it back to go on with that run, or choose another --tag."
                )
