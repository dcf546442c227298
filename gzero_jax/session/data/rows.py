"""A user's rows: reading them, and encoding their prompts and pairs. Text that is too long is refused, never cut."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from gzero_jax.config import IoConfig
from gzero_jax.errors import UserError
from gzero_jax.io.files import as_path, read_json, read_text
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.rows import Row, read_rows
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.policy import SequenceGroup, Tokens
from gzero_jax.text.chat import Chat
from gzero_jax.text.formats import TemplateRefusal
from gzero_jax.text.pairs import PreferencePair
from gzero_jax.text.turns import Turn, as_turns

# No tokenizer's text comes near this average. Past it, a text is refused without being tokenised.
MOST_CHARACTERS_PER_TOKEN = 64
_ANSWERS = ("chosen", "rejected")


def input_path(config: IoConfig) -> Path:
    if not config.input:
        raise UserError("--input is missing: name the file of rows to read.")
    return as_path(config.input)


def input_rows(config: IoConfig, keys: Collection[str], copy: Path | None = None) -> Iterator[Row]:
    """The rows of `--input`. They are read from `copy` if one is given, but errors still name the user's file."""
    path = input_path(config)
    row = None
    for row in read_rows(copy or path, keys, name=path):
        yield row
    if row is None:
        raise UserError(f"{config.input} has no rows.")


def output_file(config: IoConfig, hosts: Hosts) -> SharedPath:
    if not config.output:
        raise UserError("--output is missing: name the JSON Lines file to write.")
    file = SharedPath(as_path(config.output), hosts)
    file.check_writable()
    return file


def encode_prompt(chat: Chat, row: Row, turns: Sequence[Turn], reply_opening: str | None = None) -> Tokens:
    """The prompt for a row's conversation."""
    limit = chat.max_prompt_tokens
    characters = sum(len(turn.content) for turn in turns)
    if characters > MOST_CHARACTERS_PER_TOKEN * limit:
        raise row.error(f"the prompt has {characters:,} characters, far over --max_prompt_tokens={limit}.")
    try:
        prompt = chat.render(turns, reply_opening)
    except TemplateRefusal as error:
        raise row.error(str(error)) from None
    if len(prompt) > limit:
        raise row.error(f"the prompt has {len(prompt)} tokens, over --max_prompt_tokens={limit}. Raise the flag.")
    if len(prompt) >= chat.context_length:
        raise row.error(f"the prompt has {len(prompt)} tokens, and the model's context is {chat.context_length}.")
    return prompt


def check_answer_text(chat: Chat, row: Row, key: str, text: str) -> None:
    """Refuses an answer that is so long that tokenising it would be a waste."""
    context = chat.context_length
    if len(text) > MOST_CHARACTERS_PER_TOKEN * context:
        raise row.error(f"the field {key!r} has {len(text):,} characters, and the model's context is {context}.")


def check_answer_ids(chat: Chat, row: Row, key: str, prompt: Tokens, answer: Tokens) -> None:
    """Refuses an answer that has no tokens, or does not fit the model's context after `prompt`."""
    if not answer:
        raise row.error(f"the field {key!r} is empty, so it has no log-probability.")
    tokens = len(prompt) + len(answer)
    if tokens > chat.context_length:
        raise row.error(
            f"the prompt and {key!r} have {tokens} tokens, and the model's context is {chat.context_length}."
        )


def load_request(file_name: str) -> tuple[Turn, ...]:
    """The turns in a `--challenger_prompt_file`."""
    path = as_path(file_name)
    messages = read_json(path) if path.suffix.lower() == ".json" else [{"role": "user", "content": read_text(path)}]
    turns = tuple(Turn(role, content.strip()) for role, content in as_turns(messages) or ())
    if not turns or not all(turn.content for turn in turns):
        raise UserError(f"{path} must hold text, or a JSON list of turns that each have a role and a content.")
    if turns[-1].role != "user":
        raise UserError(f"{path}: the last turn must be the user's.")
    return turns


def encode_pairs(chat: Chat, rows: Sequence[Row], pairs: Sequence[PreferencePair]) -> list[SequenceGroup]:
    """Preference pairs as token ids, written as the model's chat format writes a conversation."""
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
