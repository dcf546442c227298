"""The stages that changed flags, rows or code make stale: the first stage that they bear on, and all after it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gzero_jax.errors import UserError
from gzero_jax.io.progress import say
from gzero_jax.plugin import Plugin
from gzero_jax.runs.folder import RunFolder, StageFolder
from gzero_jax.runs.resume.plugin import changed_function
from gzero_jax.upgrade.records import comparable_flags


@dataclass(frozen=True)
class StaleStages:
    stages: list[StageFolder]
    reason: str

    @classmethod
    def find(cls, folder: RunFolder, plugin: Plugin) -> "StaleStages":
        """Finds them. Unless `--redo` is set, it refuses where training or samples would be lost."""
        saved = list(_saved_flags(folder))
        was_edited = plugin.file_digest is None or plugin.file_digest != folder.manifest().get("plugin", "")
        for first, (stage, flags) in enumerate(saved):
            reason = _changed_flag(stage, flags)
            if not reason and (function := changed_function(stage, plugin, was_edited)):
                reason = f"{stage} was made with other results of `{function}` in --plugin"
            if reason:
                stale = cls([stage for stage, _ in saved[first:]], reason)
                if not folder.config.run.redo:
                    stale._refuse_to_lose_work(folder)
                return stale
        return cls([], "")

    def discard(self) -> None:
        if self.stages:
            say(f"Redoing {', '.join(map(str, self.stages))}, because {self.reason}.")
        # Last first, so that a kill in between leaves no result without the stage that shows it to be stale.
        for stage in reversed(self.stages):
            stage.discard()

    def _refuse_to_lose_work(self, folder: RunFolder) -> None:
        lost = [stage for stage in self.stages if _holds_work(stage)]
        if lost:
            more = f" and {len(lost) - 1} more" if lost[1:] else ""
            state = "finished" if lost[0].record() else "unfinished"
            raise UserError(
                f"In {folder.path}, {self.reason}. Going on would discard the {state} {lost[0]}{more}. "
                "Add --redo to do that, change it back, or choose another --tag."
            )


def _saved_flags(folder: RunFolder) -> Iterator[tuple[StageFolder, dict[str, str]]]:
    """Each stage that has left something, with the flags that it was made with."""
    stages = [(stage, stage.saved_flags()) for stage in folder.stages()]
    last = max((index for index, (_, flags) in enumerate(stages) if flags is not None), default=-1)
    for stage, flags in stages[: last + 1]:
        if flags is not None:
            yield stage, flags
        elif stage.has_outputs():
            # Its marker was deleted, yet later stages rest on it. It was made with the flags of the last command.
            yield stage, stage.stage.flag_values(folder.recorded_config(), folder.manifest()["contents"])


def _changed_flag(folder: StageFolder, saved: Mapping[str, str]) -> str:
    """The first flag that differs from its saved value, in words."""
    now = folder.flag_values()
    for name, then in comparable_flags(saved, folder.run.manifest()).items():
        if now.get(name, then) == then:
            continue
        if name not in folder.stage.contents:
            return f"{folder} was made with --{name}={then}, not {now[name]}"
        what = "a `reward` in --plugin" if name == "reward" else f"--{name}"
        other = "with another text in" if name == "hint_file" else "with other rows in"
        return f"{folder} was made {'without' if not then else other if now[name] else 'with'} {what}"
    return ""


def _holds_work(stage: StageFolder) -> bool:
    """Finished pairs hold none, since the pool keeps their answers; but those of a control are theirs alone."""
    if record := stage.record():
        return bool(record.get("steps") or record.get("proposals") or (record.get("control") and record["pairs"]))
    return stage.unfinished.exists()
