"""A workload's sampling, played through the engine's own scheduler with lengths in place of tokens."""

import functools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from gzero_jax.cost.waves import Answer, Wave, for_shard, skip_ahead, waves_of
from gzero_jax.cost.work import StageWork
from gzero_jax.hardware.machine import Machine
from gzero_jax.policy import Request, RngKey, Role
from gzero_jax.pretrained.sizes import Sizes
from gzero_jax.runs.stages import DPO
from gzero_jax.scheduling import block_manager
from gzero_jax.scheduling.block_manager import MAX_DECODE_STEPS, MAX_NEW_TOKENS, PAGE_SIZE
from gzero_jax.scheduling.config import SchedulerConfig
from gzero_jax.scheduling.drafts import expected_drafts
from gzero_jax.scheduling.scheduler import Scheduler

_ROLES = list(Role)
_ROUNDING = 1e-9
# A cache of so many times the mean context in each slot preempts next to nothing.
_AMPLE = 2.5
_SPARE_PAGES = 3


class Step(NamedTuple):
    """What a decode step's time depends on, besides the cache."""

    batch_size: int
    runs_by_role: tuple[int, ...]
    """For each role, how many runs have a sequence in the batch."""


@dataclass
class Trace:
    """What the data shard with the longest answers did. The others wait for it."""

    steps: dict[Step, float] = field(default_factory=lambda: defaultdict(float))
    dispatches: float = 0
    sampled: float = 0
    attended: float = 0
    """The cached tokens that were read."""
    prefilled: float = 0
    """The tokens of its chunks, with their padding."""

    @property
    def decode_steps(self) -> float:
        return sum(self.steps.values())

    def add(self, other: "Trace", times: float = 1) -> None:
        for step, count in other.steps.items():
            self.steps[step] += times * count
        for name in ("dispatches", "sampled", "attended", "prefilled"):
            setattr(self, name, getattr(self, name) + times * getattr(other, name))


def replay(stages: Sequence[StageWork], machine: Machine, sizes: Sizes) -> list[Trace]:
    """Each stage's trace, for one of its repeats. Runs that share the machine split it equally."""
    config = SchedulerConfig.of(machine, sizes, data_shards=1)
    shards = machine.chips // machine.tensor
    traces: list[Trace] = []
    for part in _while_the_solver_is_frozen(stages):
        queued = tuple(
            _Stage(
                tuple(for_shard(wave, shards, machine.runs) for wave in waves_of(work.batches)),
                work.times,
                any(batch.in_background for batch in work.batches),
            )
            for work in part
        )
        for shared in _replay_stages(config._replace(pages=_pages(config, queued)), queued):
            traces.append(Trace())
            traces[-1].add(shared, 1 / machine.runs)
    return traces


def _while_the_solver_is_frozen(stages: Sequence[StageWork]) -> Iterator[Sequence[StageWork]]:
    ends = [index + 1 for index, work in enumerate(stages) if work.stage == DPO.name]
    return (stages[start:end] for start, end in zip([0, *ends], [*ends, len(stages)], strict=True))


class _Stage(NamedTuple):
    waves: tuple[Wave, ...]
    times: float
    in_background: bool


