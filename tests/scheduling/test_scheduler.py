"""The scheduler's bookkeeping, against a stand-in device whose cache holds the tokens themselves."""

import numpy as np
import pytest

from gzero_jax.engine.sampling.batches import DecodeBatch, PrefillBatch, own_slots, side_by_side
from gzero_jax.scheduling.block_manager import PAGE_SIZE, Sequence
from gzero_jax.scheduling.config import SchedulerConfig
from gzero_jax.scheduling.scheduler import Scheduler
from tests import engines

ROOMY = SchedulerConfig(1, 1000, (4, 16, 64), 64, draft_tokens=15, slot_cost=1 / 64, context_cost=1e-4)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_every_slot_reads_its_own_history_and_every_page_and_state_comes_back(seed, recurrent):
    rng = np.random.default_rng(seed)
    data_shards, pages, chunk = int(rng.integers(1, 4)), int(rng.choice([7, 10, 40])), int(rng.choice([48, 128]))
    prompts = [engines.tokens(length) for length in (1, 5, 64, 65, 129, 150)]
    prompts += [engines.tokens(150)[:shared] + engines.tokens(9, seed) for shared in (64, 100, 128) for seed in (1, 2)]
    requests = [engines.request(prompts[rng.integers(12)], int(rng.integers(1, 230)), item) for item in range(30)]
    waiting = [Sequence(request, in_background=rng.random() < 0.4) for request in requests]
    rows = int(rng.choice([5, 7])) * recurrent
    config = SchedulerConfig(data_shards, pages, (1, 2, 5), chunk, 3, rng.choice([0, 0.3]), states=rows)
    scheduler = Scheduler(config._replace(slots_per_read=4, context_cost=0.1) if seed % 3 == 0 else config)
    states = [dict.fromkeys(range(rows), (-1,)) for _ in range(data_shards)]
    cache, finished = np.full((data_shards, pages, PAGE_SIZE), -1), []

    beginnings = {prompt[:end] for prompt in prompts for end in range(len(prompt) + 1)}

    while waiting or scheduler.unfinished:
        for _ in range(min(len(waiting), rng.integers(1, 9))):
            scheduler.add(waiting.pop())
        admission = scheduler.admit()
        for shard in range(data_shards):
            for sources, targets in side_by_side(admission.prefix_copies):
                cache[shard, targets[shard]] = cache[shard, sources[shard]]
            for batch in PrefillBatch.all_of(admission, chunk, 6):
                tokens, positions, visible_until, slot_mapping, _, counts, table, row = (x[shard] for x in batch)
                cache[shard].flat[slot_mapping] = tokens
                for at in np.flatnonzero(slot_mapping):
                    within_chunk = tokens[: at + 1][visible_until[: at + 1] > at]
                    in_cache = cache[shard, table][np.arange(PAGE_SIZE) < counts[at, :, None]]
                    seen = in_cache if counts[at].any() else within_chunk
                    assert len(seen) == positions[at] + 1
                    assert tuple(seen) in beginnings
                    states[shard][row[at]] = (*states[shard].get(row[at], ())[: positions[at]], tokens[at])
            for sources, targets in side_by_side(admission.state_copies):
                states[shard][targets[shard]] = states[shard][sources[shard]]
            for sources, targets in side_by_side(admission.page_copies):
                cache[shard, targets[shard]] = cache[shard, sources[shard]]
        schedule = scheduler.schedule()
        batch = DecodeBatch.of(schedule, 6, 1)
        assert any(schedule.sequences)
        new_tokens = int(rng.choice([1, 9, 32, 128]))
        for shard, sequences in enumerate(schedule.sequences):
            tables, counts = batch.pages_BSN[shard], batch.shared_BS[shard]
            for table, count, start in zip(tables, counts, batch.positions_BS[shard], strict=True):
                assert (table[:count] == tables[counts.argmax(), :count]).all() and count * PAGE_SIZE <= start
            for slot, sequence in zip(own_slots(schedule.drafts[shard]), sequences, strict=True):
                at = shard, slot
                table, (token,), start = batch.pages_BSN[at], batch.history_BSW[at], batch.positions_BS[at]
                assert batch.tokens_left_BS[at] >= min(32, sequence.tokens_left)
                if recurrent and start:
                    assert states[shard][batch.states_BS[at]] == (*sequence.request.prompt, *sequence.answer)[:-1]
                for position in range(start, start + min(new_tokens, batch.tokens_left_BS[at])):
                    assert table[position // PAGE_SIZE] != 0
                    cache[shard, table[position // PAGE_SIZE], position % PAGE_SIZE] = token
                    sequence.answer.append(token := int(rng.integers(1000)))
                    beginnings.add((*sequence.request.prompt, *sequence.answer[:-1]))
                assert cache[shard, table].ravel()[: sequence.num_cached].tolist() == [
                    *sequence.request.prompt,
                    *sequence.answer[:-1],
                ]
                states[shard][batch.states_BS[at]] = (*sequence.request.prompt, *sequence.answer[:-1])
                if not sequence.tokens_left:
                    scheduler.shards[shard].remove(sequence)
                    finished.append(sequence.request.key.item)

    assert sorted(finished) == list(range(30))
    assert all(sorted(shard.block_manager.free_pages) == list(range(1, pages)) for shard in scheduler.shards)
    assert all(sorted(shard.block_manager.free_states) == list(range(rows)) for shard in scheduler.shards)


def added(scheduler, count, prompt=10, **fields):
    sequences = [Sequence(engines.request(engines.tokens(prompt, seed), 500), **fields) for seed in range(count)]
    for sequence in sequences:
        scheduler.add(sequence)
    return sequences


def next_schedule(scheduler):
    scheduler.admit()
    return scheduler.schedule()


@pytest.mark.parametrize("pages", [1000, 90], ids=["takes its slots", "takes its pages"])
def test_the_foreground_never_waits_for_the_background(pages):
    scheduler = Scheduler(ROOMY._replace(pages=pages))
    background = added(scheduler, 100, in_background=True)
    assert next_schedule(scheduler).sequences == [background[:64]]
    foreground = added(scheduler, 60, prompt=11)
    assert next_schedule(scheduler).sequences == [foreground + background[:4]]


def test_the_background_enlarges_no_batch_whose_slots_cost_more_than_the_weights():
    scheduler = Scheduler(ROOMY._replace(slot_cost=1 / 16))
    added(scheduler, 100, in_background=True)
    added(scheduler, 2)
    assert next_schedule(scheduler).batch_size == 16


@pytest.mark.parametrize(
    ("hit_rates", "prompt", "drafts", "batch_size"),
    [
        pytest.param([0.0], 10, [0], 4, id="text that never repeats gets none"),
        pytest.param([0.3], 10, [3], 4, id="idle slots are free"),
        pytest.param([1.0], 10, [15], 16, id="a loop is worth a larger batch"),
        pytest.param([0.1, 1.0, 0.1], 10, [0, 1, 0], 4, id="but not at the cost of its neighbours"),
        pytest.param([0.2], 8000, [0], 4, id="a long cache is not read again for little"),
        pytest.param([1.0] * 64, 10, [0] * 64, 64, id="a full batch has no room"),
    ],
)
def test_drafts_go_where_they_pay(hit_rates, prompt, drafts, batch_size):
    scheduler = Scheduler(ROOMY._replace(slot_cost=1 / 16))
    for hit_rate in hit_rates:
        added(scheduler, 1, prompt, hit_rate=hit_rate)
    assert next_schedule(scheduler)[1:] == ([drafts], batch_size)


@pytest.mark.parametrize("seed", range(20))
def test_no_sequence_lies_in_more_blocks_of_slots_than_it_must(seed):
    rng = np.random.default_rng(seed)
    sizes, most = (4, 24, int(rng.choice([64, 100]))), int(rng.choice([1, 5, 15, 31]))
    scheduler = Scheduler(ROOMY._replace(slots_per_read=16, batch_sizes=sizes, draft_tokens=most))
    for _ in range(rng.choice([1, 3, 20, 120])):
        added(scheduler, 1, int(rng.choice([5, 300])), hit_rate=rng.random() ** 0.3)
    _, (drafts,), batch_size = next_schedule(scheduler)
    assert max(drafts) <= most and len(drafts) + sum(drafts) <= batch_size
    assert all(
        (slot + count) // 16 - slot // 16 == count // 16 for slot, count in zip(own_slots(drafts), drafts, strict=True)
    )


def test_a_long_loop_takes_a_whole_block_of_a_full_batch_but_not_from_the_foreground():
    for in_background, others_running in ((False, 48), (True, 64)):
        scheduler = Scheduler(ROOMY._replace(slots_per_read=16))
        (loop,) = added(scheduler, 1, 8000, hit_rate=0.97, in_background=in_background)
        others = added(scheduler, 64)
        (sequences,), (drafts,), _ = next_schedule(scheduler)
        assert sequences == [loop] * (not in_background) + others[:others_running] and sum(drafts) == 64 - len(
            sequences
        )
