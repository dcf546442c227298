"""The tiny language that the talker is trained on, and that the fake policy speaks."""

import random

REQUEST = "Propose."
_WORDS = ["rain", "maps", "tea", "owls", "salt", "jazz", "moss", "kites", "bells", "sand", "wool", "ice"]


def words(rng, fewest, most):
    return " ".join(rng.choices(_WORDS, k=rng.randint(fewest, most)))


def proposal(rng):
    return _proposal(rng, *_question_and_hint(rng))


def training_data(count):
    """Pairs of a user's message and its reply."""
    rng = random.Random(0)
    for _ in range(count):
        question, hint = _question_and_hint(rng)
        yield REQUEST, _proposal(rng, question, hint)
        yield question, f"Well {words(rng, 1, 14)}."
        yield f"{question}\n\nHint: {hint}", f"Sure {words(rng, 1, 14)}."


def _question_and_hint(rng):
    return f"Describe {words(rng, 1, 3)}?", f"Mention {words(rng, 1, 2)}."


def _proposal(rng, question, hint):
    return f"<question>{question}</question><hint>{hint}</hint>" if rng.random() < 0.9 else "No."
