"""A judge's prose is read rightly, or not at all."""

import pytest

from gzero_jax.evals.judges.replies import read_letter

FOR_B = [
    "B",
    "**B**.",
    "[[B]]",
    "2",
    "Reply B",
    "Answer: B",
    "The better reply is B.",
    "B is better than A, because it is correct.",
    "B\n\nIt covers more. A longer reply is not needed.",
    "A is short. B is thorough. Therefore, B is the better reply.",
    "Reply A: incorrect. Reply B: correct. So B",
    "I prefer Reply B over Reply A.",
    r"\boxed{B}",
]
UNREADABLE = [
    "",
    "A banana",
    "A or B",
    "A and B are equally good.",
    "Neither A nor B is better.",
    "A is not better.",
    "I don't think A is better.",
    "Is A better?",
    "Reply A: incorrect.",
    "Reply A\nIt is wrong.",
    "A. It is wrong.\nB. It is right.",
    "A is better. On second thought, reply B has the facts.",
    "A is better at style, but B is correct.",
    "1. Both are polite.",
    "1. Accuracy: the second wins.",
    "Answer: A\nAnswer: B",
]


@pytest.mark.parametrize("text", FOR_B)
def test_a_declared_verdict_is_read_for_either_letter(text):
    mirrored = text.replace("A longer", "One longer").replace("Answer", "answer").translate(str.maketrans("AB2", "BA1"))
    assert (read_letter(text), read_letter(mirrored)) == ("B", "A")


@pytest.mark.parametrize("text", UNREADABLE)
def test_anything_less_is_unreadable(text):
    assert read_letter(text) is None
