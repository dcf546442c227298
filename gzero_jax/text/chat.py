"""A model's side of a conversation: prompts in, answers out."""

import dataclasses
import functools
import os
import sys
from collections.abc import Sequence

from gzero_jax.errors import UserError
from gzero_jax.policy import SequenceGroup, StopRule, Tokens
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text import templates, thinking
from gzero_jax.text.formats import TemplateFormat, TemplateRefusal, choose_format, exported_template
from gzero_jax.text.tokenizer import Tokenizer, as_valid
from gzero_jax.text.turns import Turn

_LONGEST_CHARACTER = 4
"""The most bytes, and so tokens, that one character takes."""


class Chat:
    def __init__(
        self,
        model: PretrainedModel,
        renderer_name: str,
        system_prompt: str = "",
        template: str = "",
        max_prompt_tokens: int = sys.maxsize,
    ) -> None:
        """A `template` replaces the tokenizer's."""
        self.system_prompt = as_valid(system_prompt)
        self.context_length = model.architecture.context_length
        self.max_prompt_tokens = max_prompt_tokens
        self.prompt_limit = min(max_prompt_tokens, self.context_length - 1)
        """The most tokens in a prompt that also leaves room for an answer."""
        self.tokenizer = Tokenizer(model.folder)
        self._spell = functools.lru_cache(model.architecture.vocab_size)(self.tokenizer.decode)
        self._vocab = model.architecture.vocab_size
        template = template or templates.as_one(self.tokenizer.backend.chat_template)
        self.renderer_name, self.own_template = self._name_and_template(renderer_name, template)
        """`own_template` is the model's chat template, whether or not a format is named."""
        self._format = choose_format(self.renderer_name, self.tokenizer, self.own_template)
        self.opens_thinking = thinking.ends_inside_thinking(self._format.reply_opening)
        """Whether every prompt ends with `<think>`, so that an answer starts inside its thinking."""
        self.thinking_mark = {thinking.MARK: True} if self.opens_thinking else {}
        """The field that tells so to whoever reads a row with such an answer."""
        self.can_think = self.opens_thinking or "enable_thinking" in self.own_template
        self.stop = stop = self._format.stop
        if stop in self.tokenizer.special:
            self.stop_text = ""
            self.stop_rule = StopRule(model.end_tokens | {self.tokenizer.special[stop]}, None, self._whole_chars)
        else:
            self.stop_text = stop
            self.stop_rule = StopRule(model.end_tokens, self._just_wrote_stop_text, self._whole_chars)

    def as_json(self) -> dict[str, str]:
        """What a run records, so that its prompts stay the same."""
        return {"system_prompt": self.system_prompt, "chat_template": self.own_template}

    def render(self, turns: Sequence[Turn], reply_opening: str | None = None) -> Tokens:
        """The Solver's prompt for a conversation, whose own system prompt replaces ours if it has one."""
        if self.system_prompt and turns[0].role != "system":
            turns = (Turn("system", self.system_prompt), *turns)
        return self.render_as_given(turns, reply_opening)

    def render_as_given(self, turns: Sequence[Turn], reply_opening: str | None = None) -> Tokens:
        """The prompt for these turns and no others. A `reply_opening` replaces the format's own."""
        chosen = self._format
        if reply_opening is not None:
            chosen = dataclasses.replace(chosen, reply_opening=reply_opening)
        return self._within_vocabulary(chosen.render(self.tokenizer, list(map(self._escaped, turns))))

    def write_replies(self, replies: Sequence[Turn | str], keep_opening: bool = False) -> tuple[str, list[str]]:
        """The reply opening that a prompt for these replies ends with, and the markup that follows it for each.

        The prompt loses its opening if one reply does not begin so, such as one without thinking after `<think>`.
        """
        opening = self._format.reply_opening
        written = list(map(self._write_reply, replies))
        shared = opening if keep_opening or all(text.startswith(opening) for text in written) else ""
        return shared, [text.removeprefix(shared) for text in written]

    def encode_replies(self, turns: Sequence[Turn], opening: str, written: Sequence[str]) -> SequenceGroup:
        """A conversation and the replies to it that `write_replies` gave, each with its stop if it has one.

        A chat template's text is tokenised whole, so a token that spans the end of the prompt goes to the answers.
        """
        prompt = self.render(turns, opening)
        if not isinstance(self._format, TemplateFormat):
            return SequenceGroup(prompt, tuple(map(self.reply_ids, written)))
        wholes = [self.render(turns, opening + text) for text in written]
        shared = len(os.path.commonprefix([prompt, *wholes]))  # noqa: RUF071  (these are no paths)
        return SequenceGroup(prompt[:shared], tuple(whole[shared:] for whole in wholes))

    def reply_ids(self, written: str) -> Tokens:
        """A written reply's token ids, apart from its prompt."""
        return self._within_vocabulary(self.tokenizer.continuation(written))

    def spelled_stop(self, text: str) -> str:
        """The name of the stop token that a text ends with, if any."""
        stops = (name for name, token in self.tokenizer.special.items() if token in self.stop_rule.token_ids)
        return next(filter(text.endswith, stops), "")

    def spells(self, token_ids: Tokens | None, text: str) -> bool:
        """Whether the ids that a record kept are still those of its text."""
        return bool(token_ids and max(token_ids) < self._vocab and self.answer_text(token_ids) == text)

    def template(self) -> str:
        """A chat template with which other programs write the prompts that `render` does."""
        template = exported_template(self._format, self.tokenizer, self.own_template)
        return templates.with_system_prompt(template, self.system_prompt)

    def prompt(self, message: str) -> Tokens:
        """The prompt for one user message."""
        return self.render([Turn("user", message)])

    def fits(self, message: str, max_tokens: int = sys.maxsize) -> bool:
        """Whether the message's prompt is within `prompt_limit`, and within `max_tokens`."""
        try:
            return len(self.prompt(message)) <= min(max_tokens, self.prompt_limit)
        except TemplateRefusal:  # Qwen's takes some messages for a tool's result.
            return False

    def answer_text(self, token_ids: Sequence[int]) -> str:
        """A sampled answer as people read it, without its stop."""
        if token_ids and token_ids[-1] in self.stop_rule.token_ids:
            token_ids = token_ids[:-1]
        text = self.tokenizer.decode(token_ids)
        return text.partition(self.stop_text)[0] if self.stop_text else text

    def settled_text(self, token_ids: Sequence[int]) -> str:
        """An unfinished answer's text, without the end that may yet turn into a character or into the stop."""
        text = self.answer_text(token_ids).rstrip("\ufffd")
        begun = (self.stop_text[:length] for length in range(len(self.stop_text), 0, -1))
        return text.removesuffix(next(filter(text.endswith, begun), ""))

    def token_chars(self, token_ids: Sequence[int]) -> list[int]:
        """How many characters of `answer_text` each token spells. A character goes to the token that ends it."""
        left = len(self.answer_text(token_ids))
        counts = []
        pending = Tokens()
        for token in token_ids:
            pending = (*pending, token)
            piece = self._spell(pending)
            if piece.endswith("\ufffd") and len(pending) < _LONGEST_CHARACTER:
                counts.append(0)
                continue
            counts.append(min(len(piece), left))
            left = left - counts[-1]
            pending = ()
        counts[-1] += left
        return counts

    def answer_ids(self, text: str, sampled: Tokens | None = None) -> Tokens:
        """An answer's token ids. A stop token's name counts as that token at the very end, and nowhere else.

        `sampled` are the ids that a record kept. They are preferred, as long as they still spell the text.
        """
        if sampled and self.spells(sampled, text):
            return sampled
        stop_name = self.spelled_stop(text)
        return self.reply_ids(self._escaped(Turn("assistant", text.removesuffix(stop_name))).content + stop_name)

    def _name_and_template(self, renderer_name: str, template: str) -> tuple[str, str]:
        return renderer_name, templates.with_todays_date(templates.split_system_prompt(template)[1])

    def _escaped(self, turn: Turn) -> Turn:
        """A turn as markup. Our own system prompt is that already, since an export's template has to hold it."""
        markup = self.system_prompt if turn.role == "system" and turn.content.startswith(self.system_prompt) else ""
        return self._escaped_after(markup, turn)

    def _escaped_after(self, markup: str, turn: Turn) -> Turn:
        tags = (thinking.OPEN, thinking.CLOSE) if turn.role == "assistant" else ()
        return turn._replace(content=markup + self.tokenizer.escape(turn.content.removeprefix(markup), keeping=tags))

    def _write_reply(self, reply: Turn | str) -> str:
        if isinstance(reply, str):  # As it was sampled, it has the space that a format may put before a reply.
            reply = Turn("assistant", reply.removeprefix(self._lead))
        reply = self._escaped(reply)
        if (written := self._format.reply(self.tokenizer, reply)) is not None:
            return written
        # The format has no place for thinking, or drops it. Here it is what the model is to learn.
        if self.opens_thinking:
            return self._format.reply_opening + reply.content.lstrip().removeprefix(thinking.OPEN).lstrip()
        return self._lead + reply.content.lstrip(self._lead)

    @functools.cached_property
    def _lead(self) -> str:
        """The space that the format puts before a reply, if it does."""
        return " " * str(self._format.reply(self.tokenizer, Turn("assistant", "A"))).startswith(" ")

    def _whole_chars(self, token: int) -> int:
        """The characters that a token spells without the help of its neighbours."""
        return len(self._spell((token,)).replace("\ufffd", ""))

    def _just_wrote_stop_text(self, answer: Sequence[int]) -> bool:
        # Each token is at least one character, so the stop text lies within that many tokens. Every shorter tail
        # is tried too: in one that starts inside a character, SentencePiece garbles the line breaks that follow.
        tails = (self.tokenizer.decode(answer[-length:]) for length in range(1, len(self.stop_text) + 1))
        return self.stop_text[-1] in self.tokenizer.decode(answer[-1:]) and any(self.stop_text in t for t in tails)

    def _within_vocabulary(self, token_ids: Tokens) -> Tokens:
        if max(token_ids, default=0) >= self._vocab:
            raise UserError(
                f"The tokenizer gives id {max(token_ids)}, but vocab_size is {self._vocab}: it is another model's."
            )
        return token_ids
