"""A model's side of a conversation: prompts in, answers out."""

import functools
from collections.abc import Sequence

from gzero_jax.errors import UserError
from gzero_jax.policy import StopRule, Tokens
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.formats import Turn, choose_format
from gzero_jax.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4
"""The most bytes, and so tokens, that one character takes."""


class Chat:
    def __init__(self, model: PretrainedModel, renderer_name: str) -> None:
        self.context_length = model.architecture.context_length
        self.tokenizer = Tokenizer(model.folder)
        self._spell = functools.lru_cache(model.architecture.vocab_size)(self.tokenizer.decode)
        self._vocab = model.architecture.vocab_size
        self._format = choose_format(renderer_name, self.tokenizer)
        stop = self._format.stop
        if stop in self.tokenizer.special:
            self.stop_text = ""
            self.stop_rule = StopRule(model.end_tokens | {self.tokenizer.special[stop]})
        else:
            self.stop_text = stop
            self.stop_rule = StopRule(model.end_tokens, self._just_wrote_stop_text)

    def render(self, turns: Sequence[Turn]) -> Tokens:
        return self._within_vocabulary(self._format.render(self.tokenizer, turns))

    def template(self) -> str:
        return self._format.template(self.tokenizer)

    def prompt(self, message: str) -> Tokens:
        """The prompt for one user message, with no system prompt."""
        return self.render([Turn("user", message)])

    def fits(self, message: str, max_tokens: int) -> bool:
        """Whether the message's prompt has at most `max_tokens`, and leaves room for an answer in the context."""
        return len(self.prompt(message)) <= min(max_tokens, self.context_length - 1)

    def answer_text(self, token_ids: Sequence[int]) -> str:
        """A sampled answer as people read it, without its stop."""
        if token_ids and token_ids[-1] in self.stop_rule.token_ids:
            token_ids = token_ids[:-1]
        text = self.tokenizer.decode(token_ids)
        return text.partition(self.stop_text)[0] if self.stop_text else text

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
        if sampled and max(sampled) < self._vocab and self.answer_text(sampled) == text:
            return sampled
        for name, token in self.tokenizer.special.items():
            if token in self.stop_rule.token_ids and text.endswith(name):
                return self._within_vocabulary((*self.tokenizer.continuation(text.removesuffix(name)), token))
        return self._within_vocabulary(self.tokenizer.continuation(text))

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
