"""Preference pairs in TRL's shapes: plain or conversational, with the prompt apart or inside both answers."""

import dataclasses
import itertools
import os

from gzero_jax.io.rows import Row
from gzero_jax.text.formats import Turn, as_turns

PAIR_KEYS = ("prompt", "chosen", "rejected", "chosen_ids", "rejected_ids")
_ANSWERS = ("chosen", "rejected")


def with_plain_answers(row: Row) -> Row:
    """The same pair with both answers as text, and with a prompt that is text or a tuple of turns."""
    chosen, rejected = (_turns(row, key) or row.text(key) for key in _ANSWERS)
    prompt = (_turns(row, "prompt") or row.text("prompt")) if "prompt" in row.fields else None
    if isinstance(chosen, str) and isinstance(rejected, str):
        if prompt is None:
            shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071  (these are no paths)
            end = max(shared.rfind(" "), shared.rfind("\n"), 0)
            prompt = shared[:end] or row.text("prompt")
            chosen = chosen[end:].lstrip()
            rejected = rejected[end:].lstrip()
    elif isinstance(chosen, str) or isinstance(rejected, str):
        raise row.error("'chosen' and 'rejected' must both be text, or both be lists of turns.")
    elif chosen[:-1] != rejected[:-1] or {turns[-1].role for turns in (chosen, rejected)} != {"assistant"}:
        raise row.error("'chosen' and 'rejected' may differ only in their last turn, which must be the assistant's.")
    else:
        # Some data sets give the prompt apart, and again at the start of each answer.
        before = chosen[:-1]
        continues = isinstance(prompt, tuple) and (not before or before[0].role == "assistant")
        prompt = tuple(itertools.chain(prompt or (), before)) if continues else before or prompt  # type: ignore[arg-type]
        chosen = chosen[-1].content
        rejected = rejected[-1].content
    if prompt is None or (isinstance(prompt, tuple) and prompt[-1].role != "user"):
        raise row.error("the prompt must end with a turn of the user's.")
    return dataclasses.replace(row, fields={**row.fields, "prompt": prompt, "chosen": chosen, "rejected": rejected})


def _turns(row: Row, key: str) -> tuple[Turn, ...] | None:
    value = row.nested(key)
    turns = as_turns(value)
    if turns or row.from_sheet or not isinstance(value, list):
        return turns
    raise row.wrong(key, "text, or a list of {role, content} turns by system, user and assistant")
