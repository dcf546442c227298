import numpy as np
import pytest

from gzero_jax.config import Config, FilterConfig
from gzero_jax.method.context import RoundContext
from gzero_jax.method.pool.filter import with_length_floor
from gzero_jax.method.proposer.reward import shortness
from gzero_jax.monitor.metrics import (
    kl_divergence,
    length_ratio,
    probe_requests,
    probe_solver,
    proposer_metrics,
    repeated_share,
    solver_metrics,
)
from gzero_jax.monitor.probes import PROBES
from gzero_jax.monitor.warnings import proposer_warnings, solver_warnings
from gzero_jax.policy import Sample
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat

BASE = {"answer_chars": 400, "length_ratio": 1, "entropy": 2.0, "repetition": 0.05, "kl_from_last": 0.0}


class Coin:
    """Answers with 500 tosses of a coin, which shows token 9 with chance `heads`."""

    def __init__(self, heads):
        self.logprobs = np.log(np.float32([1 - heads, heads]))

    def sample(self, queue, roles):
        while queue:
            request = queue.popleft()
            tosses = np.random.default_rng(request.key.entropy()).random(500) < np.exp(self.logprobs[1])
            yield request, Sample(tuple((8 + tosses).tolist()), self.logprobs[tosses.astype(int)], "length")

    def score(self, role, groups):
        return [(self.logprobs[np.subtract(group.answers[0], 8)],) for group in groups]


def test_entropy_and_kl_are_those_of_the_distributions(talker):
    chat = Chat(PretrainedModel.open(str(talker)), "auto")
    requests = probe_requests(RoundContext(None, chat, Config().rollouts, None, seed=0, round=0), PROBES)
    fair, biased = (probe_solver(Coin(heads), chat, requests) for heads in (0.5, 0.9))
    assert solver_metrics(biased)["entropy"] == pytest.approx(-0.9 * np.log(0.9) - 0.1 * np.log(0.1), rel=0.05)
    expected = 0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1)
    assert kl_divergence(Coin(0.9), requests, fair) == pytest.approx(expected, rel=0.02)
    assert kl_divergence(Coin(0.9), requests, biased) == 0


@pytest.mark.parametrize(
    ("now", "last", "words"),
    [
        ({"answer_chars": 310, "length_ratio": 0.76}, {}, None),
        ({"length_ratio": 0.72}, {}, "shrunk to 72%"),
        ({"length_ratio": 1.52}, {}, "grown"),
        ({"answer_chars": 310}, {"answer_chars": 590}, "fall under 200 next"),
        ({"entropy": 1.1}, {}, "entropy"),
        ({"repetition": 0.3}, {}, "repetition"),
        ({"kl_from_last": 0.3}, {}, "KL"),
    ],
)
def test_each_trend_has_its_warning(now, last, words):
    warnings = list(solver_warnings(BASE | now, BASE | last, BASE, floor=200))
    assert [words in warning for warning in warnings] == ([True] if words else [])


def test_an_answers_length_is_compared_with_the_bases_on_the_same_prompt():
    # SmolLM2-360M, before and after it learned one sentence. The median length fell by 29%.
    before, after = [1162, 810, 1271, 794, 273, 1187, 1231, 811], [569, 540, 1238, 826, 293, 1172, 1286, 529]
    assert length_ratio(["a" * length for length in after], before) == pytest.approx(0.98, abs=0.005)
    assert length_ratio(["a" * (length // 2) for length in before], before) == pytest.approx(0.5, abs=0.005)
    assert length_ratio([""], [0]) == 1


def test_a_proposer_that_repeats_itself_is_noticed():
    old, new = "Why is the sea so salty?", "Draft a note to my neighbour."
    assert proposer_metrics([old, old, old, new], [], 0.5) == {"diversity": pytest.approx(0.5)}
    figures = proposer_metrics([old] * 4, [old], 0.5)
    assert figures == pytest.approx({"diversity": 0.25, "overlap": 1}) and len(list(proposer_warnings(figures))) == 2


def test_repetition_shortness_and_the_floor():
    assert (repeated_share("a b c d " * 2 + "e"), repeated_share("a b")) == (pytest.approx(1 / 6), 0)
    assert (shortness("ab", "abcd"), shortness("abcd", "")) == (0, np.log(4))
    answers = ["x" * length for length in range(0, 1010, 10)]
    assert with_length_floor(FilterConfig(length_floor_percentile=25), answers).chosen_min_chars == 250
    assert with_length_floor(FilterConfig(), answers).chosen_min_chars == 100
