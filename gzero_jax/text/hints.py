"""Where a user's hint stands in a conversation: before the question, so that all questions on it share its tokens."""

from collections.abc import Sequence

from gzero_jax.text.turns import Turn

# Without this, a small model answers from memory as often as from the passage.
_ANSWER_FROM_IT = "Answer from the text above, in one sentence."


def with_guide(turns: Sequence[Turn], guide: str, system_prompt: str) -> list[Turn]:
    """The guide ends the conversation's own system prompt, or else the Solver's."""
    has_own = turns[0].role == "system"
    system = turns[0].content if has_own else system_prompt
    return [Turn("system", f"{system}\n\n{guide}" if system else guide), *turns[has_own:]]


def with_passage(turns: Sequence[Turn], passage: str) -> list[Turn]:
    """The passage opens the user's last message."""
    return [*turns[:-1], Turn("user", f"{passage}\n\n{_ANSWER_FROM_IT}\n\n{turns[-1].content}")]
