"""Adapters on the later layers alone, above which the backward pass stops."""

import dataclasses

import jax
import numpy as np
import pytest

from gzero_jax.config import Config
from gzero_jax.engine.start import set_adapters, starting_adapters
from gzero_jax.policy import Role
from gzero_jax.session.limits import run_limits
from tests import engines
from tests.engine import test_lowering, test_memory

pytestmark = pytest.mark.integration
slow = pytest.mark.slow
HALF = Config().with_flags(lora_layer_share=0.5, lora_rank=4)


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        ("qwen3", "1,2,2"),
        pytest.param("smollm3", "1,1,1", marks=slow),
        pytest.param("qwen3_5", "1,1,1", marks=slow),
        pytest.param("qwen3_moe", "1,1,2", marks=slow),
    ],
)
def test_it_trains_as_a_whole_backward_pass_does_and_only_the_later_layers(family, mesh, random_of):
    policy = engines.load(random_of(family)[0], mesh=mesh)
    architecture, trained = policy.decoder.architecture, []
    for frozen_layers in (0, architecture.layers // 2):
        context = dataclasses.replace(policy.plan.mesh_context, frozen_layers=frozen_layers)
        policy.take_plan(dataclasses.replace(policy.plan, mesh_context=context))
        set_adapters(policy, starting_adapters(HALF.lora, 0, architecture))
        policy.reset_optimizer()
        examples = engines.rollouts(policy)
        for _ in range(2):
            engines.grpo_update(policy, examples, 1e-3)
        trained.append(np.concatenate(jax.tree.leaves(policy.optimizer.mu), None))
        for name, lora in policy.adapters[Role.SOLVER].items():
            is_later = [layer >= architecture.layers // 2 for layer in architecture.layers_with(name)]
            assert np.any(lora.b, axis=(1, 2)).tolist() == is_later
    assert engines.relative_error(*trained) < 1e-3


def test_a_given_adapter_is_trained_in_every_layer():
    assert run_limits(HALF, 4096).layer_share == 0.5
    assert run_limits(HALF.with_flags(adapter="any"), 4096).layer_share == 1


@pytest.fixture
def half(monkeypatch):
    for module in (test_lowering, test_memory):
        monkeypatch.setattr(
            module, "run_limits", lambda *given: dataclasses.replace(run_limits(*given), layer_share=0.5)
        )


def test_it_lowers_for_a_tpu(half):
    plan = test_lowering.plan_on("v5litepod-8")
    assert plan.mesh_context.frozen_layers == 18
    test_lowering.assert_has_its_kernels(plan, "train")


@slow
def test_no_weights_are_copied(half):
    """A copy would take 8 GiB. The estimate is that of a whole backward pass, so it has more to spare."""
    test_memory.assert_is_near_the_compiler(test_memory.QWEN3_8B, "v5litepod-4", "train", 2048, False, 3 * 2**30)
