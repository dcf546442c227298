"""A user's files as earlier releases read them, for the runs that began on them."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gzero_jax.errors import UserError
from gzero_jax.io.digest import digest, digest_of_list
from gzero_jax.io.files import as_path, exists, is_stream
from gzero_jax.io.progress import say
from gzero_jax.io.rows import Row, read_rows
from gzero_jax.method.records import PoolEntry
from gzero_jax.text.overlap import user_text
from gzero_jax.text.pairs import PAIR_KEYS, PreferencePair, digest_of_pairs, read_pair, split_shared_opening
from gzero_jax.text.turns import Turn, as_turns

_Text = TypeVar("_Text")


def as_a_table(
    path: Path, keys: Sequence[str], read: Callable[[int, Row], _Text], recorded_digest: str | None
) -> list[_Text]:
    """A file's questions or documents, if a run began with them. 0.5.0 read every file as a table, even prose."""
    if not recorded_digest or is_stream(path):
        return []
    try:
        texts: list[Any] = list(itertools.starmap(read, enumerate(read_rows(path, keys, strict=False))))
    except UserError:
        return []
    as_recorded = digest_of_list((each.text, getattr(each, "hint", "")) for each in texts)[:32]
    return texts if as_recorded == recorded_digest else []


def questions_not_kept(command: str, pairs_file: str, pools: Iterable[PoolEntry]) -> list[str]:
    """The training questions of a run that kept no copy. Its `pools` have all of those that it trained on."""
    if command != "dpo":
        return [entry.question for entry in pools]
    path = as_path(pairs_file)
    return [user_text(read_pair(row).prompt) for row in read_rows(path, PAIR_KEYS)] if exists(path) else []


def pairs_as_begun(rows: Sequence[Row], recorded_digest: str | None) -> tuple[list[PreferencePair], str]:
    """The pairs in the rows, and their digest. If a run began on these rows, both are as that run took them."""
    pairs = list(map(read_pair, rows))
    if not recorded_digest:
        return pairs, digest_of_pairs(pairs)
    if digest_of_pairs(earlier := list(map(_as_read_by_0_5, pairs))) == recorded_digest:
        return earlier, recorded_digest
    with contextlib.suppress(UserError):
        if digest_of_pairs(pairs) != recorded_digest == digest(list(map(_as_read_by_0_4, rows))):
            say("Note: this run began in 0.4.0. Its remaining steps train on whole turns, with their stop token.")
            return pairs, recorded_digest
    return pairs, digest_of_pairs(pairs)


def _as_read_by_0_5(pair: PreferencePair) -> PreferencePair:
    """It passed over the fields `thinking` and `reasoning` of a turn."""
    prompt, replies = (
        tuple(Turn(turn.role, turn._asdict()["content"]) for turn in each) for each in (pair.prompt, pair.replies)
    )
    chosen, rejected = [turn.content for turn in replies] or (pair.chosen, pair.rejected)
    return PreferencePair(prompt, chosen, rejected, replies)


def _as_read_by_0_4(row: Row) -> tuple[object, str, str]:
    """A pair as 0.4.0 took it for its digest, from the columns `prompt`, `chosen` and `rejected` alone."""
    row = Row(
        {key: row.fields[key] for key in ("prompt", "chosen", "rejected") if key in row.fields},
        row.origin,
        row.from_sheet,
    )
    values = {key: _json_in(row, key) for key in row.fields}
    prompt = as_turns(values.get("prompt")) or values.get("prompt")
    if turns := as_turns(values.get("chosen")):
        pair = read_pair(row)
        return pair.prompt if turns[:-1] else prompt, pair.chosen, pair.rejected
    chosen, rejected = row.text("chosen"), row.text("rejected")
    return split_shared_opening(chosen, rejected) if prompt is None else (prompt, chosen, rejected)


def _json_in(row: Row, key: str) -> object:
    """A field, with the turns that a sheet spells as JSON. 0.4.0 read any other spelling as text."""
    is_json = row.from_sheet and row.text(key).lstrip("[{ \n").startswith('"')
    return row.nested(key) if is_json and as_turns(row.nested(key)) else row.fields[key]
