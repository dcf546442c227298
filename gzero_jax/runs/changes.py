"""What changed flags cost: the first stage that read one of them, and all after it."""

from dataclasses import dataclass

from gzero_jax.errors import UserError
from gzero_jax.progress import say
from gzero_jax.runs.folder import RunFolder, Stage


@dataclass(frozen=True)
class Outdated:
    stages: list[Stage]
    reason: str

    @classmethod
    def find(cls, folder: RunFolder) -> "Outdated":
        """Refuses, unless `--redo` is set, where finished training or a finished pool would be lost."""
        records = folder.records()
        for first, (stage, record) in enumerate(records.items()):
            now = folder.flags(stage)
            if changed := next((name for name, then in record["flags"].items() if now.get(name, then) != then), None):
                reason = f"{stage} was made with --{changed}={record['flags'][changed]}, not {now[changed]}"
                stages = list(records)[first:]
                break
        else:
            return cls([], "")
        lost = [stage for stage in stages if records[stage].get("steps") or records[stage].get("proposals")]
        if lost and not folder.config.resume.redo:
            more = f" and {len(lost) - 1} more" if lost[1:] else ""
            raise UserError(
                f"In {folder.path}, {reason}. Going on would discard the finished {lost[0]}{more}. "
                "Add --redo to do that, set the flag back, or choose another --tag."
            )
        return cls(stages, reason)

    def discard(self, folder: RunFolder) -> None:
        if self.stages:
            say(f"Redoing {', '.join(map(str, self.stages))}, because {self.reason}.")
        # Last first, so that a kill in between leaves no result without the stage that shows it to be outdated.
        for stage in reversed(self.stages):
            folder.discard(stage)