def _pages(config: SchedulerConfig, stages: Sequence[_Stage]) -> int:
    """A machine's pages, but enough for the longest, and no more than are of use: such machines share a replay."""
    answers = [each for stage in stages for wave in stage.waves for answer in wave for each in answer.with_followers()]
    if not answers:
        return 0
    prompts, lengths = np.array([(each.prompt, each.length) for each in answers]).T
    mean_context = lengths @ (prompts + lengths / 2) / lengths.sum()
    ample = config.slots * (math.ceil(_AMPLE * mean_context / PAGE_SIZE) + _SPARE_PAGES)
    return max(min(config.pages or ample, ample), int((prompts + lengths).max()) // PAGE_SIZE + _SPARE_PAGES)


@functools.lru_cache(512)
def _replay_stages(config: SchedulerConfig, stages: tuple[_Stage, ...]) -> list[Trace]:
    background = deque(
        answer._replace(stage=index)
        for index, stage in enumerate(stages)
        if stage.in_background
        for wave in stage.waves
        for answer in wave
    )
    traces = []
    for index, (waves, times, in_background) in enumerate(stages):
        traces.append(trace := Trace())
        if in_background:
            waves = (tuple(answer for answer in background if answer.stage == index),)
            background = deque(answer for answer in background if answer.stage != index)
        while times > 0 and any(waves):
            # Once the background is used up, every repeat is like the one before.
            repeats = min(times, 1) if background else times
            for wave in waves:
                trace.add(_sample(config, wave, background) if background else _sample_alone(config, wave), repeats)
            times -= repeats
    return traces


@functools.lru_cache(512)
def _sample_alone(config: SchedulerConfig, wave: Wave) -> Trace:
    return _sample(config, wave, deque())


def _sample(config: SchedulerConfig, wave: Wave, background: deque[Answer]) -> Trace:
    """One call of the sampler. What is left of the background stays in it."""
    if not wave:
        return Trace()
    wave, skipped = skip_ahead(wave, config.slots, config.pages * PAGE_SIZE)
    device = _Device(config, wave, background)
    busy, trace = Trace(), Trace()
    while device.waited_for:
        device.dispatch(busy if device.waited_for > config.slots else trace)
    background.clear()
    background.extend(each.paused() for each in cast(list[_Sequence], device.scheduler.in_background()))

    trace.add(busy)
    if skipped.sampled:
        like_the_busy = Trace(busy.steps, busy.dispatches)
        trace.add(like_the_busy, skipped.sampled / busy.sampled)
        trace.add(Trace({}, 0, skipped.sampled, skipped.attended, skipped.prefilled))
    return trace


class _Sequence(block_manager.Sequence):
    """A sequence of zeros."""

    def __init__(self, answer: Answer, number: int, in_background: bool) -> None:
        prompt = (-1 if answer.shares_prompt else number,) * answer.prompt
        request = Request(_ROLES[answer.role], prompt, answer.length, 0, RngKey(0, 0, "", number))
        super().__init__(request, answer.run * len(_ROLES) + answer.role, in_background, hit_rate=answer.hit_rate)
        self.source = answer
        self.carry = 0.0
        """The fraction of a token that its last dispatch came to."""
        self.grow(answer.done)

    def grow(self, tokens: int) -> None:
        self.answer.frombytes(bytes(tokens * self.answer.itemsize))

    def paused(self) -> Answer:
        return self.source._replace(done=len(self.answer))


class _Device:
    """What a replica and its decode program do with the scheduler's decisions."""

    def __init__(self, config: SchedulerConfig, wave: Wave, background: Iterable[Answer]) -> None:
        self.scheduler = Scheduler(config)
        self.waited_for = self._added = 0
        self._has_recorded_drafts = config.draft_tokens and any(each.is_recorded for each in (*wave, *background))
        self._add(wave, in_background=False)
        self._add(background, in_background=True)

    def dispatch(self, trace: Trace) -> None:
        scheduler, chunk = self.scheduler, self.scheduler.config.prefill_chunk
        trace.prefilled += math.ceil(max(scheduler.admit().tokens) / chunk) * chunk
        schedule = scheduler.schedule()
        running = cast(list[_Sequence], schedule.sequences[0])
        speeds, reads = self._speeds(running, schedule.drafts[0])
        room, carry, cached = np.array([(each.room, each.carry, each.num_cached) for each in running]).T
        own_steps = np.maximum(1, np.ceil((room - carry) / speeds - _ROUNDING))
        too_few_run = np.sort(own_steps)[-scheduler.fewest_running(schedule)]
        steps = min(MAX_DECODE_STEPS, too_few_run, math.ceil(MAX_NEW_TOKENS / speeds.max()))
        counts, carry = np.divmod(np.minimum(room, carry + steps * speeds + _ROUNDING), 1)

        adapters = {sequence.adapter for sequence in running}
        runs = tuple(sum(each % len(_ROLES) == role for each in adapters) for role in range(len(_ROLES)))
        trace.steps[Step(schedule.batch_size, runs)] += float(steps)
        trace.dispatches += 1
        trace.sampled += float(counts.sum())
        trace.attended += float(np.minimum(steps, own_steps) * reads @ (cached + counts / 2))
        for sequence, count, fraction in zip(running, counts.astype(int).tolist(), carry.tolist(), strict=True):
            sequence.grow(count)
            sequence.carry = fraction
            if not sequence.tokens_left:
                scheduler.shards[0].remove(sequence)
                self.waited_for -= not sequence.in_background
                self._add(sequence.source.followers, in_background=False)

    def _speeds(self, running: list[_Sequence], drafts: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each sequence's tokens in a step, and how often the step reads its cache."""
        accepted, checked = np.zeros((2, len(running)))
        for index in np.flatnonzero(drafts).tolist():
            accepted[index], checked[index] = expected_drafts(running[index].hit_rate, drafts[index])
        if self._has_recorded_drafts:
            for index, each in enumerate(running):
                accepted[index] = each.hit_rate / (1 - each.hit_rate) if each.source.is_recorded else accepted[index]
        return 1 + accepted, 1 + checked

    def _add(self, answers: Iterable[Answer], in_background: bool) -> None:
        for answer in answers:
            self._added += 1
            self.waited_for += not in_background
            self.scheduler.add(_Sequence(answer, self._added, in_background))
