"""The losses that `TrainablePolicy.update` takes.

A loss is a frozen dataclass whose fields are numbers. Calling it gives each example's loss. It is written against the
array API, so it runs in NumPy as well as inside the engine's compiled training step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

Array = Any

# In float32, one minus a sum of probabilities is rounding noise below about this.
_SMALLEST_TAIL = 1e-5


@dataclass(frozen=True)
class LossInputs:
    """A batch of examples, as a loss sees it."""

    logprobs: Array
    """[tokens]: the log-probabilities under the policy that is being trained."""
    ref_logprobs: Array
    """[tokens]: each example's `ref_logprobs`."""
    advantages: Array
    """[examples]"""
    sum: Callable[[Array], Array]
    """Adds up a value over each answer's tokens: [tokens] -> [2 answers, examples]."""
    top_logprobs: Array = None
    """[tokens, top tokens]: those of the teacher's likeliest tokens, under the policy that is being trained."""
    teacher_logprobs: Array = None
    """[tokens, top tokens]: the teacher's own."""

    @property
    def xp(self) -> Any:
        """`numpy` or `jax.numpy`, whichever the arrays belong to."""
        return self.logprobs.__array_namespace__()

    def mean(self, values: Array) -> Array:
        """Averages a value over each answer's tokens: [tokens] -> [2 answers, examples]."""
        lengths = self.sum(self.xp.ones_like(values))
        return self.sum(values) / self.xp.maximum(lengths, 1)

    def log_sigmoid(self, x: Array) -> Array:
        return -self.xp.logaddexp(0.0, -x)


@dataclass(frozen=True)
class GrpoLoss:
    """−advantage · Σ_t p_t / p_sampled,t, summed over the rollouts. There is no clipping and no KL term."""

    reduction: ClassVar[str] = "sum"

    def __call__(self, batch: LossInputs) -> Array:
        ratios = batch.xp.exp(batch.logprobs - batch.ref_logprobs)
        return -batch.advantages * batch.sum(ratios)[0]


@dataclass(frozen=True)
class DpoLoss:
    """−log σ(β · (r(chosen) − r(rejected))), averaged over the pairs. r is an answer's mean log(p / p_ref)."""

    beta: float
    nll_weight: float = 0.0
    """The weight of the chosen answer's mean negative log-likelihood, which the paper does not have."""
    reduction: ClassVar[str] = "mean"

    def __call__(self, batch: LossInputs) -> Array:
        chosen, rejected = batch.mean(batch.logprobs - batch.ref_logprobs)
        chosen_nll = -batch.mean(batch.logprobs)[0]
        return -batch.log_sigmoid(self.beta * (chosen - rejected)) + self.nll_weight * chosen_nll


@dataclass(frozen=True)
class DistillLoss:
    """mean_t KL(teacher ‖ student) over the teacher's top tokens and its tail, averaged over the answers.

    The tail is all other tokens, taken as one (`distillation_add_tail` in TRL). So the loss is a lower bound of the
    full KL, and it leaves a student alone where that agrees with the teacher. Renormalising only the teacher's top
    tokens, as tinker-cookbook does, would sharpen the student even there. Renormalising both, as TRL does by default,
    would not see the mass that the student puts elsewhere.
    """

    reduction: ClassVar[str] = "mean"

    def __call__(self, batch: LossInputs) -> Array:
        xp = batch.xp
        teacher, student = xp.exp(batch.teacher_logprobs), xp.exp(batch.top_logprobs)
        top = (teacher * (batch.teacher_logprobs - batch.top_logprobs)).sum(axis=-1)
        teacher_tail, student_tail = (xp.maximum(1 - each.sum(axis=-1), 0) for each in (teacher, student))
        tail = teacher_tail * xp.log((teacher_tail + _SMALLEST_TAIL) / (student_tail + _SMALLEST_TAIL))
        return batch.mean(top + tail)[0]


Loss = GrpoLoss | DpoLoss | DistillLoss
"""Every loss. The engine compiles one training step for all of them."""
