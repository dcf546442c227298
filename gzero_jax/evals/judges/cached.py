"""A judge whose verdicts are kept in a file, so that none is paid for twice."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gzero_jax.evals.judges.judge import Comparison, Judge
from gzero_jax.evals.judges.replies import read_letter
from gzero_jax.io.digest import digest
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.upgrade.records import upgrade_replies

_SAVE_SECONDS = 2.0


@dataclass(frozen=True)
class CachedJudge:
    judge: Judge
    folder: SharedPath

    @property
    def file(self) -> SharedPath:
        return self.folder / "judge_replies.jsonl"

    @property
    def description(self) -> dict[str, str]:
        """Who gave the verdicts, and how they were read."""
        return {"judge": self.judge.name, "judge_reading": self.judge.reading}

    def first_wins(self, comparisons: Sequence[Comparison]) -> list[float | None]:
        """The chance that each comparison's first answer is the better one. Equal answers tie without a call."""
        differing = [each for each in comparisons if each.first != each.second]
        chances = dict(zip(differing, self.chances_of_a([each.question for each in differing]), strict=True))
        return [chances.get(each, 0.5) for each in comparisons]

    def chances_of_a(self, questions: Sequence[str]) -> list[float | None]:
        """The chance that the judge answers each question with A and not B. None where its reply is unreadable."""
        keys = [f"{digest((self.judge.name, question))[:32]}-{self.judge.reading}" for question in questions]
        replies = self._ask(dict(zip(keys, questions, strict=True)))
        return [replies.get(key, {}).get("first_wins") for key in keys]

    def in_both_orders(self, comparisons: Sequence[Comparison]) -> list[list[float] | None]:
        """The chance of each first answer when it is shown first, and second. None unless both replies can be read."""
        both = [order for each in comparisons for order in (each, each.swapped)]
        chances = self.first_wins(both)
        return [
            None if a is None or b is None else [a, 1 - b] for a, b in zip(chances[::2], chances[1::2], strict=True)
        ]

    def _ask(self, questions: dict[str, str]) -> dict[str, dict[str, Any]]:
        stored = {row.text("key"): dict(row.fields) for row in self.file.read_rows()}
        replies = upgrade_replies(stored, self.judge.name, read_letter)
        missing = [key for key in questions if key not in replies]
        if not missing:
            return replies
        saved_at = time.monotonic()
        with self.folder.hosts.deferring_signals():
            try:
                for verdicts in self.judge.decide([questions[key] for key in missing]):
                    for index, verdict in verdicts.items():
                        replies[missing[index]] = {"key": missing[index], **self.description, **verdict._asdict()}
                    if verdicts and time.monotonic() - saved_at > _SAVE_SECONDS:
                        self.file.write_rows(replies.values())
                        saved_at = time.monotonic()
            finally:
                self.file.write_rows(replies.values())
        return replies
