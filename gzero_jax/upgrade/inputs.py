"""All that only the run folders of 0.4.0 and 0.5.0 need. Their records are brought up to date as they are read."""

from collections.abc import Sequence

from gzero_jax.errors import UserError
from gzero_jax.io.digest import digest
from gzero_jax.io.rows import Row
from gzero_jax.text.pairs import PreferencePair, digest_of_pairs, read_pair, split_shared_opening
from gzero_jax.text.turns import Turn, as_turns


def as_first_read(pairs: list[PreferencePair], recorded: str | None) -> list[PreferencePair]:
    """The pairs as their run read them. Up to 0.5.0, the fields `thinking` and `reasoning` of a turn were not."""

    def without_them(pair: PreferencePair) -> PreferencePair:
        prompt, replies = (
            tuple(Turn(turn.role, turn._asdict()["content"]) for turn in each) for each in (pair.prompt, pair.replies)
        )
        chosen, rejected = [turn.content for turn in replies] or (pair.chosen, pair.rejected)
        return PreferencePair(prompt, chosen, rejected, replies)

    earlier = list(map(without_them, pairs)) if recorded else pairs
    return earlier if recorded and digest_of_pairs(earlier) == recorded else pairs


def input_digest_of_0_4(rows: Sequence[Row]) -> str | None:
    """The digest that 0.4.0 took of a file of pairs, if it could read them."""
    try:
        return digest(list(map(_as_read_by_0_4, rows)))
    except UserError:
        return None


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
