"""The scheduler's bookkeeping, against a stand-in device whose cache holds the tokens themselves."""

from collections import deque

import numpy as np
import pytest

from gzero_jax.engine.sampling.block_manager import MAX_DECODE_STEPS, PAGE_SIZE
from gzero_jax.engine.sampling.scheduler import Scheduler
from tests import engines


@pytest.mark.parametrize("seed", range(25))
def test_every_slot_reads_its_own_history_and_every_page_comes_back(seed):
    rng = np.random.default_rng(seed)
    data_shards, pages = int(rng.integers(1, 4)), int(rng.choice([7, 10, 40]))
    prompts = [engines.tokens(length) for length in (1, 5, 64, 65, 129, 150)]
    requests = [engines.request(prompts[rng.integers(6)], int(rng.integers(1, 230)), item) for item in range(30)]
    scheduler = Scheduler(
        deque(requests),
        {},
        data_shards=data_shards,
        pages=pages,
        pages_per_sequence=6,
        batch_sizes=(1, 2, 5),
        prefill_chunk=int(rng.choice([48, 128])),
    )
    cache, finished = np.full((data_shards, pages, PAGE_SIZE), -1), []

    beginnings = {prompt[:end] for prompt in prompts for end in range(len(prompt) + 1)}

    while scheduler.unfinished:
        admission = scheduler.admit()
        for shard in range(data_shards):
            for chunk in admission.prefills:
                tokens, positions, visible_until, slot_mapping, _, continued, table = (x[shard] for x in chunk)
                cache[shard].flat[slot_mapping] = tokens
                for at in np.flatnonzero(slot_mapping):
                    within_chunk = tokens[: at + 1][visible_until[: at + 1] > at]
                    seen = cache[shard, table].ravel()[: continued[at]] if continued[at] else within_chunk
                    assert len(seen) == positions[at] + 1
                    assert tuple(seen) in beginnings
            for sources, targets in admission.copies:
                cache[shard, targets[shard]] = cache[shard, sources[shard]]
        scheduled, batch = scheduler.schedule()
        assert any(scheduled)
        steps = int(rng.integers(1, MAX_DECODE_STEPS + 1))
        for shard, sequences in enumerate(scheduled):
            common = {
                tuple(table[:count])
                for table, count in zip(batch.pages_BSN[shard], batch.shared_BS[shard], strict=True)
            }
            assert len(common - {()}) <= 1
            for slot, sequence in enumerate(sequences):
                table, token, start = (
                    batch.pages_BSN[shard, slot],
                    batch.tokens_BS[shard, slot],
                    batch.positions_BS[shard, slot],
                )
                for position in range(start, start + min(steps, batch.tokens_left_BS[shard, slot])):
                    assert table[position // PAGE_SIZE] != 0
                    cache[shard, table[position // PAGE_SIZE], position % PAGE_SIZE] = token
                    beginnings.add((*sequence.request.prompt, *sequence.answer))
                    sequence.answer.append(token := int(rng.integers(1000)))
                assert cache[shard, table].ravel()[: sequence.num_cached].tolist() == [
                    *sequence.request.prompt,
                    *sequence.answer[:-1],
                ]
                if not sequence.tokens_left:
                    scheduler.shards[shard].remove(sequence)
                    finished.append(sequence.request.key.item)

    assert sorted(finished) == list(range(30))
    assert all(sorted(shard.block_manager.free_pages) == list(range(1, pages)) for shard in scheduler.shards)
