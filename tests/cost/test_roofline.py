import dataclasses
import heapq
import statistics

import numpy as np
import pytest

from gzero_jax.hardware.machine import Machine
from gzero_jax.hardware.prices import read_toml
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.pricing.assumptions import log_normal
from gzero_jax.pricing.calibration import PUBLISHED, fit_speeds, left_out_errors, published_points
from gzero_jax.pricing.decoding import Decoding, histograms
from gzero_jax.pricing.roofline import Roofline, Speeds
from gzero_jax.pricing.workload import StageWork, Workload
from gzero_jax.runs.accounting.ledger import LedgerEntry
from gzero_jax.runs.accounting.usage import Batch, TokenUsage
from gzero_jax.scheduling.block_manager import MAX_DECODE_STEPS, MAX_NEW_TOKENS, Sequence
from gzero_jax.scheduling.config import SchedulerConfig
from gzero_jax.scheduling.drafts import expected_drafts
from gzero_jax.scheduling.scheduler import Scheduler
from tests import engines, shapes

pytestmark = pytest.mark.integration

SIZES = Architecture.from_config(shapes.MODELS["qwen3_8b_base"]).sizes
CHIP = Speeds(bandwidth=1e12, flops=2e14, training_flops=1e14, link=1e11)


def batch(kind, answers, prompt=100, **more):
    return Batch(kind, "solver", [prompt] * len(answers), list(answers), prompt * len(answers), **more)


def steps_of_each(stages, machine):
    found = histograms(Workload(stages, 1, is_assumed=False), machine, SIZES)
    return [sum(decoding.steps for decoding in histogram.values()) for histogram in found]


def steps(slots, *batches, **machine):
    return steps_of_each([StageWork("pool", batches)], Machine("", slots=slots, **machine))[0]


def seconds(machine, *batches, sizes=SIZES, **more):
    work = StageWork("pool", batches, **more)
    (histogram,) = histograms(Workload([work], 1, is_assumed=False), machine, sizes)
    return Roofline(sizes, machine, CHIP).seconds(work, histogram)


def test_each_published_speed_is_predicted_from_the_others_and_has_no_say_in_that():
    first, *rest = points = published_points()
    errors = left_out_errors(points)
    assert statistics.median(map(abs, errors)) < 0.3
    doubled = first._replace(ratio=lambda efficiency: first.ratio(efficiency) / 2)
    assert 1 + left_out_errors([doubled, *rest])[0] == pytest.approx((1 + errors[0]) / 2)


@pytest.mark.parametrize(
    ("name", "model"),
    [("qwen3_8b", "qwen3_8b_base"), ("llama_8b", "llama3_1_8b_instruct"), ("llama_70b", "llama3_1_70b_instruct")],
)
def test_the_published_models_have_the_sizes_of_their_configs(name, model):
    assert Sizes(*read_toml(PUBLISHED)["models"][name]) == Architecture.from_config(shapes.MODELS[model]).sizes


@pytest.mark.parametrize(("count", "slots"), [(20, 64), (200, 64), (2000, 64), (100, 1)])
def test_the_wait_for_the_longest_sample_matches_a_simulated_queue(count, slots):
    random = np.random.default_rng(count)
    lengths, free_at = random.lognormal(6, 1, count).clip(1, 5000).astype(int), [0] * slots
    for length in lengths:
        heapq.heapreplace(free_at, free_at[0] + length)
    assert steps(slots, batch("sampled", lengths, after=[-1] * count)) == pytest.approx(max(free_at), rel=0.03)


def test_drafts_shorten_a_loop_as_far_as_they_were_accepted():
    loop = batch("sampled", [8192], accepted_drafts=[8191])
    assert steps(16, loop, draft_tokens=15) == pytest.approx(512, rel=0.01)
    assert steps(16, loop) == 8192
    assert steps(16, batch("sampled", [1000], accepted_drafts=[400]), draft_tokens=15) == pytest.approx(600, rel=0.03)


