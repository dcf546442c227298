"""A user's preference pairs as token ids, written as the model's chat format writes a conversation."""

from collections.abc import Sequence

from gzero_jax.io.rows import Row
from gzero_jax.policy import SequenceGroup
from gzero_jax.session.data.rows import check_answer_ids, check_answer_text, encode_prompt
from gzero_jax.text.chat import Chat
from gzero_jax.text.pairs import PreferencePair
from gzero_jax.text.turns import Turn

_ANSWERS = ("chosen", "rejected")


def encode_pairs(chat: Chat, rows: Sequence[Row], pairs: Sequence[PreferencePair]) -> list[SequenceGroup]:
    # The authors' files spell the stop token of each answer that reached one. There, the others were cut off.
    spells_stops = any(chat.spelled_stop(text) for pair in pairs for text in (pair.chosen, pair.rejected))
    return [_encode_pair(chat, row, pair, not spells_stops) for row, pair in zip(rows, pairs, strict=True)]


def _encode_pair(chat: Chat, row: Row, pair: PreferencePair, finished: bool) -> SequenceGroup:
    texts = dict(zip(_ANSWERS, (pair.chosen, pair.rejected), strict=True))
    for key, text in texts.items():
        check_answer_text(chat, row, key, text)
    kept = {key: row.token_ids(f"{key}_ids") for key in _ANSWERS if row.has(f"{key}_ids")}
    sampled = {key: ids for key, ids in kept.items() if chat.spells(ids, texts[key])}

    stops = [chat.spelled_stop(text) for text in texts.values()]
    replies: Sequence[Turn | str] = [
        turn._replace(content=turn.content.removesuffix(stop)) for turn, stop in zip(pair.replies, stops, strict=False)
    ] or [text.removesuffix(stop) for text, stop in zip(texts.values(), stops, strict=True)]
    # Sampled ids follow the prompt that they were sampled for, which has the format's own opening.
    opening, written = chat.write_replies(replies, keep_opening=bool(sampled))
    for index, key in enumerate(_ANSWERS):
        is_turn = not isinstance(row.fields.get(key), str)
        written[index] += stops[index] or chat.stop * (finished or is_turn)
    prompt = encode_prompt(chat, row, pair.prompt, opening)
    if sampled:
        answers = (sampled.get(key) or chat.reply_ids(text) for key, text in zip(_ANSWERS, written, strict=True))
        group = SequenceGroup(prompt, tuple(answers))
    else:
        group = chat.encode_replies(pair.prompt, opening, written)
    for key, answer in zip(_ANSWERS, group.answers, strict=True):
        check_answer_ids(chat, row, key, group.prompt, answer if texts[key] or key in sampled else ())
    return group
