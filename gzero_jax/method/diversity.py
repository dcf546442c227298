"""The share of a batch that says much the same as each question."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.helpers import extract_word_ngrams
from scipy.cluster import hierarchy
from scipy.spatial import distance

_ORDERS = range(1, 5)
_INVALID = "__INVALID__"
# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3001-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003134f"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")

Ngrams = list[Counter[str]]


def ngrams(text: str) -> Ngrams:
    words = _WORD.findall(text)
    return [extract_word_ngrams(words, order) for order in _ORDERS]


def bleu(hypothesis: Ngrams, reference: Ngrams) -> float:
    """Sentence BLEU-4 in [0, 1], smoothed as NLTK's method 1."""
    score = BLEU.compute_bleu(
        correct=[(ours & theirs).total() for ours, theirs in zip(hypothesis, reference, strict=True)],
        total=[max(1, counts.total()) for counts in hypothesis],
        sys_len=hypothesis[0].total(),
        ref_len=reference[0].total(),
        smooth_method="floor",
        smooth_value=0.1,
    )
    return score.score / 100


def cluster_shares(questions: Sequence[str | None], threshold: float) -> list[float]:
    """The size of each question's cluster over the size of the batch. None stands for an invalid proposal."""
    if len(questions) < 2:
        return [1.0] * len(questions)
    counts = [ngrams(_INVALID if question is None else question) for question in questions]
    distances = np.zeros((len(questions), len(questions)))
    for i, j in itertools.combinations(range(len(questions)), 2):
        # BLEU-4 rates a one-word question far from itself, which would make repeating it free.
        if questions[i] is None or counts[i] != counts[j]:
            distances[i, j] = max(0.0, 1 - bleu(counts[i], counts[j]))
    tree = hierarchy.linkage(distance.squareform(distances, checks=False), method="average")
    labels = hierarchy.fcluster(tree, max(0.0, np.nextafter(threshold, -1)), criterion="distance")
    return (np.bincount(labels)[labels] / len(questions)).tolist()
