"""The engine's numbers against NumPy's, and against one another."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gzero_jax.fallback.decoder import NumpyDecoder
from gzero_jax.policy import Example, LogProbs, Policy, Role, SequenceGroup, UpdateResult
from gzero_jax.pretrained.peft import PeftAdapter

# On the mean difference in a token's log-probability. A wrong mask or position gives tenths.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}
_SCORED_SAMPLES = 8

Sampled = Sequence[tuple[SequenceGroup, LogProbs]]


class Comparison(NamedTuple):
    name: str
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value < self.limit  # NaN fails.


def compare_training(examples: Sequence[Example], updates: Sequence[UpdateResult], dtype: str) -> list[Comparison]:
    """Compares two updates with the scorer.

    The first starts from the scored weights, and the second shows its effect.
    """
    first, second = updates
    scored = [example.ref_logprobs for example in examples]
    return [
        Comparison("trainer against scorer", _difference(first.logprobs, scored), _TOLERANCE[dtype]),
        Comparison("loss after a DPO step", second.loss, first.loss),
    ]


def compare_sampling(
    policy: Policy, numpy: NumpyDecoder, adapter: PeftAdapter, batches: Mapping[str, Sampled], dtype: str
) -> list[Comparison]:
    """Compares the sampler with the scorer all over each batch, and both with NumPy on one sample, as that is slow."""
    differences = {}
    for name, batch in batches.items():
        spread = np.unique(np.linspace(0, len(batch) - 1, _SCORED_SAMPLES, dtype=int))
        groups, sampled = zip(*(batch[index] for index in spread), strict=True)
        scored = [answers[0] for answers in policy.score(Role.SOLVER, groups)]
        differences[f"{name} against scorer"] = _difference(sampled, scored)
    exact = _numpy_logprobs(numpy, adapter, groups[-1])
    differences["sampler against NumPy"] = _difference(sampled[-1], exact)
    differences["scorer against NumPy"] = _difference(scored[-1], exact)
    return [Comparison(name, difference, _TOLERANCE[dtype]) for name, difference in differences.items()]


def _numpy_logprobs(decoder: NumpyDecoder, adapter: PeftAdapter, group: SequenceGroup) -> np.ndarray:
    (answer,) = group.answers
    tokens = group.prompt + answer[:-1]
    hidden_TD = decoder.extend(decoder.new_cache(len(tokens)), tokens, adapter)
    return decoder.logprobs(hidden_TD[-len(answer) :], adapter)[np.arange(len(answer)), list(answer)]


def _difference(these: object, those: object) -> float:
    return float(np.abs(np.asarray(these) - np.asarray(those)).mean())
