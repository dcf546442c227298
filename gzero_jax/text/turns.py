"""The turns of a conversation, from the ways in which data sets spell them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gzero_jax.text import thinking


class Turn(NamedTuple):
    role: str
    content: str


Turns = tuple[Turn, ...]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}


def as_turns(messages: object) -> Turns | None:
    """The turns in a list of OpenAI's {role, content} or ShareGPT's {from, value}. None if it is anything else."""
    turns = tuple(map(_as_turn, messages)) if isinstance(messages, list) else ()
    return tuple(filter(None, turns)) if turns and all(turns) else None


def as_messages(turns: Sequence[Turn]) -> list[dict[str, str]]:
    return [turn._asdict() for turn in turns]


def from_transcript(text: str) -> Turns | None:
    """The turns of a `Human: … Assistant: …` transcript. None if it is any other text."""
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    before, *parts = re.split(rf"(?:\A\s*|{gap})(System|Human|Assistant):", text)
    turns = tuple(Turn(_ROLES[name.lower()], said.strip()) for name, said in zip(parts[::2], parts[1::2], strict=True))
    roles = [turn.role for turn in turns]
    return turns if not before and "user" in roles and roles[0] != "assistant" == roles[-1] else None


def _as_turn(message: Any) -> Turn | None:
    if not isinstance(message, dict) or message.get("tool_calls") or message.get("function_call"):
        return None
    role = _ROLES.get(str(message.get("role") or message.get("from")).lower())
    content = _as_content(message["content"] if message.get("content") is not None else message.get("value"))
    if role is None or content is None:
        return None
    if reasoning := message.get("reasoning_content"):
        content = f"{thinking.OPEN}\n{reasoning}\n{thinking.CLOSE}\n\n{content}"
    return Turn(role, content)


def _as_content(content: Any) -> str | None:
    """A message's text, which OpenAI's layout may give in parts. None if a part is no text, such as an image."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    return "\n".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
