"""`TrainablePolicy` on a mesh: one frozen base, an adapter per role, and one optimiser at a time."""

import copy
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gzero_jax.engine.adapters import place_adapter, stack_for_inference
from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.mesh.hardware import release_freed_memory
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.profiling import Profiler, compile_seconds
from gzero_jax.engine.sampling.sampler import Sampler
from gzero_jax.engine.training import scoring
from gzero_jax.engine.training.head import Predictions
from gzero_jax.engine.training.objective import Linearised, Objective, linearise
from gzero_jax.engine.training.step import (
    AdamState,
    StepSizes,
    adam_step,
    add_gradient,
    fresh_adam,
    gradient_norm,
    zeros_like,
)
from gzero_jax.errors import UserError, explaining_memory_errors
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress, TokenKind
from gzero_jax.model.lora import Adapter, is_zero
from gzero_jax.model.multi_lora import LoraStack
from gzero_jax.model.weights import load_decoder
from gzero_jax.policy import (
    ChunkSizes,
    Counters,
    Example,
    LogProbs,
    OptimizerStep,
    Request,
    Role,
    Samples,
    SequenceGroup,
    StopRule,
    TopLogprobs,
    UpdateResult,
    check_finite,
)
from gzero_jax.policy.losses import Loss
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.scheduling.block_manager import BASE_MODEL
from gzero_jax.scheduling.packing import MicroBatch, is_split, pack


