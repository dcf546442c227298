import json
import random

import pytest
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

from gzero_jax.method.proposer.diversity import bleu, cluster_shares, highest_bleu, ngrams


def test_shares_equal_those_of_the_reference(reference_data):
    batches = list(map(json.loads, (reference_data / "method" / "cluster_share.jsonl").read_bytes().splitlines()))
    assert batches
    for batch in batches:
        questions = [None if question == "__INVALID__" else question for question in batch["questions"]]
        assert cluster_shares(questions, 0.5) == batch["share"]


def test_bleu_equals_nltk_with_its_first_smoothing_method():
    rng = random.Random(0)
    for _ in range(500):
        ours, theirs = (rng.choices(["a", "A", "b", "b.", "c"], k=rng.randint(1, 12)) for _ in range(2))
        expected = sentence_bleu([theirs], ours, smoothing_function=SmoothingFunction().method1)
        assert bleu([ngrams(" ".join(ours))], [ngrams("\n".join(theirs))]).item() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Why?", "Why?"),
        ("Define entropy.", "Define  entropy."),
        ("为什么", "为什么"),
        ("请解释为什么天空在白天是蓝色的", "请解释为什么天空在白天是白色的"),
        ("空が青い理由を説明してください", "海が青い理由を説明してください"),
    ],
)
def test_short_and_unspaced_repeats_cluster(first, second):
    assert cluster_shares([first, "Name a river.", second, "写一首关于猫的诗"], 0.5) == [0.5, 0.25, 0.5, 0.25]


@pytest.mark.parametrize(("questions", "shares"), [([], []), (["Why?"], [1.0]), ([None] * 4, [0.25] * 4)])
def test_lone_and_invalid_proposals_are_clusters_of_one(questions, shares):
    assert cluster_shares(questions, 0.5) == shares


def test_a_distance_equal_to_the_threshold_does_not_merge():
    questions = ["a b c d e f", "a b c d e g"]
    distance = 1 - bleu([ngrams(questions[0])], [ngrams(questions[1])]).item()
    assert distance == pytest.approx(1 - (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25)
    assert cluster_shares(questions, distance) == [0.5, 0.5]
    assert cluster_shares(questions, distance + 1e-12) == [1.0, 1.0]


def test_questions_without_a_shared_word_stay_apart_at_the_highest_threshold():
    assert cluster_shares(["a b c d", "e f g h"], 1.0) == [0.5, 0.5]


def test_the_highest_bleu_is_the_highest_of_all_pairs():
    rng = random.Random(1)
    ours, theirs = ([" ".join(rng.choices("abcd", k=rng.randint(0, 12))) for _ in range(40)] for _ in range(2))
    expected = [max(bleu([ngrams(question)], [ngrams(other)]).item() for other in theirs) for question in ours]
    assert highest_bleu(ours, theirs) == pytest.approx(expected, abs=1e-12)
    assert highest_bleu(ours, []) == [0] * 40
