"""The responses, the judge's replies and the held-out tests that earlier releases kept."""

from collections.abc import Callable, Mapping
from typing import Any

_Replies = dict[str, dict[str, Any]]


def former_identity(
    weights: Mapping[str, str], arithmetic: Mapping[str, str], run_dtype: str
) -> Mapping[str, str] | None:
    """What 0.5.0 keyed a run's responses by. It left out the `arithmetic`, so they count only in the run's own."""
    return weights if run_dtype in ("auto", *arithmetic.values()) else None


def validates_on_all_prompts(
    recorded_digest: str | None, prompts_digest: str, match: str, graded: Mapping[str, str], problems: Mapping[str, str]
) -> bool:
    """Whether a run goes on deciding by all of `--validation_tasks`, even those among its training questions.

    0.5.0 did, and recorded a digest of the prompts alone. That holds while each task's `problems`, with their answers,
    are those that the base was `graded` on.
    """
    return recorded_digest == prompts_digest and match == "auto" and graded.items() <= problems.items()


def upgrade_replies(replies: _Replies, judge: str, read_letter: Callable[[str], str | None]) -> _Replies:
    """The replies, with those that 0.4.0 kept for this judge under today's keys.

    It did not record the reading, which shows in the verdicts. It kept errors as empty replies, and misread some
    prose: those are left out, and so are asked again.
    """
    old = {key: row for key, row in replies.items() if "judge_reading" not in row and row.get("judge") == judge}
    reading = "odds" if any(row["first_wins"] not in (None, 0, 1) for row in old.values()) else "letter"
    current = {key: row for key, row in replies.items() if key not in old}
    for key, row in old.items():
        letter = read_letter(row["reply"])
        if row["first_wins"] is None:
            is_sound = bool(row["reply"]) and letter is None
        else:
            is_sound = row["first_wins"] not in (0, 1) or not row["reply"] or letter == "BA"[int(row["first_wins"])]
        if is_sound:
            current[f"{key}-{reading}"] = row | {"key": f"{key}-{reading}", "judge_reading": reading}
    return current
