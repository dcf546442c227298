"""The scheduler's bookkeeping, against a stand-in device whose cache holds the tokens themselves."""

from collections import deque

import numpy as np
import pytest

from gzero_jax.engine.scheduler import MAX_STEPS, PAGE, Scheduler
from tests import engines


@pytest.mark.parametrize("seed", range(25))
def test_every_slot_reads_its_own_history_and_every_page_comes_back(seed):
    rng = np.random.default_rng(seed)
    lanes, pages = int(rng.integers(1, 4)), int(rng.choice([7, 10, 40]))
    prompts = [engines.tokens(length) for length in (1, 5, 64, 65, 129, 150)]
    requests = [engines.request(prompts[rng.integers(6)], int(rng.integers(1, 230)), item) for item in range(30)]
    scheduler = Scheduler(
        deque(requests),
        {},
        lanes=lanes,
        pages=pages,
        pages_per_sequence=6,
        batch_sizes=(1, 2, 5),
        prefill_lengths=(128, 256, 384),
    )
    cache, finished = np.full((lanes, pages, PAGE), -1), []

    while scheduler.unfinished:
        while admission := scheduler.admit():
            for lane in range(lanes):
                if admission.prefill:
                    cache[lane].flat[admission.prefill.cells_RT[lane]] = admission.prefill.tokens_RT[lane]
                for sources, targets in admission.copies:
                    cache[lane, targets[lane]] = cache[lane, sources[lane]]
        seated, slots = scheduler.seat()
        assert any(seated)
        steps = int(rng.integers(1, MAX_STEPS + 1))
        for lane, jobs in enumerate(seated):
            common = {
                tuple(table[:count]) for table, count in zip(slots.pages_RSN[lane], slots.shared_RS[lane], strict=True)
            }
            assert len(common - {()}) <= 1
            for slot, job in enumerate(jobs):
                table, token, start = (
                    slots.pages_RSN[lane, slot],
                    slots.tokens_RS[lane, slot],
                    slots.positions_RS[lane, slot],
                )
                for position in range(start, start + min(steps, slots.budget_RS[lane, slot])):
                    assert table[position // PAGE] != 0
                    cache[lane, table[position // PAGE], position % PAGE] = token
                    job.answer.append(token := int(rng.integers(1000)))
                assert cache[lane, table].ravel()[: job.cached].tolist() == [*job.request.prompt, *job.answer[:-1]]
                if not job.budget:
                    scheduler.lanes[lane].release(job)
                    finished.append(job.request.key.item)

    assert sorted(finished) == list(range(30))
    assert all(sorted(lane.free) == list(range(1, pages)) for lane in scheduler.lanes)