class JaxPolicy:
    def __init__(
        self,
        model: PretrainedModel,
        plan: ExecutionPlan,
        stop_rule: StopRule,
        progress: Progress,
        profiler: Profiler | None = None,
        hosts: Hosts | None = None,
    ) -> None:
        self.hosts = hosts or Hosts()
        self.architecture = model.architecture
        self._stop_rule = stop_rule
        self._progress = progress
        progress.compile_seconds = compile_seconds
        self._profiler = profiler or Profiler(None, progress)
        self._follow(plan)
        with explaining_memory_errors(plan.advice_on_memory("loading")):
            self.decoder = load_decoder(model.stored_architecture, model.tensors, plan.weight_layout(model))
        self.adapters: dict[Role, Adapter] = {}
        """Each role's adapter. A role without one is the base model, and cannot be trained."""
        self.optimizer: AdamState | None = None
        self._runs = [self]

    def fork(self) -> "JaxPolicy":
        """A policy for another run, on the same weights and with no adapter. Either can sample for both."""
        other = copy.copy(self)
        other.adapters, other.optimizer = {}, None
        self._runs.append(other)
        return other

    def counters(self) -> Counters:
        return Counters.now(compile_seconds(), self.sampler.decode_steps)

    def take_plan(self, plan: ExecutionPlan) -> bool:
        """Goes on under a plan for other limits, with the loaded weights. False if it would shard them otherwise."""
        if plan.mesh_context.mesh != self._mesh_context.mesh:
            return False
        self._follow(plan)
        return True

    def _follow(self, plan: ExecutionPlan) -> None:
        self.plan = plan
        self.machine = plan.machine
        self.chunk_sizes = ChunkSizes(2 * plan.slots, 64 * plan.mesh_context.data_shards * plan.pack_lengths[0])
        self._mesh_context = plan.mesh_context
        self.is_coarse = plan.mesh_context.for_delta(self.architecture).precise
        self.sampler = Sampler(plan, self._stop_rule, self.hosts, self._progress, self._profiler)

    def set_adapter(self, role: Role, factors: Mapping[str, tuple[np.ndarray, np.ndarray]], scale: float) -> None:
        self.adapters[role] = place_adapter(self._mesh_context.rules("weights").put, factors, scale)

    def sample(self, queue: deque[Request], roles: Collection[Role]) -> Samples:
        release_freed_memory()
        # All adapters are stacked, in use or not, so that one program serves every mix of them.
        present = [(run, role) for run, policy in enumerate(self._runs) for role in Role if role in policy.adapters]
        lora = self._stack(self._mesh_context, (self._runs[run].adapters[role] for run, role in present))
        indices = {(run, role): index for index, (run, role) in enumerate(present) if self._runs[run].is_adapted(role)}

        def adapter_of(request: Request) -> int:
            return indices.get((request.run, request.role), BASE_MODEL)

        return self.sampler.run(self.decoder, lora, adapter_of, queue, len(roles))

    def score(self, role: Role, groups: Sequence[SequenceGroup], for_delta: bool = False) -> list[tuple[LogProbs, ...]]:
        mesh_context = self._mesh_context.for_delta(self.architecture) if for_delta else self._mesh_context
        return self._score(mesh_context, role, groups, lambda predicted: predicted.own_BT)

    def top_logprobs(self, role: Role, groups: Sequence[SequenceGroup]) -> list[tuple[TopLogprobs, ...]]:
        assert self.plan.limits.distills
        return self._score(self._mesh_context, role, groups, TopLogprobs._make)

    def reset_optimizer(self) -> None:
        self.optimizer = None

    def snapshot(self, role: Role) -> Callable[[], None]:
        adapter = self.adapters[role]  # No program donates an adapter, so this stays as it is.
        return lambda: self.adapters.update({role: adapter})

    def update(self, role: Role, examples: Sequence[Example], loss: Loss, step: OptimizerStep) -> UpdateResult:
        mesh_context = self._mesh_context
        adapter = self.adapters[role]
        linearised = self._linearise_split_examples(role, examples, loss)
        gradient = zeros_like(mesh_context, adapter)
        losses: list[Any] = [each.value for each in linearised.values()]

        def accumulate(batch: MicroBatch) -> jax.Array:
            nonlocal gradient
            shape = batch.packed.tokens_BT.shape
            save = shape[1] in self.plan.saved_lengths
            objective = Objective.of(loss, examples, shape, batch.spans, linearised, self.plan.limits.distills)
            gradient, value, logprobs_BT = add_gradient(
                mesh_context, save, self.decoder, adapter, gradient, batch.packed, objective
            )
            losses.append(value)
            return logprobs_BT

        logprobs = self._run_packed("trained", [example.group for example in examples], accumulate)
        result = UpdateResult(sum(map(float, losses)), float(gradient_norm(gradient)), logprobs)
        if not (math.isfinite(result.loss) and math.isfinite(result.gradient_norm)):
            raise UserError(
                "The loss or its gradient is not finite, so the update was not applied. "
                "Lower --challenger_lr, --dpo_lr or --distill_lr, and add --redo to start that stage again."
            )
        state = self.optimizer or fresh_adam(mesh_context, adapter)
        self.adapters[role], self.optimizer = adam_step(mesh_context, adapter, state, gradient, StepSizes.of(step))
        return result

    def _score(
        self, mesh_context: MeshContext, role: Role, groups: Sequence[SequenceGroup], keep: Callable[[Predictions], Any]
    ) -> list[tuple[Any, ...]]:
        """Only what `keep` takes of the predictions comes to the host."""
        lora = self._stack(mesh_context, [self.adapters[role]] if role in self.adapters else [])
        index = np.asarray(0 if self.is_adapted(role) else BASE_MODEL, np.int32)

        def score_micro_batch(batch: MicroBatch) -> Any:
            return keep(scoring.score(mesh_context, self.decoder, lora, index, batch.packed))

        scores = self._run_packed("scored", groups, score_micro_batch)
        for array in jax.tree.leaves(scores):
            check_finite(array)
        return scores

    def _linearise_split_examples(self, role: Role, examples: Sequence[Example], loss: Loss) -> dict[int, Linearised]:
        lengths = self.plan.pack_lengths
        split = [index for index, example in enumerate(examples) if is_split(example.group, lengths, self.plan.repeats)]
        scores = self.score(role, [examples[index].group for index in split]) if split else []
        return {
            index: linearise(self._mesh_context, loss, examples, index, logprobs, lengths[-1])
            for index, logprobs in zip(split, scores, strict=True)
        }

    def _run_packed(
        self, kind: TokenKind, groups: Sequence[SequenceGroup], program: Callable[[MicroBatch], Any]
    ) -> list[tuple[Any, ...]]:
        """Packs the groups, runs a program on each micro-batch, and cuts its arrays of [B, T, …] into the answers'."""
        release_freed_memory()
        name = "scoring" if kind == "scored" else "training"
        results: list[list[Any]] = [[None] * len(group.answers) for group in groups]
        with (
            explaining_memory_errors(self.plan.advice_on_memory("packs")),
            self._progress.task(name, sum(map(len, results))) as task,
        ):
            batches = pack(groups, self.plan.pack_shapes, self.plan.repeats)
            dispatched = ((batch, self._profiler.call(name, program, batch)) for batch in batches)
            # A result is read only once the next is dispatched, so that the device has work meanwhile.
            with_the_next: Iterator[Any] = itertools.pairwise(itertools.chain(dispatched, [None]))
            for (batch, output), _ in with_the_next:
                arrays, structure = jax.tree.flatten(jax.device_get(output))
                for span in batch.spans:
                    own = (array[span.shard, span.positions].copy() for array in arrays)
                    results[span.group][span.answer] = jax.tree.unflatten(structure, own)
                task.advance(len(batch.spans))
                self._progress.count(kind, batch.answer_tokens)
                self._progress.end_step()
                self.hosts.stop_if_asked()
        return list(map(tuple, results))

    def _stack(self, mesh_context: MeshContext, adapters: Iterable[Adapter]) -> LoraStack:
        adapters = tuple(adapters)
        return stack_for_inference(mesh_context, self.architecture, adapters) if adapters else {}

    def is_adapted(self, role: Role) -> bool:
        """Whether the role differs from the base model. An adapter that is still zero is not worth its products."""
        return role in self.adapters and not is_zero(self.adapters[role])
