"""Questions for a hint that the user gives: how many it calls for, how the Proposer is asked, and how it is read."""

import re

import numpy as np

from gzero_jax.method.general_prompts import GENERAL_PROMPTS
from gzero_jax.method.proposals import DOCUMENT_SLOT, filled, last_block
from gzero_jax.text.turns import Turn, Turns

_CHARACTERS_PER_QUESTION = 22
_FEWEST_FOR_A_SENTENCE = 4
_FEWEST_FOR_A_GUIDE = 64
_QUESTION = re.compile(r"[^?？؟\n]+[?？؟]")


def with_subject(subject: str, text: str) -> str:
    return f"{subject}: {text}" if subject else text


def _ask(text: str) -> Turn:
    return Turn("user", f"Write a quiz question that this sentence answers.\n\n{text}")


# Given a whole passage, a small model asks about its first sentence again and again.
SENTENCE_REQUEST = (
    _ask(
        with_subject("Lake Orrin", "The dam at the lake's northern end was finished in 1931 by the county water board.")
    ),
    Turn("assistant", "Who built the dam at Lake Orrin?"),
    _ask(with_subject("Glassmaking", "Adding soda lowers the melting point of sand to about 1,000 degrees.")),
    Turn("assistant", "What does adding soda do to the melting point of sand?"),
    _ask(
        with_subject(
            "Tern Air", "By 2004, the airline was carrying 3 million passengers a year from its hub in Bergen."
        )
    ),
    Turn("assistant", "How many passengers a year did Tern Air carry by 2004?"),
    _ask(DOCUMENT_SLOT),
)
"""The request for a question on one sentence of a passage."""

_EXAMPLE_SLOTS = ("{first example}", "{second example}")
_ANOTHER = Turn("user", "Write another message, on a different subject.")
GUIDE_REQUEST = (
    Turn(
        "user",
        f"An assistant works by this guide:\n\n{DOCUMENT_SLOT}\n\nDo not follow the guide yourself. Write a message "
        "that one of this assistant's users might send: a question or a request. Write nothing else.",
    ),
    Turn("assistant", _EXAMPLE_SLOTS[0]),
    _ANOTHER,
    Turn("assistant", _EXAMPLE_SLOTS[1]),
    _ANOTHER,
)
"""The request for a question that fits a guide."""


def questions_for_sentence(sentence: str) -> int:
    return max(_FEWEST_FOR_A_SENTENCE, len(sentence) // _CHARACTERS_PER_QUESTION)


def questions_for_guide(guide: str) -> int:
    return _FEWEST_FOR_A_GUIDE + len(guide) // _CHARACTERS_PER_QUESTION


def with_examples(request: Turns, number: int) -> Turns:
    """The request with two general prompts as its examples. They differ with `number`, and so vary the questions."""
    if request == GUIDE_REQUEST:
        for slot, example in zip(
            _EXAMPLE_SLOTS, np.random.default_rng(number).permutation(GENERAL_PROMPTS), strict=False
        ):
            request = filled(request, slot, str(example))
    return request


def parse_question(text: str, is_finished: bool, needs_question_mark: bool) -> str:
    """The question in a reply: its last `<question>` block, or else its first whole line. Empty if there is none."""
    if tagged := last_block(text, "question"):
        return tagged
    if needs_question_mark:
        return found[0] if (found := _QUESTION.match(text.strip())) else ""
    line, line_break, _ = text.strip().partition("\n")
    return line.strip() if line_break or is_finished else ""
