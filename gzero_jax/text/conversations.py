"""The one reader of a row's prompt, in the layouts of TRL, UltraFeedback, Alpaca, Orca, ShareGPT and OpenAI.

Every column that holds a part of the prompt is used, or else the row is refused by that column's name.
"""

import math
import re
from collections.abc import Mapping

from gzero_jax.io.rows import Row
from gzero_jax.text.turns import Turn, Turns, as_turns, from_transcript

_PROMPTS = ("prompt", "instruction", "problem", "question", "query")
_DIALOGUES = ("messages", "conversations", "conversation")
"""The columns of whole conversations, which may end with a reply."""
_INPUTS = ("input", "context")
"""The columns that follow an instruction. Where there is none, they are the prompt."""
_SYSTEM = ("system", "system_prompt", "system_message")
_UNPLACED = ("choices", "options", "passage", "documents", "tools", "functions", "images")
"""The parts of a prompt for which no layout says where they go."""
PROMPT_KEYS = (*_PROMPTS, *_DIALOGUES, *_INPUTS, *_SYSTEM, "history", *_UNPLACED)

_SPELLED_TURNS = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:.*\}\s*\]\s*""", re.DOTALL)
_LONGEST_COINCIDENCE = 40
"""An input of more characters is not inside its instruction by chance."""


def has_prompt(row: Row) -> bool:
    return any(_is_filled(row, column) for column in (*_PROMPTS, *_DIALOGUES, *_INPUTS))


def read_prompt(row: Row, key: str = "prompt", before_answers: Turns = ()) -> Turns:
    """The conversation that the model is to answer. Its last turn is the user's.

    `key` is the column that the command asks for. `before_answers` is what both answers of a pair begin with.
    """
    versions = {column: _prompt_in(row, column) for column in (*_PROMPTS, *_DIALOGUES) if _is_filled(row, column)}
    if "hint" in row.fields and versions.keys() >= {"prompt", "question"}:
        del versions["question" if key == "prompt" else "prompt"]  # A triple's question is for `score` alone.
    inputs = []
    for column in (column for column in _INPUTS if _is_filled(row, column)):
        if isinstance(row.nested(column), str) and (versions or before_answers):
            inputs.append(row.text(column))
        else:
            versions[column] = _prompt_in(row, column)
    if _goes_on(versions.get("prompt", ()), before_answers):
        versions["prompt"] += before_answers
    elif before_answers:
        versions["chosen"] = before_answers

    turns = _fullest(row, versions) if versions else (Turn("user", row.text(key)),)
    if not turns or turns[-1].role != "user":
        raise row.error("the prompt must end with a turn of the user's.")
    for text in inputs:
        turns = _with_input(turns, text)
    turns = _with_system(row, _with_history(row, turns))
    for column in _UNPLACED:
        if _is_filled(row, column) and not _mentions(turns, row.nested(column)):
            raise row.error(f"{column!r} looks like a part of the prompt. Write it into the prompt, or rename it.")
    return turns


def final_reply(row: Row) -> str | None:
    """The assistant's turn that a row's conversation ends with, if it does."""
    dialogues = (turns_in(row, column) for column in _DIALOGUES if _is_filled(row, column))
    return next((turns[-1].content for turns in dialogues if turns and turns[-1].role == "assistant"), None)


def turns_in(row: Row, column: str) -> Turns | None:
    """The turns in a column: a list of them, a single one, or a transcript. None if it holds plain text."""
    value = row.nested(column)
    if isinstance(value, dict) and not any(value.get(part) for part in _UNPLACED):
        value = value.get("messages", [value])
    if turns := as_turns(value):
        return turns
    if not (row.from_sheet or isinstance(value, str)):
        raise row.wrong(column, "text, or a list of {role, content} turns by system, user and assistant, without tools")
    text = row.text(column)
    if row.has("chosen_ids") or row.has("a_hard_ids"):  # A model wrote it as one message, whatever it looks like.
        return None
    if _SPELLED_TURNS.fullmatch(text):
        raise row.error(
            f"{column!r} spells a list of turns that cannot be read as one. Save it as a list of {{role, content}} "
            "by system, user and assistant. If the spelling itself is meant, make it the content of a turn."
        )
    return from_transcript(text)


def _is_filled(row: Row, column: str) -> bool:
    if not row.has(column):
        return False
    value = row.nested(column)
    if isinstance(value, float):
        return not math.isnan(value)  # That is how pandas spells an empty cell.
    return bool(value.strip() if isinstance(value, str) else value != [] and value != {})


def _prompt_in(row: Row, column: str) -> Turns:
    turns = turns_in(row, column)
    if turns and turns[-1].role == "assistant":
        if column in _DIALOGUES or not turns[-1].content:
            return turns[:-1]
        if isinstance(row.fields[column], str) and from_transcript(row.text(column)):
            turns = None  # It quotes a finished dialogue, and asks for no further turn.
    return turns or (Turn("user", row.text(column)),)


def _goes_on(prompt: Turns, before_answers: Turns) -> bool:
    """Whether the answers' turns follow the prompt. Other data sets repeat the prompt at their start."""
    if not (prompt and before_answers):
        return False
    return (prompt[-1].role, before_answers[0].role) in {
        ("user", "assistant"),
        ("assistant", "user"),
        ("system", "user"),
    }


def _fullest(row: Row, versions: Mapping[str, Turns]) -> Turns:
    """The version of the prompt that holds all the others."""
    fullest = max(versions, key=lambda column: sum(len(turn.content.strip()) for turn in versions[column]))
    for column, turns in versions.items():
        if not _mentions(versions[fullest], [turn.content for turn in turns]):
            raise row.error(f"{fullest!r} and {column!r} hold different prompts. Join them, or rename one.")
    return versions[fullest]


def _mentions(turns: Turns, value: object) -> bool:
    """Whether the turns hold every text in a value."""
    if isinstance(value, dict | list):
        return all(_mentions(turns, each) for each in (value.values() if isinstance(value, dict) else value))
    return any(str(value).strip() in turn.content for turn in turns)


def _with_input(turns: Turns, text: str) -> Turns:
    """Adds an input after the instruction, as AlpacaEval does, unless the prompt has been put together already."""
    stripped = text.strip()
    needle = stripped if len(stripped) > _LONGEST_COINCIDENCE else f"\n{stripped}\n"
    if any(needle in f"\n{turn.content.strip()}\n" for turn in turns):
        return turns
    return (*turns[:-1], Turn("user", f"{turns[-1].content}\n\n{text}"))


def _with_history(row: Row, turns: Turns) -> Turns:
    if not _is_filled(row, "history"):
        return turns
    history = row.nested("history")
    if isinstance(history, list) and all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
        speakers = ("user", "assistant")
        history = [{"role": r, "content": c} for each in history for r, c in zip(speakers, each, strict=True)]
    earlier = as_turns(history)
    if not earlier:
        raise row.wrong("history", "a list of [question, answer] pairs, or of turns")
    system = turns[:1] if turns[0].role == "system" else ()
    rest = turns[len(system) :]
    return turns if rest[: len(earlier)] == earlier else (*system, *earlier, *rest)


def _with_system(row: Row, turns: Turns) -> Turns:
    for column in (column for column in _SYSTEM if _is_filled(row, column)):
        text = row.text(column)
        if turns[0].role != "system":
            turns = (Turn("system", text), *turns)
        elif turns[0].content.strip() != text.strip():
            raise row.error(f"{column!r} differs from the row's other system prompt. Remove one.")
    return turns
