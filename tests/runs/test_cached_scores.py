"""What a stage that is stopped keeps of its scoring."""

import contextlib
from unittest import mock

import numpy as np

from gzero_jax.config import RunConfig
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.policy import TOP_TOKENS, Role
from gzero_jax.runs.resume.policy import ResumablePolicy
from tests import engines


def test_top_logprobs_come_back_bit_for_bit_beside_the_scores_of_the_same_answers(random_model, tmp_path):
    groups, folder = engines.mixed_pairs(), SharedPath(tmp_path / "unfinished", Hosts())
    tokens = sum(len(answer) for group in groups for answer in group.answers)

    def stopped_try(backend):
        policy = ResumablePolicy(backend, Progress(), RunConfig())
        with contextlib.suppress(KeyboardInterrupt), policy.saving_to(folder, {}):
            results = policy.score(Role.SOLVER, groups), policy.top_logprobs(Role.SOLVER, groups)
            raise KeyboardInterrupt
        assert policy.usage.tokens["scored"] == 2 * tokens
        return results

    backend = engines.load(random_model, "numpy")
    first = stopped_try(backend)
    with mock.patch.object(backend, "top_logprobs", side_effect=AssertionError("scored again")):
        second = stopped_try(backend)
    np.testing.assert_equal(second, first)
    assert second[1][0][0].token_ids.dtype == np.int32
    assert sum(path.stat().st_size for path in folder.path.iterdir()) < 12 * TOP_TOKENS * tokens
