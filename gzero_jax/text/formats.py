"""Chat formats: how turns become a prompt, and how the reply is written and ended.

A format's `reply_opening` is the end of its prompt that begins the reply for the model, such as `<think>`.
The turns that a format is given have been escaped by the tokenizer, so all of its text is markup.
"""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from gzero_jax.errors import UserError
from gzero_jax.io.progress import say
from gzero_jax.policy import Tokens
from gzero_jax.text import templates, thinking
from gzero_jax.text.tokenizer import Tokenizer
from gzero_jax.text.turns import ReasonedTurn, Turn, as_messages


class TemplateRefusal(UserError):
    """A conversation that the model's chat template does not write."""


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
            ids += tokenizer.continuation(self.closer + self.header.format(next_role))
        return ids + tokenizer.continuation(self.reply_opening)

    def reply(self, tokenizer: Tokenizer, turn: Turn) -> str | None:
        """A reply as this format writes it, from the end of the assistant's header up to the stop.

        None if the format has no place for the thinking in it.
        """
        opening = thinking.EMPTY if thinking.ends_inside_thinking(self.reply_opening) else self.reply_opening
        return None if thinking.has_thinking(turn.content) else opening + turn.content

    @property
    def template(self) -> str:
        """This format as a chat template, for other programs."""
        before_role, after_role = map(templates.literal, self.header.split("{}"))
        turn = f"{before_role} + turn.role + {after_role} + content + {templates.literal(self.closer)}"
        return templates.of_turns(self.start, turn, self.header.format("assistant") + self.reply_opening)


@dataclass(frozen=True)
class RoleColonFormat:
    """`User: …` and `Assistant:` in plain text, for models without chat tokens."""

    start: str
    stop: str = "\n\nUser:"
    reply_opening: str = ""

    def render(self, tokenizer: Tokenizer, turns: Sequence[Turn]) -> Tokens:
        pieces = [piece for role, content in turns for piece in (f"{role.capitalize()}:", f" {content}\n\n")]
        first, *rest = [*pieces, "Assistant:"]
        return sum(map(tokenizer.continuation, rest), tokenizer.markup(self.start) + tokenizer.markup(first))

    def reply(self, tokenizer: Tokenizer, turn: Turn) -> str | None:
        return None if thinking.has_thinking(turn.content) else " " + turn.content.removeprefix(" ")

    @property
    def template(self) -> str:
        return templates.of_turns(self.start, r'turn.role.capitalize() + ": " + content + "\n\n"', "Assistant:")


@dataclass(frozen=True)
class TemplateFormat:
    """A chat template. As in transformers, what it writes is tokenised as one text."""

    template: str
    stop: str
    reply_opening: str

    def render(self, tokenizer: Tokenizer, turns: Sequence[Turn]) -> Tokens:
        if turns[0].role == "system":
            probe = [Turn("system", _REPLY), Turn("user", _QUESTION)]
            if _REPLY not in _apply(tokenizer, self.template, probe):
                raise TemplateRefusal("The model's chat template leaves out system prompts. Choose a --renderer_name.")
        prompt = _apply(tokenizer, self.template, turns)
        return tokenizer.markup(prompt.removesuffix(_thinking_opening(prompt)) + self.reply_opening)

    def reply(self, tokenizer: Tokenizer, turn: Turn) -> str | None:
        opens_thinking = thinking.ends_inside_thinking(self.reply_opening)
        if not thinking.has_thinking(turn.content) or (isinstance(turn, ReasonedTurn) and not opens_thinking):
            return self._written(tokenizer, turn)
        if thinking.CLOSE not in turn.content:
            return None
        if opens_thinking and not turn.content.lstrip().startswith(thinking.OPEN):
            turn = turn._replace(content=self.reply_opening + turn.content)
        # One template finds thinking only in the content, and another only in `reasoning_content`.
        reasoning = turn.content.partition(thinking.CLOSE)[0].rpartition(thinking.OPEN)[2].strip()
        for each in (turn, ReasonedTurn.split_from(turn.content)):
            written = self._written(tokenizer, each)
            if (written.count(thinking.CLOSE) == 1 and reasoning in written) or written.strip() == turn.content.strip():
                return written
        return None

    def _written(self, tokenizer: Tokenizer, reply: Turn) -> str:
        question = Turn("user", _QUESTION)
        prompt = _apply(tokenizer, self.template, [question])
        dialogue = _apply(tokenizer, self.template, [question, reply], ask_for_reply=False)
        header, written = (text.partition(_QUESTION)[2] for text in (prompt, dialogue))
        shared = os.path.commonprefix([header.removesuffix(_thinking_opening(prompt)), written])  # noqa: RUF071
        return tokenizer.before(self.stop, written.removeprefix(shared))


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
    "qwen3_disable_thinking": dataclasses.replace(_QWEN3, reply_opening=thinking.EMPTY),
    "qwen3_5": dataclasses.replace(_QWEN3, reply_opening=f"{thinking.OPEN}\n"),
    "qwen3_5_disable_thinking": dataclasses.replace(_QWEN3, reply_opening=thinking.EMPTY),
    "llama3": _LLAMA3,
    "llama3_instruct": _LLAMA3,
}
_QUESTION = "QUESTION"
_REPLY = "REPLY"


