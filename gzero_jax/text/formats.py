"""Chat formats: how turns become a prompt, and what ends the reply."""

import dataclasses
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jinja2

from gzero_jax.errors import UserError
from gzero_jax.io.progress import say
from gzero_jax.policy import Tokens
from gzero_jax.text.tokenizer import Tokenizer


class Turn(NamedTuple):
    role: str
    content: str


def as_turns(messages: object) -> tuple[Turn, ...] | None:
    """The turns in a JSON list of {role, content}, or None if it is anything else."""
    turns = []
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"role": "system" | "user" | "assistant" as role, "content": str(content)}:
                turns.append(Turn(role, content))
            case _:
                return None
    return tuple(turns) or None


@dataclass(frozen=True)
class FixedFormat:
    """A chat format of the authors' code. As there, headers and contents are tokenised apart."""

    header: str
    closer: str
    stop: str
    start: str = ""
    reply_opening: str = ""

    def render(self, tokenizer: Tokenizer, turns: Sequence[Turn]) -> Tokens:
        ids = tokenizer.markup(self.start + self.header.format(turns[0].role))
        for turn, next_role in zip(turns, [*(turn.role for turn in turns[1:]), "assistant"], strict=True):
            ids += tokenizer.continuation(turn.content)
            ids += tokenizer.continuation(self.closer + self.header.format(next_role), as_markup=True)
        return ids + tokenizer.continuation(self.reply_opening, as_markup=True)

    def template(self, tokenizer: Tokenizer) -> str:
        """This format as a chat template, for other programs."""
        before_role, after_role = map(json.dumps, self.header.split("{}"))
        turn = f"{before_role} + turn.role + {after_role} + turn.content + {json.dumps(self.closer)}"
        return _template(self.start, turn, self.header.format("assistant") + self.reply_opening)


@dataclass(frozen=True)
class RoleColonFormat:
    """`User: …` and `Assistant:` in plain text, for models without chat tokens."""

    start: Tokens
    stop: str = "\n\nUser:"

    def render(self, tokenizer: Tokenizer, turns: Sequence[Turn]) -> Tokens:
        pieces = [piece for role, content in turns for piece in (f"{role.capitalize()}:", f" {content}\n\n")]
        first, *rest = [*pieces, "Assistant:"]
        return sum(map(tokenizer.continuation, rest), self.start + tokenizer.markup(first))

    def template(self, tokenizer: Tokenizer) -> str:
        start = tokenizer.backend.bos_token if self.start else ""
        return _template(start, r'turn.role.capitalize() + ": " + turn.content + "\n\n"', "Assistant:")


@dataclass(frozen=True)
class TemplateFormat:
    """The tokenizer's own template, for one that matches no fixed format."""

    stop: str

    def render(self, tokenizer: Tokenizer, turns: Sequence[Turn]) -> Tokens:
        if not any(name in turn.content for turn in turns for name in tokenizer.special):
            return tokenizer.markup(_apply_template(tokenizer, turns))
        # A content names a special token. Render around stand-ins, so that it stays plain text.
        stand_ins = [Turn(turn.role, f"\ue000{index}\ue000") for index, turn in enumerate(turns)]
        first, *rest = _apply_template(tokenizer, stand_ins).split("\ue000")
        ids = tokenizer.markup(first)
        for index, markup in zip(rest[::2], rest[1::2], strict=True):
            ids += tokenizer.continuation(turns[int(index)].content) + tokenizer.continuation(markup, as_markup=True)
        return ids

    def template(self, tokenizer: Tokenizer) -> str:
        return tokenizer.backend.get_chat_template()


ChatFormat = FixedFormat | RoleColonFormat | TemplateFormat

_QWEN3 = FixedFormat(header="<|im_start|>{}\n", closer="<|im_end|>\n", stop="<|im_end|>")
_LLAMA3 = FixedFormat(
    header="<|start_header_id|>{}<|end_header_id|>\n\n",
    closer="<|eot_id|>",
    stop="<|eot_id|>",
    start="<|begin_of_text|>",
)
_FIXED = {
    "qwen3": _QWEN3,
    "qwen3_instruct": _QWEN3,
    "qwen3_disable_thinking": dataclasses.replace(_QWEN3, reply_opening="<think>\n\n</think>\n\n"),
    "llama3": _LLAMA3,
    "llama3_instruct": _LLAMA3,
}
_QUESTION = "QUESTION"
_REPLY = "REPLY"


def choose_format(name: str, tokenizer: Tokenizer) -> ChatFormat:
    if name == "auto" and tokenizer.backend.chat_template:
        return _match_template(tokenizer)
    if name in ("auto", "role_colon"):
        bos = tokenizer.backend.bos_token_id
        return RoleColonFormat(start=() if bos is None else (bos,))
    chosen = _FIXED[name]
    for token in re.findall(r"<\|\w+\|>", chosen.start + chosen.header + chosen.closer):
        if token not in tokenizer.special:
            raise UserError(f"--renderer_name={name} needs the token {token}, which this model lacks. Try auto.")
    return chosen


def _match_template(tokenizer: Tokenizer) -> ChatFormat:
    prompt = _apply_template(tokenizer, [Turn("user", _QUESTION)])
    for known in _FIXED.values():
        ending = known.header.format("user") + _QUESTION + known.closer + known.header.format("assistant")
        matches = prompt.startswith(known.start) and prompt.endswith(ending + known.reply_opening)
        if matches and known.stop in tokenizer.special:
            return known

    say(f"Note: the model's own chat template is used, and it adds text to every prompt: {prompt!r}")
    dialogue = _apply_template(tokenizer, [Turn("user", _QUESTION), Turn("assistant", _REPLY)], ask_for_reply=False)
    after_reply = dialogue.rpartition(_REPLY)[2].strip()
    stop = max((name for name in tokenizer.special if after_reply.startswith(name)), key=len, default=None)
    stop = stop or tokenizer.backend.eos_token
    if not stop:
        raise UserError("The chat template ends a reply with no special token. Set --renderer_name=role_colon.")
    return TemplateFormat(stop)


def _template(start: str, turn: str, reply: str) -> str:
    """A Jinja chat template, from the text that starts it, an expression for each turn, and the reply's opening."""
    opening = "{{ " + json.dumps(start) + " }}"
    turns = "{% for turn in messages %}{{ " + turn + " }}{% endfor %}"
    closing = "{% if add_generation_prompt %}{{ " + json.dumps(reply) + " }}{% endif %}"
    return opening + turns + closing


def _apply_template(tokenizer: Tokenizer, turns: Sequence[Turn], ask_for_reply: bool = True) -> str:
    messages = [turn._asdict() for turn in turns]
    try:
        return tokenizer.backend.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask_for_reply)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise UserError(f"The model's chat template failed ({error}). Choose a --renderer_name.") from None
