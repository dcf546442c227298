"""The turns of a conversation, from the ways in which data sets spell them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gzero_jax.io.digest import digest
from gzero_jax.text import thinking


class Turn(NamedTuple):
    role: str
    content: str


class ReasonedTurn(Turn):
    """A turn whose thinking came in a field of its own, which is how a chat template has to get it.

    Its `content` holds both, as the model would have written them.
    """

    @classmethod
    def of(cls, reasoning: str, answer: str) -> "ReasonedTurn":
        return cls("assistant", _BEFORE_REASONING + reasoning + _AFTER_REASONING + answer)

    @classmethod
    def split_from(cls, text: str) -> "ReasonedTurn":
        reasoning, _, answer = text.partition(thinking.CLOSE)
        return cls.of(reasoning.lstrip().removeprefix(thinking.OPEN).strip("\n"), answer.lstrip("\n"))

    def _asdict(self) -> dict[str, str]:
        reasoning, _, answer = self.content.removeprefix(_BEFORE_REASONING).partition(_AFTER_REASONING)
        return {"role": self.role, "content": answer, "reasoning_content": reasoning}

    def __repr__(self) -> str:
        return repr(Turn(*self))  # Run folders hold digests of this.


Turns = tuple[Turn, ...]

_BEFORE_REASONING = f"{thinking.OPEN}\n"
_AFTER_REASONING = f"\n{thinking.CLOSE}\n\n"
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_EXCHANGES = (
    ("input", "output"),
    ("human", "assistant"),
    ("user", "assistant"),
    ("prompt", "response"),
    ("question", "answer"),
)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}


def as_turns(messages: object) -> Turns | None:
    """The turns in a list of OpenAI's {role, content}, ShareGPT's {from, value} or exchanges like {input, output}.

    None if it is anything else.
    """
    entries = messages if isinstance(messages, list) else ()
    turns = [_as_turn(message) for entry in entries for message in _messages_in(entry)]
    return tuple(filter(None, turns)) if turns and all(turns) else None


def as_messages(turns: Sequence[Turn]) -> list[dict[str, str]]:
    return [turn._asdict() for turn in turns]


def digest_of_turns(turns: Turns) -> str:
    return digest([tuple(turn) for turn in turns])


def from_transcript(text: str) -> Turns | None:
    """The turns of a `Human: … Assistant: …` transcript. None if it is any other text."""
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    before, *parts = re.split(rf"(?:\A\s*|{gap})(System|Human|Assistant):", text)
    turns = tuple(Turn(_ROLES[name.lower()], said.strip()) for name, said in zip(parts[::2], parts[1::2], strict=True))
    roles = [turn.role for turn in turns]
    return turns if not before and "user" in roles and roles[0] != "assistant" == roles[-1] else None


def _messages_in(entry: Any) -> list[Any]:
    """An exchange as its messages, of which the first may be a `system` prompt. Any other entry is one message."""
    # Parquet gives each entry the fields of all the others, as null.
    filled = {key for key, value in entry.items() if value} if isinstance(entry, dict) else set()
    for asked, answered in _EXCHANGES:
        if asked in filled and filled <= {"system", asked, answered} and answered in entry:
            roles = {"system": "system", asked: "user", answered: "assistant"}
            return [{"role": role, "content": entry[key]} for key, role in roles.items() if key in filled]
    return [entry]


def _as_turn(message: Any) -> Turn | None:
    if not isinstance(message, dict) or message.get("tool_calls") or message.get("function_call"):
        return None
    role = _ROLES.get(str(message.get("role") or message.get("from")).lower())
    content = _as_content(message["content"] if message.get("content") is not None else message.get("value"))
    if role is None or content is None:
        return None
    reasoning = next((text for text in map(message.get, _REASONING_FIELDS) if text and isinstance(text, str)), "")
    return ReasonedTurn.of(reasoning, content) if reasoning and role == "assistant" else Turn(role, content)


def _as_content(content: Any) -> str | None:
    """A message's text, which OpenAI's layout may give in parts. None if a part is no text, such as an image."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else None
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    return "\n".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
