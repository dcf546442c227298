"""The Proposer's request, and how its reply is read."""

import re
from dataclasses import dataclass

from gzero_jax.io.rows.sheets import FENCE
from gzero_jax.text.turns import Turn, Turns

_PLACEHOLDERS = (
    "[your question",
    "[your hint",
    "[your problem",
    "[your answer",
    "your question here",
    "your hint here",
    "your problem here",
)
_FENCES = re.compile(rf"^[ \t]*{FENCE}[ \t]*$", re.MULTILINE)

# A short ask with its examples as earlier turns: small models copy the shape of their own replies,
# but lose track of a format that one long message describes.
_AGAIN = "Write a different task, with its hint."
TASK_KINDS = (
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
        f"answer away. {TASK_KINDS} Write nothing else.",
    ),
    *_EXAMPLES,
)

QUESTION_SLOT = "{question}"
DOCUMENT_SLOT = "{document}"
_ASK_FOR_A_HINT = "Write a hint for this task:\n\n"
HINT_REQUEST = (
    Turn(
        "user",
        "I will show you tasks for an AI assistant. For each, write a short hint that points to a good approach, and "
        "does not give the answer away. Put it in hint tags, and write nothing else.\n\n"
        f"{_ASK_FOR_A_HINT}Explain why bread dough rises.",
    ),
    Turn("assistant", "<hint>Follow the gas from the yeast to the finished loaf.</hint>"),
    Turn("user", f"{_ASK_FOR_A_HINT}Draft a note asking a neighbour to water my plants for a week."),
    Turn("assistant", "<hint>Give the dates, and offer a favour in return.</hint>"),
    Turn("user", _ASK_FOR_A_HINT + QUESTION_SLOT),
)
"""The request for a hint to one of the user's questions."""
_ASK_ABOUT_A_TEXT = "Write a task about this text, with its hint:\n\n"
GROUNDED_REQUEST = (
    Turn(
        "user",
        "I will show you texts: documents, topics or example questions. For each, invent a challenging task on its "
        "subject that a real person might give an AI assistant. The assistant will not see the text, so the task must "
        "stand alone. Add a short hint that draws on the text, and does not give the answer away. Put the task in "
        "question tags and the hint in hint tags, and write nothing else.\n\n"
        f"{_ASK_ABOUT_A_TEXT}Yeast feeds on the sugars in flour and gives off gas, which the dough traps.",
    ),
    _EXAMPLES[0],
    Turn("user", f"{_ASK_ABOUT_A_TEXT}Most houseplants need water once a week, so ask for help before a long trip."),
    _EXAMPLES[2],
    Turn("user", _ASK_ABOUT_A_TEXT + DOCUMENT_SLOT),
)
"""The request for a proposal about one of the user's documents."""


def filled(request: Turns, slot: str, text: str) -> Turns:
    """The request with a text in its slot, or after its last turn if it has no slot."""
    if any(slot in turn.content for turn in request):
        return tuple(Turn(role, content.replace(slot, text)) for role, content in request)
    return (*request[:-1], Turn("user", f"{request[-1].content}\n\n{text}"))


@dataclass(frozen=True)
class Proposal:
    question: str
    hint: str

    @property
    def hinted_question(self) -> str:
        return f"{self.question}\n\nHint: {self.hint}"


def parse_proposal(text: str, question: str = "") -> Proposal | None:
    """The last complete block of each kind, or None if one is missing, empty or a placeholder.

    Where the `question` is given, only the hint is read.
    """
    blocks = [last_block(text, tag) for tag in (("hint",) if question else ("question", "hint"))]
    if not all(_FENCES.sub("", block).strip() for block in blocks):  # A Markdown fence around nothing is empty too.
        return None
    if any(placeholder in block.lower() for block in blocks for placeholder in _PLACEHOLDERS):
        return None
    return Proposal(question or blocks[0], blocks[-1])


def last_block(text: str, tag: str) -> str:
    # A block runs from the first opening tag after the previous block. Splitting finds it in linear time.
    for before_closing in reversed(text.split(f"</{tag}>")[:-1]):
        _, opened, block = before_closing.partition(f"<{tag}>")
        if opened:
            return block.strip()
    return ""
