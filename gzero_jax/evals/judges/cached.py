"""A judge whose verdicts are kept in a file, so that none is paid for twice."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gzero_jax.evals.judges.judge import Comparison, Judge
from gzero_jax.io.digest import digest
from gzero_jax.io.shared_path import SharedPath

_SAVE_SECONDS = 2.0


@dataclass(frozen=True)
class CachedJudge:
    judge: Judge
    folder: SharedPath

    @property
    def file(self) -> SharedPath:
        return self.folder / "judge_replies.jsonl"

    def first_wins(self, comparisons: Sequence[Comparison]) -> list[float | None]:
        """The chance that each comparison's first answer is the better one. Equal answers tie without a call."""
        keys = {
            each: digest((self.judge.name, each.question))[:32] for each in comparisons if each.first != each.second
        }
        replies = self._ask({key: each.question for each, key in keys.items()})
        return [replies.get(keys[each], {}).get("first_wins") if each in keys else 0.5 for each in comparisons]

    def _ask(self, questions: dict[str, str]) -> dict[str, dict[str, Any]]:
        replies = {row.text("key"): dict(row.fields) for row in self.file.read_rows()}
        missing = [key for key in questions if key not in replies]
        if not missing:
            return replies
        saved_at = time.monotonic()
        with self.folder.hosts.deferring_signals():
            try:
                for verdicts in self.judge.decide([questions[key] for key in missing]):
                    for index, verdict in verdicts.items():
                        replies[missing[index]] = {"key": missing[index], "judge": self.judge.name, **verdict._asdict()}
                    if verdicts and time.monotonic() - saved_at > _SAVE_SECONDS:
                        self.file.write_rows(replies.values())
                        saved_at = time.monotonic()
            finally:
                self.file.write_rows(replies.values())
        return replies
