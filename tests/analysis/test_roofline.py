import dataclasses
import heapq
import statistics

import numpy as np
import pytest

from gzero_jax.cost import replay as replaying
from gzero_jax.cost import waves
from gzero_jax.cost.calibration import PublishedSpeeds, fit_speeds
from gzero_jax.cost.replay import replay
from gzero_jax.cost.roofline import Roofline, Speeds
from gzero_jax.cost.work import AssumedBatch, StageWork
from gzero_jax.hardware.machine import Machine
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.accounting.usage import Batch, TokenUsage
from tests import shapes

pytestmark = pytest.mark.integration

SIZES = Architecture.from_config(shapes.MODELS["qwen3_8b_base"]).sizes
CHIP = Speeds(bandwidth=1e12, flops=2e14, training_flops=1e14, link=1e11)


def batch(kind, answers, prompt=100, **more):
    return AssumedBatch(kind, "solver", [prompt] * len(answers), list(answers), prompt * len(answers), **more)


def steps(slots, *batches, **machine):
    return replay([StageWork("pool", batches)], Machine("", slots=slots, **machine), SIZES)[0].decode_steps


def seconds(machine, *batches, speeds=CHIP, round=1):
    work = StageWork("pool", batches, round=round)
    return Roofline(SIZES, machine, speeds).seconds(work, replay([work], machine, SIZES)[0])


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
    lengths, free_at = random.lognormal(6, 1, count).clip(1, 5000).astype(int), [0] * slots
    for length in lengths:
        heapq.heapreplace(free_at, free_at[0] + length)
    assert steps(slots, batch("sampled", lengths, after=[-1] * count)) == pytest.approx(max(free_at), rel=0.03)


@pytest.mark.parametrize("cache_tokens", [None, 12_000])
def test_skipping_the_middle_of_a_long_queue_changes_little(cache_tokens, monkeypatch):
    work = batch("sampled", np.random.default_rng(0).lognormal(5.5, 1, 1000).astype(int) + 1, hit_rates=0.2)
    machine = Machine("", slots=32, cache_tokens=cache_tokens, draft_tokens=15)
    skipping = seconds(machine, work)
    monkeypatch.setattr(waves, "_BATCHES_PLAYED", 1000)
    replaying._replay_stages.cache_clear()
    replaying._sample_alone.cache_clear()
    assert skipping != seconds(machine, work) == pytest.approx(skipping, rel=0.05)


def test_drafts_shorten_a_loop_and_recorded_ones_count_as_they_were_accepted():
    assert steps(16, batch("sampled", [8192], hit_rates=1.0), draft_tokens=15) == 512
    assert steps(16, batch("sampled", [8192], hit_rates=1.0)) == 8192
    assert steps(16, batch("sampled", [1000], accepted_drafts=[400]), draft_tokens=15) == pytest.approx(600, abs=2)


def test_the_background_takes_no_step_of_its_own_while_slots_are_idle():
    stages = [
        StageWork("challenger", [batch("sampled", [640])], times=2),
        StageWork("eval", [batch("sampled", [1500] * 3, in_background=True)]),
    ]
    assert [trace.decode_steps for trace in replay(stages, Machine("", slots=4), SIZES)] == [1280, 220]


def test_overlapping_batches_wait_for_one_tail():
    lengths = [10] * 99 + [1000]
    assert steps(128, batch("sampled", lengths), batch("sampled", lengths)) == 2000
    assert steps(128, batch("sampled", lengths), batch("sampled", lengths, overlaps=True)) == pytest.approx(
        1010, abs=32
    )


def test_one_step_is_what_the_formula_says():
    machine = Machine("", chips=2, tensor=2, slots=4, weight_bytes=2, activation_bytes=2)
    work = Batch("sampled", "solver", [1] * 4, [1] * 4, 0)
    weights, cache, all_reduces = 2 * 7.568e9 / 2e12, 4 * 0.5 * 147456 / 2e12, 4 * 72 * 4096 * 2 / 1e11
    assert seconds(machine, work)["sampling"] == pytest.approx(weights + cache + all_reduces, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "number", "more_bytes"),
    [
        ({"adapter_parameters": 10**8}, 1, 0),
        ({"adapter_parameters": 10**8}, 2, 2e8),
        ({"adapter_parameters": 10**8, "skips_unused_lora": False}, 1, 4e8),
        ({"matrix_bytes": 1}, 1, -SIZES.body),
    ],
)
def test_a_step_reads_the_adapters_that_the_engine_reads_and_int8_as_it_is_stored(change, number, more_bytes):
    machine, work = Machine("", weight_bytes=2), Batch("sampled", "solver", [1], [1], 0)
    plain, changed = (seconds(each, work, round=number) for each in (machine, dataclasses.replace(machine, **change)))
    assert (changed["sampling"] - plain["sampling"]) * CHIP.bandwidth == pytest.approx(more_bytes)


def test_a_small_cache_costs_time():
    work = [batch("sampled", [1000] * 512)]
    roomy, tight = (seconds(Machine("", slots=128, cache_tokens=n), *work) for n in (10**6, 10**4))
    assert tight["sampling"] > 3 * roomy["sampling"]


def test_a_ledger_gives_back_the_speeds_that_made_it():
    machine, entries = Machine("", slots=64), []
    for count in (8, 500):
        batches = [batch(kind, range(1, 3 * count, 3)) for kind in ("sampled", "scored", "trained")]
        entries.append(LedgerEntry(1, "pool", machine, seconds(machine, *batches), TokenUsage(batches=batches)))
    guess = CHIP._replace(bandwidth=3e12, flops=1e14, training_flops=5e14)
    assert fit_speeds(entries, SIZES, guess) == pytest.approx(CHIP, rel=0.01)