def test_the_background_takes_idle_slots_until_the_solver_changes():
    grpo, dpo = StageWork("challenger", [batch("sampled", [640])], times=2), StageWork("solver", [])
    evaluation = StageWork("eval", [batch("sampled", [1500] * 3)], in_background=True)
    assert steps_of_each([grpo, evaluation], Machine("", slots=4)) == [1280, 220]
    assert steps_of_each([grpo, dpo, evaluation], Machine("", slots=4)) == [1280, 0, 1500]


def test_overlapping_batches_wait_for_one_tail():
    lengths = [10] * 99 + [1000]
    assert steps(128, batch("sampled", lengths), batch("sampled", lengths)) == 2000
    following = batch("sampled", lengths[::-1], overlaps=True, after=range(100))
    assert steps(128, batch("sampled", lengths), following) == pytest.approx(1010, abs=32)


def test_a_mixture_in_bfloat16_pays_for_the_precision_of_delta():
    mixture = Architecture.from_config(shapes.MODELS["qwen3_30b_a3b"]).sizes
    for sizes, weight_bytes, factor in ((mixture, 2, 4), (mixture, 4, 1), (SIZES, 2, 1)):
        machine, scored = Machine("", weight_bytes=weight_bytes), batch("scored", [1000])
        plain, precise = (seconds(machine, scored, sizes=sizes, delta_passes=n)["scoring"] for n in (1, 4))
        assert precise == pytest.approx(factor * plain)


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


def as_scheduled(machine, answers, hit_rates):
    """What the real scheduler does with answers that have their drafts accepted at the mean rate."""
    scheduler = Scheduler(config := SchedulerConfig.of(machine, SIZES, 1))
    wanted = {
        Sequence(engines.request((n,) * 100, 10**5)): each
        for n, each in enumerate(zip(answers, hit_rates, strict=True))
    }
    for sequence in wanted:
        scheduler.add(sequence)
    totals = {size: np.zeros(len(Decoding._fields)) for size in config.batch_sizes}
    while scheduler.unfinished:
        prefilled, schedule = sum(scheduler.admit().tokens), scheduler.schedule()
        (running,), (drafts,), size = schedule
        accepted, checked = np.transpose(
            [expected_drafts(wanted[s][1], n) for s, n in zip(running, drafts, strict=True)]
        )
        left = np.array([min(each.room, wanted[each][0] - len(each.answer)) for each in running])
        needed = np.ceil(left / (1 + accepted))
        steps = min(
            MAX_DECODE_STEPS, np.sort(needed)[-scheduler.fewest_running(schedule)], *needed[left >= MAX_NEW_TOKENS]
        )
        new = np.minimum(left, np.round(steps * (1 + accepted))).astype(int)
        reads = [config.cache_reads(1 + n) * each.num_cached for each, n in zip(running, checked, strict=True)]
        totals[size] += steps, 1, new.sum(), np.minimum(needed, steps) @ reads, prefilled
        for sequence, count in zip(running, new, strict=True):
            sequence.answer.extend([0] * count)
            sequence.count_hits(count * wanted[sequence][1], count)
            if len(sequence.answer) == wanted[sequence][0]:
                scheduler.shards[0].remove(sequence)
    return {size: Decoding(*total) for size, total in totals.items()}


def test_loops_are_priced_near_what_the_scheduler_does_and_reading_once_saves_time():
    loops = np.arange(200) % 16 == 0
    answers, hit_rates = np.where(loops, 8192, log_normal(200, 500, 0.8, 8192)).astype(int), np.where(loops, 0.97, 0.22)
    work, times = StageWork("pool", [batch("sampled", answers, accepted_drafts=answers * hit_rates)]), []
    for slots_per_read in (1, 16):
        machine = Machine(
            "", slots=64, cache_tokens=100_000, weight_bytes=2, draft_tokens=15, slots_per_read=slots_per_read
        )
        times.append(
            Roofline(SIZES, machine, CHIP).seconds(work, as_scheduled(machine, answers, hit_rates))["sampling"]
        )
        assert seconds(machine, *work.batches)["sampling"] == pytest.approx(times[-1], rel=0.25)
    assert times[1] < 0.75 * times[0]
