import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from benchmarks.families import SHAPES
from gzero_jax.config import Config
from gzero_jax.engine import signatures
from gzero_jax.engine.mesh.hardware import Hardware
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.hardware.accelerators import accelerator_named
from gzero_jax.model import cpu
from gzero_jax.model.cpu import LayerMatrices
from gzero_jax.model.weights import abstract_decoder
from gzero_jax.policy import Role, SequenceGroup, TokenLimits
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.model import PretrainedModel
from tests import engines

RANDOM = np.random.default_rng(0)
# Small integers are exact in every dtype. No number of blocks divides 23 rows.
STACK = RANDOM.integers(-127, 128, (3, 23, 16))
KEPT = {
    "unstacked": lambda dtype: tuple(jnp.asarray(matrix, dtype) for matrix in STACK),
    "bits": lambda _: jnp.asarray(cpu.as_bits(STACK.astype(jnp.bfloat16))),
    "int8": lambda _: jnp.asarray(STACK, jnp.int8),
}


def rounded(x, dtype):
    return torch.from_numpy(x).to(getattr(torch, dtype)).double().numpy()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kept", KEPT)
def test_every_way_to_keep_the_layers_gives_the_same_products(kept, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "_BLOCK_WEIGHTS", 80)

    @jax.jit
    def products(matrices, layer, x, dy):
        weights = LayerMatrices(matrices, layer)
        y, pull_back = jax.vjp(lambda x: cpu.frozen_matmul(x, weights, dtype, weights_first=False), x)
        return y, *(cpu.frozen_matmul(each, weights, dtype, weights_first=True) for each in (x, x[:1])), *pull_back(dy)

    x, dy = (RANDOM.normal(size=(2, 12, width)).astype(np.float32) for width in (16, 23))
    for layer, matrix in enumerate(STACK):
        y = rounded(x, dtype) @ matrix.T
        expected = y, y, y[:1], rounded(dy, dtype) @ matrix
        for ours, theirs in zip(products(KEPT[kept](dtype), layer, x, dy), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)


def plan_for(model, limits, **flags):
    config = Config().with_flags(**flags)
    return ExecutionPlan.for_devices(config.engine, config.lora, model.architecture, limits, jax.devices()[:1])


def test_no_program_copies_a_matrix(talker):
    model = PretrainedModel.open(str(talker))
    plan = plan_for(model, engines.limits(256), dtype="bfloat16", decode_slots=3)
    decoder = abstract_decoder(model.stored_architecture, plan.weight_layout(model))
    shapes = [decoder.stacks[0].mlp.gate_up.projection.shape, decoder.head.projection.shape]
    matrices = "|".join(f"{rows},{columns}|{columns},{rows}" for rows, columns in shapes)
    for signature in (
        *signatures.sampling(plan, decoder, [], frozenset()),
        *signatures.scoring_of(plan, decoder, None),
    ):
        program = signature.trace().lower().compile().as_text()
        makers = set(
            re.findall(rf"^ +%\S+ = bf16\[(?:{matrices})\]\S* (fusion|copy|parameter)\(", program, re.MULTILINE)
        )
        assert makers == {"parameter"}


def test_the_cache_follows_the_number_of_prompts(talker):
    model = PretrainedModel.open(str(talker))
    tokens = [plan_for(model, TokenLimits(512, sequences=count)).machine.cache_tokens for count in (1, 5, 16, 17, 999)]
    assert tokens == [384 * slots + 64 for slots in (4, 16, 16, 64, 64)]


@pytest.mark.integration
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int8_is_kept_in_16_bits_only_where_there_is_room_and_scores_the_same(talker, dtype):
    roomy = engines.load(talker, dtype=dtype, quantize="int8")
    plan = engines.changed(roomy.plan, hardware={"memory": 3 * roomy.plan.memory.weights})
    cramped = type(roomy)(PretrainedModel.open(str(talker)), plan, engines.NEVER, roomy.sampler.progress)
    groups = [SequenceGroup(engines.tokens(9), (engines.tokens(30),))]

    kept = (jax.tree.leaves(each.decoder.stacks[0].mlp.down.weight)[0].dtype for each in (roomy, cramped))
    assert list(kept) == [jnp.bfloat16 if dtype == "bfloat16" else jnp.uint16, jnp.int8]
    assert [each.plan.machine.matrix_bytes for each in (roomy, cramped)] == [2, 1]
    np.testing.assert_allclose(roomy.score(Role.SOLVER, groups), cramped.score(Role.SOLVER, groups), atol=1e-5)


@pytest.mark.parametrize(("experts", "tokens"), [(8, 512), (60, 1024), (128, 2048)])
def test_a_pack_gives_each_expert_enough_rows_on_a_cpu_and_stays_as_it_is_on_a_tpu(experts, tokens):
    model = Architecture.from_config(SHAPES["moe"].to_dict() | {"num_local_experts": experts, "num_experts": experts})
    config = Config()
    plans = (
        ExecutionPlan.abstract(config.engine, config.lora, model, engines.limits(256), hardware, 1, 1)
        for hardware in (Hardware.of(jax.devices()[0]), Hardware.of_accelerator(accelerator_named("v6e-1")))
    )
    assert [plan.pack_lengths for plan in plans] == [(tokens,), (2048,)]
