import numpy as np
import pytest
from scipy import special, stats

from gzero_jax.evals.intervals import Bootstrap, BootstrapEstimate

TRIALS = 400


def chances(rng, kind, accuracy, shape):
    """Each problem's chance of being solved. Their mean over all problems that could be set is `accuracy`."""
    if kind == "all or nothing":
        return (rng.random(shape) < accuracy).astype(float)
    return np.full(shape, accuracy) if kind == "alike" else rng.beta(0.3 * accuracy, 0.3 * (1 - accuracy), shape)


@pytest.mark.parametrize("kind", ["alike", "mixed", "all or nothing"])
@pytest.mark.parametrize(
    ("problems", "samples", "accuracy"),
    [(30, 32, 0.005), (30, 32, 0.02), (30, 32, 0.05), (30, 32, 0.1), (541, 1, 0.45)],
)
def test_intervals_cover_a_known_level_and_a_known_effect(kind, problems, samples, accuracy):
    rng, resamples, ones = np.random.default_rng(0), Bootstrap("task", problems), np.ones(problems)
    before = chances(rng, kind, accuracy, (TRIALS, problems))
    after = np.where(rng.random(before.shape) < 0.03, 1, before)  # Training solves a few problems outright.
    levels, changes = [], []
    for pair in zip(before, after, strict=True):
        base, trained = (resamples.share(rng.binomial(samples, p) / samples, ones) for p in pair)
        levels.append(base.level().interval)
        changes.append(trained.change_from(base).interval)
    for (lows, highs), truth in ((np.transpose(levels), accuracy), (np.transpose(changes), 0.03 * (1 - accuracy))):
        assert np.mean((lows <= truth) & (truth <= highs)) >= 0.92
        assert (highs > lows).all()


@pytest.mark.parametrize(("solved", "problems"), [(0, 30), (7, 30), (30, 30), (417, 541)])
def test_right_or_wrong_scores_get_the_clopper_pearson_interval(solved, problems):
    score = Bootstrap("task", problems).share(np.arange(problems) < solved, np.ones(problems))
    exact = stats.binomtest(solved, problems).proportion_ci()
    assert score.level().interval == pytest.approx(tuple(exact), abs=0.08 * (exact.high - exact.low))


def test_pairing_sees_a_gain_that_the_two_intervals_hide():
    resamples, ones, skill = Bootstrap("task", 541), np.ones(541), np.random.default_rng(0).normal(size=541)
    base, trained = (resamples.share(special.expit(skill + gain) > 0.5, ones) for gain in (0, 0.1))
    assert trained.level().interval[0] < base.level().interval[1]
    assert trained.change_from(base).interval[0] > 0


def test_an_average_of_independent_tasks_is_surer_than_each():
    parts = [Bootstrap(name, 200).share(np.arange(200) < 80, np.ones(200)).level() for name in "abcd"]
    assert np.ptp(BootstrapEstimate.mean(parts).interval) == pytest.approx(np.ptp(parts[0].interval) / 2, rel=0.2)


@pytest.mark.parametrize("problems", [5, 24, 300])
def test_graded_scores_get_students_interval_and_their_change_the_paired_one(problems):
    rng, resamples, ones = np.random.default_rng(0), Bootstrap("task", problems), np.ones(problems)
    before = rng.uniform(0.2, 0.7, problems)
    after = before + rng.normal(0.03, 0.01, problems)
    base, trained = (resamples.mean(each, ones) for each in (before, after))
    exact = stats.ttest_1samp(before, 0), stats.ttest_rel(after, before)
    for ours, test in zip((base.level(), trained.change_from(base)), exact, strict=True):
        low, high = test.confidence_interval()
        assert ours.interval == pytest.approx((low, high), abs=0.08 * (high - low))
    assert trained.change_from(base).interval[0] > 0


def test_a_few_graded_answers_that_moved_are_no_gain():
    resamples, before = Bootstrap("task", 30), np.full(30, 0.25)
    after = before + 0.5 * (np.arange(30) < 2)
    assert resamples.mean(after, np.ones(30)).change_from(resamples.mean(before, np.ones(30))).interval[0] < 0
