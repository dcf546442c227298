"""The Proposer's request, and how its reply is read."""

from dataclasses import dataclass

from gzero_jax.text.turns import Turn

_PLACEHOLDERS = (
    "[your question",
    "[your hint",
    "[your problem",
    "[your answer",
    "your question here",
    "your hint here",
    "your problem here",
)

# A short ask with its examples as earlier turns: small models copy the shape of their own replies,
# but lose track of a format that one long message describes.
_AGAIN = "Write a different task, with its hint."
_KINDS = (
    "Vary the kind: writing, explanation, advice and planning, analysis, coding, role-play and creative work, "
    "open-ended questions, and at most one time in six, maths. Put the task in question tags and the hint in hint tags."
)
_EXAMPLES = (
    Turn(
        "assistant",
        "<question>Explain why bread dough rises.</question>\n"
        "<hint>Follow the gas from the yeast to the finished loaf.</hint>",
    ),
    Turn("user", _AGAIN),
    Turn(
        "assistant",
        "<question>Draft a note asking a neighbour to water my plants for a week.</question>\n"
        "<hint>Give the dates, and offer a favour in return.</hint>",
    ),
    Turn("user", _AGAIN),
)
DEFAULT_REQUEST = (
    Turn(
        "user",
        "Invent a challenging task that a real person might give an AI assistant. Make it self-contained: it must hold "
        "all that is needed to answer it. Add a short hint that points to a good approach, and does not give the "
        f"answer away. {_KINDS} Write nothing else.",
    ),
    *_EXAMPLES,
)
REQUEST_OF_0_4 = (
    Turn("user", f"Invent a task for an AI assistant, and a short hint that would improve its answer. {_KINDS}"),
    *_EXAMPLES,
)
"""The request that the runs of 0.4.0 began with, and go on with."""


@dataclass(frozen=True)
class Proposal:
    question: str
    hint: str

    @property
    def hinted_question(self) -> str:
        return f"{self.question}\n\nHint: {self.hint}"


def parse_proposal(text: str) -> Proposal | None:
    """The last complete block of each kind, or None if one is missing, empty or a placeholder."""
    blocks = _last_block(text, "question"), _last_block(text, "hint")
    if not all(blocks) or any(placeholder in block.lower() for block in blocks for placeholder in _PLACEHOLDERS):
        return None
    return Proposal(*blocks)


def _last_block(text: str, tag: str) -> str:
    # A block runs from the first opening tag after the previous block. Splitting finds it in linear time.
    for before_closing in reversed(text.split(f"</{tag}>")[:-1]):
        _, opened, block = before_closing.partition(f"<{tag}>")
        if opened:
            return block.strip()
    return ""
