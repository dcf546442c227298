import dataclasses
import heapq
import statistics

import numpy as np
import pytest

from gzero_jax.analysis.cost.calibration import PublishedSpeeds, fit_speeds
from gzero_jax.analysis.cost.roofline import Roofline, Speeds
from gzero_jax.hardware.machine import Machine
from gzero_jax.pretrained.architecture import Architecture, Sizes
from gzero_jax.runs.ledger import LedgerEntry
from gzero_jax.runs.usage import Batch, TokenUsage
from tests import shapes

pytestmark = pytest.mark.integration

SIZES = Architecture.from_config(shapes.MODELS["qwen3_8b_base"]).sizes
WEIGHTS_ONLY = Sizes(layers=1, width=0, body=1, head=0, query_width=0, kv_width=0)
CHIP = Speeds(bandwidth=1e12, flops=2e14, training_flops=1e14, link=1e11)


def batch(kind, answers, prompt=100, **more):
    return Batch(kind, "solver", [prompt] * len(answers), list(answers), prompt * len(answers), **more)


def steps(slots, *batches):
    """On a chip where a step takes one second, whatever its batch."""
    speeds = Speeds(bandwidth=1, flops=np.inf, training_flops=np.inf)
    return Roofline(WEIGHTS_ONLY, Machine("", slots=slots, weight_bytes=1), speeds).seconds(batches)["sampling"]


def test_each_published_speed_is_predicted_from_the_others():
    assert statistics.median(map(abs, PublishedSpeeds.load().left_out_errors())) < 0.3


def test_a_point_that_is_left_out_has_no_say_in_its_prediction():
    published = PublishedSpeeds.load()
    first, *rest = published.points
    doubled = dataclasses.replace(
        published, points=[first | {"tokens_per_second": 2 * first["tokens_per_second"]}, *rest]
    )
    assert 1 + doubled.left_out_errors()[0] == pytest.approx((1 + published.left_out_errors()[0]) / 2)


@pytest.mark.parametrize(
    ("name", "model"),
    [("qwen3_8b", "qwen3_8b_base"), ("llama_8b", "llama3_1_8b_instruct"), ("llama_70b", "llama3_1_70b_instruct")],
)
def test_the_published_models_have_the_sizes_of_their_configs(name, model):
    assert PublishedSpeeds.load().models[name] == Architecture.from_config(shapes.MODELS[model]).sizes


@pytest.mark.parametrize(("count", "slots"), [(20, 64), (200, 64), (2000, 64), (100, 1)])
def test_the_wait_for_the_longest_sample_matches_a_simulated_queue(count, slots):
    random = np.random.default_rng(count)
    lengths, simulated = random.lognormal(5, 1, count).clip(1, 2000).astype(int), []
    for _ in range(30):
        free_at = [0] * slots
        for length in random.permutation(lengths):
            heapq.heapreplace(free_at, free_at[0] + length)
        simulated.append(max(free_at))
    assert steps(slots, batch("sampled", lengths)) == pytest.approx(np.mean(simulated), rel=0.12)


def test_overlapping_batches_wait_for_one_tail():
    lengths = [10] * 99 + [1000]
    assert steps(128, batch("sampled", lengths), batch("sampled", lengths)) == 2000
    assert steps(128, batch("sampled", lengths), batch("sampled", lengths, overlaps=True)) == 1010


def test_one_step_is_what_the_formula_says():
    machine = Machine("", chips=2, tensor=2, slots=4, weight_bytes=2, activation_bytes=2)
    seconds = Roofline(SIZES, machine, CHIP).seconds([Batch("sampled", "", [999] * 4, [1] * 4, 0)])["sampling"]
    weights, cache, all_reduces = 2 * 7.568e9 / 2e12, 4 * 999.5 * 147456 / 2e12, 4 * 72 * 4096 * 2 / 1e11
    assert seconds == pytest.approx(weights + cache + all_reduces, rel=1e-4)


def test_a_small_cache_costs_time():
    work = [batch("sampled", [1000] * 512)]
    roomy, tight = (Roofline(SIZES, Machine("", slots=128, cache_tokens=n), CHIP).seconds(work) for n in (10**6, 10**4))
    assert tight["sampling"] > 3 * roomy["sampling"]


def test_a_ledger_gives_back_the_speeds_that_made_it():
    machine, entries = Machine("", slots=64), []
    for count in (8, 500):
        batches = [batch(kind, range(1, 3 * count, 3)) for kind in ("sampled", "scored", "trained")]
        entries.append(
            LedgerEntry(
                1, "pool", machine, Roofline(SIZES, machine, CHIP).seconds(batches), TokenUsage(batches=batches)
            )
        )
    guess = CHIP._replace(bandwidth=3e12, flops=1e14, training_flops=5e14)
    assert fit_speeds(entries, SIZES, guess) == pytest.approx(CHIP, rel=0.01)
