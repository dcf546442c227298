"""A loss on packed sequences. Each micro-batch gives its part of the whole batch's loss, so gradients simply add up.

An example whose answers lie in different packs has no loss in either. It is `linearise`d beforehand, and each of its
tokens then carries the loss's slope into its pack.
"""

import dataclasses
import functools
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.program import program
from gzero_jax.policy import TOP_TOKENS, Example, LogProbs
from gzero_jax.policy.losses import DistillLoss, Loss, LossInputs
from gzero_jax.scheduling.packing import AnswerSpan

_MOST_ANSWERS = 2
# The log-probability of what a one-hot teacher never says. It is finite, so that p · log p is 0 and not NaN.
_IMPOSSIBLE = -1e4


class Objective(NamedTuple):
    """A loss with its inputs for one micro-batch. E counts a pack's examples, of which there are at most T.

    Which loss it is, and that loss's settings, are values and not constants. So all losses share one compiled program.
    """

    loss_index: Any
    settings: tuple[Any, ...]
    """The fields of each loss, which are zero for all but the one in use."""
    ref_logprobs_BT: Any
    segment_ids_BT: Any
    """Each token's example × 2 + its answer. Other tokens have an id past the end."""
    advantages_BE: Any
    weights_BE: Any
    """Each example's weight in the batch's loss, and zero where there is no example."""
    slopes_BT: Any
    """The derivative of the loss by each log-probability of a linearised example."""
    teacher_ids_BTK: Any
    teacher_logprobs_BTK: Any
    """Both are None in a run that does not distil, whose program then has no part of that loss."""

    @classmethod
    def of(
        cls,
        loss: Loss,
        examples: Sequence[Example],
        shape: tuple[int, int],
        spans: Sequence[AnswerSpan],
        linearised: Mapping[int, "Linearised"],
        distills: bool = False,
    ) -> "Objective":
        """The objective of a batch of this `shape`, in which some of the examples' answers have these `spans`."""
        ref_logprobs_BT, advantages_BE, weights_BE, slopes_BT = np.zeros((4, *shape), np.float32)
        segment_ids_BT = np.full(shape, _MOST_ANSWERS * shape[1], np.int32)
        places: list[dict[int, int]] = [{} for _ in range(shape[0])]
        for group, answer, shard, positions in spans:
            if group in linearised:
                slopes_BT[shard, positions] = linearised[group].slopes[answer]
                continue
            place = places[shard].setdefault(group, len(places[shard]))
            example = examples[group]
            if example.ref_logprobs:
                ref_logprobs_BT[shard, positions] = example.ref_logprobs[answer]
            segment_ids_BT[shard, positions] = _MOST_ANSWERS * place + answer
            advantages_BE[shard, place] = example.advantage
            weights_BE[shard, place] = example.weight / (len(examples) if loss.reduction == "mean" else 1)

        kinds = _kinds(distills)
        index = kinds.index(type(loss))
        settings = [np.zeros(len(dataclasses.fields(each)), np.float32) for each in kinds]
        settings[index][:] = dataclasses.astuple(loss)
        inputs = ref_logprobs_BT, segment_ids_BT, advantages_BE, weights_BE, slopes_BT
        teachers = _teachers(examples, shape, spans) if distills else (None, None)
        return cls(np.int32(index), tuple(settings), *inputs, *teachers)

    def __call__(self, logprobs_BT: Array, top_BTK: Array | None = None) -> Array:
        kinds = _kinds(distills=top_BTK is not None)
        losses = [loss_type(*settings) for loss_type, settings in zip(kinds, self.settings, strict=True)]
        branches = [jax.vmap(functools.partial(_example_losses, loss)) for loss in losses]
        inputs = logprobs_BT, self.ref_logprobs_BT, self.segment_ids_BT, self.advantages_BE
        losses_BE = jax.lax.switch(self.loss_index, branches, *inputs, top_BTK, self.teacher_logprobs_BTK)
        only_a_gradient = (self.slopes_BT * (logprobs_BT - jax.lax.stop_gradient(logprobs_BT))).sum()
        # A loss need not be finite where there is no example.
        return jnp.where(self.weights_BE > 0, self.weights_BE * losses_BE, 0).sum() + only_a_gradient


class Linearised(NamedTuple):
    """One example's part of the loss, and its derivative by the log-probabilities of each answer."""

    value: float
    slopes: list[LogProbs]


def linearise(
    mesh_context: MeshContext,
    loss: Loss,
    examples: Sequence[Example],
    index: int,
    logprobs: Sequence[LogProbs],
    longest_answer: int,
) -> Linearised:
    """Linearises one of the examples at its answers' `logprobs`."""
    logprobs_BT = np.zeros((1, _MOST_ANSWERS * longest_answer), np.float32)
    spans = []
    for answer, own in enumerate(logprobs):
        spans.append(AnswerSpan(index, answer, 0, slice(start := answer * longest_answer, start + len(own))))
        logprobs_BT[0, spans[-1].positions] = own
    objective = Objective.of(loss, examples, logprobs_BT.shape, spans, {})
    value, slopes_BT = jax.device_get(value_and_slopes(mesh_context, objective, logprobs_BT))
    return Linearised(float(value), [slopes_BT[0, span.positions] for span in spans])


@program()
def value_and_slopes(mesh_context: MeshContext, objective: Objective, logprobs_BT: Any) -> tuple[Array, Array]:
    return jax.tree.map(mesh_context.rules("packed").replicate, jax.value_and_grad(objective.__call__)(logprobs_BT))


def _kinds(distills: bool) -> list[type[Loss]]:
    return [kind for kind in typing.get_args(Loss) if distills or kind is not DistillLoss]


def _teachers(
    examples: Sequence[Example], shape: tuple[int, int], spans: Sequence[AnswerSpan]
) -> tuple[np.ndarray, np.ndarray]:
    """The teachers' top tokens and their log-probabilities, each where its answer is packed."""
    ids_BTK = np.zeros((*shape, TOP_TOKENS), np.int32)
    logprobs_BTK = np.full(ids_BTK.shape, _IMPOSSIBLE, np.float32)
    for group, answer, shard, positions in spans:
        if teacher := examples[group].teacher:
            ids_BTK[shard, positions] = teacher.token_ids
            logprobs_BTK[shard, positions] = teacher.logprobs
        else:
            ids_BTK[shard, positions, 0] = examples[group].group.answers[answer]
            logprobs_BTK[shard, positions, 0] = 0
    return ids_BTK, logprobs_BTK


def _example_losses(
    loss: Loss, logprobs_T: Array, ref_logprobs_T: Array, segment_ids_T: Array, advantages_E: Array, *top_TK: Array
) -> Array:
    def sum_by_answer(values_T: Array) -> Array:
        sums = jax.ops.segment_sum(values_T, segment_ids_T, num_segments=_MOST_ANSWERS * len(advantages_E))
        return sums.reshape(-1, _MOST_ANSWERS).T

    return loss(LossInputs(logprobs_T, ref_logprobs_T, advantages_E, sum_by_answer, *top_TK))
