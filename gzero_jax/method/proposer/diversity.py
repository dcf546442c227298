"""How similar questions are, by BLEU, and how much a text repeats itself."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics.helpers import extract_word_ngrams
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial import distance

_ORDERS = range(1, 5)
_MATCHES_FOR_NONE = 0.1
_INVALID = "__INVALID__"
# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3001-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003134f"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")

Ngrams = list[Counter[str]]


def ngrams(text: str) -> Ngrams:
    words = _WORD.findall(text)
    return [extract_word_ngrams(words, order) for order in _ORDERS]


def repeated_share(text: str) -> float:
    """The share of a text's 4-grams that it has used before."""
    grams = ngrams(text)[-1]
    return 1 - len(grams) / grams.total() if grams else 0.0


def bleu(hypotheses: Sequence[Ngrams], references: Sequence[Ngrams]) -> np.ndarray:
    """Sentence BLEU-4 in [0, 1] of each hypothesis against each reference, smoothed as NLTK's method 1.

    It is sacreBLEU's formula, step for step, on arrays: a batch has a million pairs.
    """
    log_precisions = np.zeros((len(hypotheses), len(references)))
    any_match = np.zeros(log_precisions.shape, bool)
    for order in range(len(_ORDERS)):
        matches = _matches([each[order] for each in hypotheses], [each[order] for each in references])
        totals = np.array([[max(1, each[order].total())] for each in hypotheses])
        log_precisions += np.log(100 * np.where(matches, matches, _MATCHES_FOR_NONE) / totals)
        any_match |= matches > 0
    words = np.array([[max(1, each[0].total())] for each in hypotheses])
    reference_words = np.array([each[0].total() for each in references])
    brevity_penalty = np.exp(np.minimum(0, 1 - reference_words / words))
    return any_match * brevity_penalty * np.exp(log_precisions / len(_ORDERS)) / 100


def highest_bleu(questions: Sequence[str], earlier: Sequence[str]) -> list[float]:
    """Each question's BLEU with the nearest of `earlier`."""
    if not questions or not earlier:
        return [0.0] * len(questions)
    return bleu(list(map(ngrams, questions)), list(map(ngrams, set(earlier)))).max(axis=1).tolist()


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


def cluster_shares(questions: Sequence[str | None], threshold: float) -> list[float]:
    """The size of each question's cluster over the size of the batch. None stands for an invalid proposal."""
    if len(questions) < 2:
        return [1.0] * len(questions)
    counts = [ngrams(_INVALID if question is None else question) for question in questions]
    distances = np.maximum(0, 1 - bleu(counts, counts))
    # BLEU-4 rates a one-word question far from itself, which would make repeating it free.
    first_with: dict[tuple[frozenset[tuple[str, int]], ...], int] = {}
    twins = np.array(
        [first_with.setdefault(tuple(frozenset(n.items()) for n in each), i) for i, each in enumerate(counts)]
    )
    is_valid = np.array([question is not None for question in questions])
    distances[(twins[:, None] == twins) & is_valid[:, None]] = 0
    tree = hierarchy.linkage(distance.squareform(distances, checks=False), method="average")
    labels = hierarchy.fcluster(tree, max(0.0, np.nextafter(threshold, -1)), criterion="distance")
    return (np.bincount(labels)[labels] / len(questions)).tolist()
