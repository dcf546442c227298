"""Eight devices against one."""

import dataclasses
import math

import jax
import numpy as np
import pytest

from gzero_jax.config import EngineConfig, LoraConfig
from gzero_jax.engine.checkpoints import Checkpoints
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.errors import UserError
from gzero_jax.method.delta import DeltaScore
from gzero_jax.policy import Role, SequenceGroup, sample_all
from gzero_jax.pretrained.model import PretrainedModel
from tests import engines, tiny

pytestmark = pytest.mark.integration


def measure(policy, rollouts, preferences):
    """δ, then each loss with its gradient. The rate is 0, so that both start from the same weights."""
    answers = (engines.tokens(40),)
    (plain,), (hinted,) = policy.score(Role.SOLVER, [SequenceGroup(engines.tokens(n), answers) for n in (10, 25)])
    figures, gradients = [DeltaScore.between(plain, hinted).delta], []
    for update in (
        lambda: engines.grpo_update(policy, rollouts, 0),
        lambda: engines.dpo_update(policy, preferences, 2, 0),
    ):
        policy.reset_optimizer()
        figures.append(update().loss)
        gradients += jax.tree.leaves(engines.first_gradient(policy))
    return figures, gradients


@pytest.mark.parametrize(
    ("mesh", "fully_sharded"),
    [("2,2,2", False), pytest.param("1,8,1", False, marks=pytest.mark.slow), ("2,1,4", True)],
)
def test_delta_losses_and_gradients_do_not_depend_on_the_mesh(mesh, fully_sharded, random_model, random_adapter):
    base = engines.load(random_model)  # Its log-probabilities differ from the adapter's, so no ratio is trivially 1.
    examples = engines.rollouts(base), engines.preferences(base, engines.mixed_pairs())
    expected_figures, expected_gradients = measure(engines.load(random_model, adapter=random_adapter), *examples)

    policy = engines.load(random_model, adapter=random_adapter, mesh=mesh)
    policy.take_plan(dataclasses.replace(policy.plan, fully_sharded=fully_sharded))
    figures, gradients = measure(policy, *examples)
    assert figures == pytest.approx(expected_figures, rel=1e-5, abs=1e-5)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert engines.relative_error(gradient, expected) < 5e-5


@pytest.mark.parametrize("mesh", engines.MESHES)
def test_each_device_holds_only_its_share_of_every_matrix(mesh, random_model):
    decoder = engines.load(random_model, mesh=mesh).decoder
    layers, parts = decoder.stacks[0], math.prod(map(int, mesh.split(",")[1:]))
    linears = layers.mixer.qkv, layers.mixer.o, layers.mlp.gate_up, layers.mlp.down, decoder.head
    for weight in [decoder.embedding.get_value(), *(linear.weight.get_value() for linear in linears)]:
        assert [shard.data.size for shard in weight.addressable_shards] == [weight.size // parts] * 8


@pytest.mark.parametrize(("saved_on", "restored_on"), [("2,2,2", "1,1,1"), ("1,1,1", "1,8,1")])
def test_a_checkpoint_restores_on_another_device_count(saved_on, restored_on, random_model, random_adapter, tmp_path):
    saver, restorer = (
        engines.load(random_model, adapter=random_adapter, mesh=mesh) for mesh in (saved_on, restored_on)
    )
    engines.grpo_update(saver, engines.rollouts(saver), 1e-2)
    shardings = [leaf.sharding for leaf in jax.tree.leaves(restorer.adapters)]
    Checkpoints(saver).save(tmp_path / "checkpoint", {"step": 1})
    Checkpoints(restorer).restore(tmp_path / "checkpoint")
    jax.tree.map(np.testing.assert_array_equal, restorer.adapters, saver.adapters)
    assert [leaf.sharding for leaf in jax.tree.leaves(restorer.adapters)] == shardings


@pytest.mark.parametrize(("heads", "kv_heads", "mesh"), [(28, 4, "1,1,8"), (9, 3, "1,2,2")])
@pytest.mark.slow
def test_heads_that_the_mesh_does_not_divide_give_the_same_results(heads, kv_heads, mesh, tmp_path):
    model = tiny.save_model(
        tmp_path, "qwen2", hidden_size=8 * heads, num_attention_heads=heads, num_key_value_heads=kv_heads
    )
    tiny.with_random_lora(tiny.load_torch(model)).save_pretrained(
        adapter := tmp_path / "lora", save_embedding_layers=False
    )
    one, many = (engines.load(model, adapter=adapter, mesh=each) for each in ("1,1,1", mesh))
    many.take_plan(dataclasses.replace(many.plan, fully_sharded=False))
    examples = engines.rollouts(one), engines.preferences(one, engines.mixed_pairs())
    (expected, expected_gradients), (figures, gradients) = measure(one, *examples), measure(many, *examples)
    assert figures == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert max(map(engines.relative_error, gradients, expected_gradients)) < 1e-3

    (sample,) = sample_all(many, [engines.request(prompt := engines.tokens(70), 20)])
    np.testing.assert_allclose(
        sample.logprobs, one.score(Role.SOLVER, [SequenceGroup(prompt, (sample.token_ids,))])[0][0], atol=1e-3
    )


def choose(spec, model):
    return ExecutionPlan.for_devices(
        EngineConfig(mesh=spec),
        LoraConfig(),
        PretrainedModel.open(str(model)).architecture,
        engines.limits(99),
        jax.devices(),
    )


@pytest.mark.parametrize(
    ("spec", "shape"), [("", (1, 2, 4)), ("tensor=2,data=4", (4, 1, 2)), ("2x2x2", (2, 2, 2)), ("1,8,1", (1, 8, 1))]
)
def test_a_mesh_is_read_or_chosen(spec, shape, random_model):
    assert choose(spec, random_model).mesh_context.mesh.devices.shape == shape


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("data=3", "needs 3 devices"),
        ("model=8", "look like"),
        ("data=0", "look like"),
    ],
)
def test_a_bad_mesh_is_refused(spec, cause, random_model):
    with pytest.raises(UserError, match=cause):
        choose(spec, random_model)
