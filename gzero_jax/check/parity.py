"""The engine's numbers against NumPy's, and against one another."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gzero_jax.fallback.decoder import NumpyDecoder
from gzero_jax.policy import Exchange, LogProbs, Policy, Preference, Role, Update
from gzero_jax.pretrained.model import Pretrained
from gzero_jax.pretrained.peft import PeftAdapter

# On the mean difference in a token's log-probability. A wrong mask or position gives tenths.
_TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}
_SCORED_SAMPLES = 8

Sampled = Sequence[tuple[Exchange, LogProbs]]


class Comparison(NamedTuple):
    name: str
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value < self.limit  # NaN fails.


def compare_training(preferences: Sequence[Preference], updates: Sequence[Update], dtype: str) -> list[Comparison]:
    """The first update starts from the weights that scored the pairs, and the second shows what it did."""
    first, second = updates
    scored = [preference.reference for preference in preferences]
    return [
        Comparison("trainer against scorer", _difference(first.logprobs, scored), _TOLERANCE[dtype]),
        Comparison("loss after a DPO step", second.loss, first.loss),
    ]


def compare_sampling(
    policy: Policy, model: Pretrained, adapter: PeftAdapter, batches: Mapping[str, Sampled], dtype: str
) -> list[Comparison]:
    """NumPy is slow, so it checks one sample. The scorer, which that vouches for, checks some from all over a batch."""
    differences = {}
    for name, batch in batches.items():
        spread = np.unique(np.linspace(0, len(batch) - 1, _SCORED_SAMPLES, dtype=int))
        exchanges, sampled = zip(*(batch[index] for index in spread), strict=True)
        scored = [answers[0] for answers in policy.score(Role.SOLVER, exchanges)]
        differences[f"{name} against scorer"] = _difference(sampled, scored)
    exact = _numpy_logprobs(model, adapter, exchanges[-1])
    differences["sampler against NumPy"] = _difference(sampled[-1], exact)
    differences["scorer against NumPy"] = _difference(scored[-1], exact)
    return [Comparison(name, difference, _TOLERANCE[dtype]) for name, difference in differences.items()]


def _numpy_logprobs(model: Pretrained, adapter: PeftAdapter, exchange: Exchange) -> np.ndarray:
    """In one pass that keeps no weights, so a model of any size fits the host."""
    decoder, (answer,) = NumpyDecoder(model.architecture, model.tensors, keep_weights=False), exchange.answers
    tokens = exchange.prompt + answer[:-1]
    hidden_TD = decoder.extend(decoder.new_cache(len(tokens)), tokens, adapter)
    return decoder.logprobs(hidden_TD[-len(answer) :], adapter)[np.arange(len(answer)), list(answer)]


def _difference(these: object, those: object) -> float:
    return float(np.abs(np.asarray(these) - np.asarray(those)).mean())
