"""A question's task family, by a linear model over its English words. `tools.family_labeller` fits the weights."""

import functools
import itertools
import re
from pathlib import Path

import numpy as np

from gzero_jax.config import FAMILIES

WEIGHTS = Path(__file__).with_name("family_weights.npz")
OPENS = "^"
"""The prefix of the features for words that open a sentence."""

_CHARACTERS_READ = 1000
_SENTENCE_END = re.compile(r"(?<=[.!?:])\s+|\n")
_WORD = re.compile(r"[a-z0]+|[^\w\s,.'\"]")


def family_of(question: str) -> str:
    return _best_family(question[:_CHARACTERS_READ])


def features(question: str) -> set[str]:
    """A question's features: words, word pairs, how its sentences open, and how it ends. All numbers are one word."""
    text = re.sub(r"\d+", "0", question[:_CHARACTERS_READ].lower())
    sentences = list(filter(None, map(_WORD.findall, _SENTENCE_END.split(text))))
    if not sentences:
        return set()
    first = sentences[0]
    last = sentences[-1]
    found = {"", f"first:{first[0]}", f"end:{last[-1]}", *(f"last:{' '.join(last[:count])}" for count in (1, 2, 3))}
    for words in sentences:
        found |= {*words, *map(" ".join, itertools.pairwise(words)), OPENS + words[0], OPENS + " ".join(words[:2])}
        if words[-1] == "?":  # A question about "you" differs from one about "me".
            found |= {f"asks:{word}" for word in words}
    return found


@functools.lru_cache(maxsize=4096)  # The filter asks for a row's family several times.
def _best_family(question: str) -> str:
    rows, weights = _model()
    known = [rows[feature] for feature in features(question) if feature in rows]
    return FAMILIES[weights[known].sum(axis=0).argmax()] if known else "other"


@functools.cache
def _model() -> tuple[dict[str, int], np.ndarray]:
    """Each feature's row, and the weights. They are integers, so no order of adding them changes a label."""
    with np.load(WEIGHTS) as stored:
        names = stored["features"].tobytes().decode().split("\n")
        return {name: row for row, name in enumerate(names)}, stored["weights"]