def choose_format(name: str, tokenizer: Tokenizer, template: str) -> ChatFormat:
    if name == "auto" and template:
        return _from_template(tokenizer, template)
    if name in ("auto", "role_colon"):
        return RoleColonFormat(tokenizer.backend.bos_token or "")
    chosen = _FIXED[name]
    for token in re.findall(r"<\|\w+\|>", chosen.start + chosen.header + chosen.closer):
        if token not in tokenizer.special:
            raise UserError(f"--renderer_name={name} needs the token {token}, which this model lacks. Try auto.")
    return chosen


def closest_name(tokenizer: Tokenizer, template: str) -> str | None:
    """The named format that lays out a user's turn as the template does.

    A template that opens the thinking has none, because Qwen3.8's system turn says how hard to think, and has to stay.
    """
    prompt = _apply(tokenizer, template, [Turn("user", _QUESTION)])
    for name, known in _FIXED.items():
        ending = known.header.format("user") + _QUESTION + known.closer + known.header.format("assistant")
        matches = prompt.startswith(known.start) and prompt.endswith(ending + known.reply_opening)
        if matches and known.stop in tokenizer.special and not thinking.ends_inside_thinking(known.reply_opening):
            return name
    return None


def exported_template(chosen: ChatFormat, tokenizer: Tokenizer, own_template: str) -> str:
    """A template that writes plain conversations in the chosen format, and tools as the model's own template does."""
    thinks = thinking.ends_inside_thinking(chosen.reply_opening)
    if isinstance(chosen, TemplateFormat):
        forbids_thinking = chosen.reply_opening and not thinks
        return templates.with_thinking(chosen.template, False) if forbids_thinking else chosen.template
    try:
        _apply(tokenizer, own_template, [Turn("user", _QUESTION)])
    except TemplateRefusal:  # That may be why a format was named.
        return chosen.template
    for_tools = templates.with_thinking(own_template, thinks) if chosen.reply_opening else own_template
    return templates.with_tools(chosen.template, for_tools if "tool" in own_template else "")


def _from_template(tokenizer: Tokenizer, template: str) -> ChatFormat:
    if re.search(r"\bstrftime_now\s*\(", template):
        raise UserError("The chat template computes the format of its date, which then cannot be fixed. Spell it out.")
    question = Turn("user", _QUESTION)
    prompt = _apply(tokenizer, template, [question])
    if name := closest_name(tokenizer, template):
        known = _FIXED[name]
        before = prompt.rpartition(known.header.format("user"))[0]
        default_system_turn = "".join(before.partition(known.header.format("system"))[1:])
        # SmolLM3's says whether to think, and so has to stay.
        without_thinking = templates.with_thinking(template, False)
        if default_system_turn and default_system_turn in _apply(tokenizer, without_thinking, [question]):
            template = templates.leaving_out(template, default_system_turn)
        return TemplateFormat(template, known.stop, known.reply_opening)

    dialogue = _apply(tokenizer, template, [question, Turn("assistant", _REPLY)], ask_for_reply=False)
    after_reply = dialogue.rpartition(_REPLY)[2].strip()
    plain = RoleColonFormat(tokenizer.backend.bos_token or "")
    if not after_reply and prompt == _apply(tokenizer, plain.template, [question]):
        return plain  # A template cannot say that this format stops at a text.
    say(f"Note: the model's own chat template is used, and it adds text to every prompt: {prompt!r}")
    stop = max((name for name in tokenizer.special if after_reply.startswith(name)), key=len, default=None)
    stop = stop or tokenizer.backend.eos_token
    if not stop:
        raise UserError("The chat template ends a reply with no special token. Set --renderer_name=role_colon.")
    return TemplateFormat(template, stop, _thinking_opening(prompt))


def _thinking_opening(prompt: str) -> str:
    """The open or empty thinking block that a prompt ends with, if any."""
    block = re.search(rf"{thinking.OPEN}\s*({thinking.CLOSE}\s*)?\Z", prompt)
    return block[0] if block else ""


def _apply(tokenizer: Tokenizer, template: str, turns: Sequence[Turn], ask_for_reply: bool = True) -> str:
    try:
        return tokenizer.backend.apply_chat_template(
            as_messages(turns), chat_template=template, tokenize=False, add_generation_prompt=ask_for_reply
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise TemplateRefusal(f"The model's chat template failed ({error}). Choose a --renderer_name.") from None
