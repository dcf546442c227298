"""How similar questions are, by BLEU."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.helpers import extract_word_ngrams
from scipy import sparse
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
    matches = [(ours & theirs).total() for ours, theirs in zip(hypothesis, reference, strict=True)]
    return _bleu(hypothesis, matches, reference[0].total())


def highest_bleu(questions: Sequence[str], earlier: Sequence[str]) -> list[float]:
    """Each question's BLEU with the nearest of `earlier`."""
    if not questions or not earlier:
        return [0.0] * len(questions)
    hypotheses = list(map(ngrams, questions))
    references = sorted(map(ngrams, set(earlier)), key=lambda counts: counts[0].total())
    matches = np.stack([_matches([h[n] for h in hypotheses], [r[n] for r in references]) for n in range(4)], axis=-1)
    # Among references with the same matches, the shortest costs the least brevity penalty.
    distinct = (zip(*np.unique(row, axis=0, return_index=True), strict=True) for row in matches)
    return [
        max(_bleu(hypothesis, counts.tolist(), references[first][0].total()) for counts, first in candidates)
        for hypothesis, candidates in zip(hypotheses, distinct, strict=True)
    ]


def _matches(hypotheses: Sequence[Counter[str]], references: Sequence[Counter[str]]) -> np.ndarray:
    """The clipped n-gram matches of all pairs, as one sparse product.

    A gram's k-th occurrence is a feature of its own.
    """
    features: dict[tuple[str, int], int] = {}
    texts = [
        [features.setdefault((gram, k), len(features)) for gram, count in grams.items() for k in range(count)]
        for grams in (*hypotheses, *references)
    ]
    columns = np.fromiter(itertools.chain(*texts), int)
    starts = np.cumsum([0, *map(len, texts)])
    has = sparse.csr_array((np.ones(len(columns), np.int32), columns, starts), (len(texts), len(features) + 1))
    return (has[: len(hypotheses)] @ has[len(hypotheses) :].T).toarray()


def _bleu(hypothesis: Ngrams, matches: list[int], reference_words: int) -> float:
    score = BLEU.compute_bleu(
        correct=matches,
        total=[max(1, counts.total()) for counts in hypothesis],
        sys_len=hypothesis[0].total(),
        ref_len=reference_words,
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
