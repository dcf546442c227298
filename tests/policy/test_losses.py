"""The losses against their formulas, in NumPy. `tests/engine/test_training.py` has their gradients against torch."""

import dataclasses

import numpy as np
import pytest

from gzero_jax.policy.losses import DistillLoss, DpoLoss, GrpoLoss, LossInputs


def inputs(logprobs, ref_logprobs, segments, advantages=(0, 0)):
    """`segments` gives each token's (answer, example)."""

    def sum_by_answer(values):
        sums = np.zeros((2, len(advantages)))
        np.add.at(sums, tuple(np.transpose(segments)), values)
        return sums

    return LossInputs(np.log(logprobs), np.log(ref_logprobs), np.array(advantages), sum_by_answer)


def test_grpo_sums_each_rollouts_ratios_times_its_advantage():
    batch = inputs([0.2, 0.5, 0.3], [0.1, 0.5, 0.6], [(0, 0), (0, 0), (0, 1)], advantages=[2, -1])
    assert GrpoLoss()(batch) == pytest.approx([-2 * (2 + 1), 0.5])


def test_dpo_normalises_by_length_and_may_add_the_chosen_answers_nll():
    batch = inputs([0.4, 0.4, 0.1], [0.2, 0.2, 0.2], [(0, 0), (0, 0), (1, 0)], advantages=[0])
    margin = 3 * (np.log(2) - np.log(0.5))
    assert DpoLoss(3)(batch) == pytest.approx([np.log1p(np.exp(-margin))])
    assert DpoLoss(3, nll_weight=2)(batch) - DpoLoss(3)(batch) == pytest.approx([-2 * np.log(0.4)])


@pytest.mark.parametrize(
    ("teacher", "student", "expected"),
    [
        ([0.6, 0.3], [0.2, 0.3], 0.6 * np.log(0.6 / 0.2) + 0.1 * np.log(0.1 / 0.5)),
        ([1.0, 1e-300], [0.2, 0.9], -np.log(0.2)),  # A one-hot teacher's other ids are padding, and may repeat.
        ([0.7, 0.3], [0.7, 0.3], 0),
    ],
)
def test_distillation_takes_the_tail_as_one_more_token(teacher, student, expected):
    tops = {"top_logprobs": np.log([student] * 2), "teacher_logprobs": np.log([teacher] * 2)}
    batch = dataclasses.replace(inputs([0.5, 0.5], [0.5, 0.5], [(0, 0), (0, 0)], advantages=[0]), **tops)
    assert DistillLoss()(batch) == pytest.approx([expected], abs=1e-4)
