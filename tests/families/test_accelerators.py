"""The newer families on accelerators that are not here: lowered, planned, priced and emulated."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from gzero_jax.engine import ahead_of_time
from gzero_jax.engine.kernels import autotune, trials
from gzero_jax.engine.mesh.hardware import XLA
from gzero_jax.model.experts import Frozen, Settings, mix
from gzero_jax.model.grouped_matmul import Matrices, by_triton, expert_by_expert
from gzero_jax.policy import Role, SequenceGroup, sample_all
from gzero_jax.pretrained.model import PretrainedModel
from tests import engines, shapes
from tests.commands import cli
from tests.engine import test_emulation
from tests.engine.test_lowering import (
    _cudnn_is_said_to_be_there,  # noqa: F401  (a fixture)
    assert_has_its_kernels,
    lowered,
    plan_on,
)

pytestmark = pytest.mark.integration
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "accelerator"),
    [
        pytest.param(model, accelerator, marks=() if (model, accelerator) == ("qwen3_5_35b_a3b", "v6e-8") else slow)
        for model in ("qwen3_30b_a3b", "qwen3_5_9b", "qwen3_5_35b_a3b")
        for accelerator in ("v4-32", "v5litepod-16", "v5p-8", "v6e-8", "h100-2")
    ],
)
def test_every_program_lowers_with_its_kernels(model, accelerator):
    plan = plan_on(accelerator, model)
    assert plan.fits
    for name in ("prefill", "decode", "score", "train"):
        assert ("@gmm" in assert_has_its_kernels(plan, name)) == ("a3b" in model and accelerator != "h100-2")
    assert ("@gmm" in lowered(plan, "score", 0)) == ("a3b" in model and accelerator != "h100-2")


def test_no_array_of_a_hybrids_training_grows_faster_than_the_pack():
    plan = dataclasses.replace(plan_on("v6e-1", "qwen3_5_9b"), pack_lengths=(2048 * 7,), saved_lengths=())
    tokens, text = plan.pack_lengths[0] + plan.repeats, lowered(plan, "train")
    sizes = {math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)x[a-z]", text)}
    a_state = 32 * 128 * 128
    assert tokens // 64 * a_state in sizes and tokens * a_state not in sizes
    assert not any(size % 49 == 0 for size in sizes)


def test_experts_multiply_only_the_rows_that_chose_them_however_uneven():
    """All tokens choose expert 5, which overflows many blocks. The others hold NaN, and so are never touched."""
    rng, rows = np.random.default_rng(0), []
    x, gate_up, down = (rng.normal(size=shape).astype(np.float32) for shape in ((300, 8), (16, 6, 8), (16, 8, 3)))
    gate_up[np.arange(16) != 5] = np.nan

    def counting(*arguments):
        blocks = expert_by_expert(*arguments)
        jax.debug.callback(rows.append, blocks.rows * blocks.number)
        return blocks

    frozen = Frozen(jnp.full((300, 1), 5), jnp.arange(16), *(Matrices(jnp.array(w), None) for w in (gate_up, down)))
    y = mix(Settings(counting, 16, jnp.float32), frozen, jnp.array(x), jnp.ones((300, 1)))
    gate, up = np.split(x @ gate_up[5].T, 2, axis=1)
    np.testing.assert_allclose(y, (jax.nn.silu(gate) * up) @ down[5].T, atol=1e-4)
    assert 300 <= rows[0] < 330


@pytest.mark.parametrize(
    ("platform", "own", "quantize"),
    [("tpu", "megablox", "none"), pytest.param("gpu", "triton", "none", marks=slow), ("gpu", "triton", "int8")],
)
def test_a_grouped_product_passes_its_trial_and_a_faulty_one_would_not(random_of, platform, own, quantize):
    plan = engines.load(random_of("qwen3_moe")[0], quantize=quantize).plan
    trial = trials.experts_trial(engines.changed(plan, hardware={"emulated": True, "platform": platform}))
    frozen, *rest = trial.inputs(own)
    assert (frozen.down.values_EOI.dtype == jnp.int8) == (quantize == "int8")

    def error(kernel, frozen):
        results = jax.jit(trial.run, static_argnums=0)(kernel, frozen, *rest)
        return max(map(autotune._worst_error, results, trial.expected()))

    assert max(error(kernel, frozen) for kernel in (own, XLA)) < 0.03
    assert error(own, frozen._replace(places_E=frozen.places_E - 1)) > 0.5


def loops_and_branches(jaxpr):
    """How many there are outside kernels whose course a GPU would have to tell the host. A scan's is known."""
    return sum(
        (equation.primitive.name in ("while", "cond")) + sum(map(loops_and_branches, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
        if equation.primitive.name != "pallas_call"
    )


@pytest.mark.parametrize(
    ("flags", "has_kernel"),
    [
        ({}, True),
        pytest.param({"dtype": "float32"}, False, marks=slow),
        pytest.param({"quantize": "int8"}, True, marks=slow),
    ],
)
def test_on_a_gpu_a_mixture_waits_for_the_host_no_more_than_a_dense_model(flags, has_kernel):
    mixture, dense = (  # Both recompute attention, which has loops of its own in float32.
        dataclasses.replace(plan_on("h100-2", model, flags), saved_lengths=())
        for model in ("qwen3_30b_a3b", "qwen3_8b_base")
    )

    def waits(plan, name, shape=-1):
        signature = ahead_of_time.programs(plan)[name][shape]
        with jax.sharding.use_abstract_mesh(signature.mesh_context.mesh):
            return loops_and_branches(signature.trace().jaxpr)

    for name in ("prefill", "decode", "score", "train"):
        assert waits(mixture, name) == waits(dense, name), name
    # δ takes attention in float32.
    assert waits(mixture, "score", 0) == waits(plan_on("h100-2", flags={"dtype": "float32"}), "score")
    for name in ("decode", "score", "train"):
        assert ("grouped_product" in (text := lowered(mixture, name, 0))) == has_kernel == ("triton" in text)


@pytest.mark.parametrize(
    ("grouped_matmul", "tokens"),
    [
        (functools.partial(by_triton, interpret=True), 3),
        (functools.partial(by_triton, interpret=True), 70),
        (functools.partial(expert_by_expert, fixed=True), 70),
    ],
)
def test_a_gpus_grouped_products_drop_no_row_under_any_routing(grouped_matmul, tokens):
    """No side is a multiple of a tile's. Experts -1 and 5 are elsewhere, and the first layer holds NaN."""
    rng = np.random.default_rng(tokens)
    x, dy, weights, *stacks = (
        jnp.array(rng.normal(size=shape), jnp.float32)
        for shape in ((tokens, 136), (tokens, 136), (tokens, 2), (10, 140, 136), (10, 136, 70))
    )
    matrices = [Matrices((stack / 10).at[:5].set(jnp.nan), None) for stack in stacks]

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(mixture, chosen):
        y, pull_back = jax.vjp(functools.partial(mixture, Frozen(chosen, 5 + jnp.arange(5), *matrices)), x, weights)
        return jnp.concatenate([y, *pull_back(dy)], axis=1)

    ours = functools.partial(mix, Settings(grouped_matmul, 5, jnp.float32))
    routings = [np.tile(pair, (tokens, 1)) for pair in ([0, 1], [4, 2], [-1, 5])]
    for choices in (range(5), range(-1, 6)):
        routings += [rng.permuted(np.tile(choices, (tokens, 1)), axis=1)[:, :2] for _ in range(3)]
    for chosen in routings:
        expected = with_gradients(trials._through_every_expert, chosen)
        np.testing.assert_allclose(with_gradients(ours, chosen), expected, atol=2e-4, equal_nan=False)


def test_a_gpus_kernel_gets_one_layer_of_a_stack_that_its_offsets_cannot_span():
    def experts_passed(layers):
        def product(x, values):
            return by_triton(jnp.ones(32, int), 32, 32, 1, jnp.bfloat16).multiply(0, x, Matrices(values, None), False)

        inputs = jnp.ones((32, 2048)), jax.ShapeDtypeStruct((32 * layers, 1024, 2048), jnp.int8)
        (call,) = (each for each in jax.make_jaxpr(product)(*inputs).eqns if each.primitive.name == "pallas_call")
        return call.invars[-1].aval.shape[0]

    assert [experts_passed(layers) for layers in (32, 33, 64, 65)] == [32 * 32, 32, 32, 32 * 65]


@slow
@pytest.mark.parametrize(
    ("chip", "dtype", "kernels"),
    [
        ("v5litepod-4", "auto", ("splash", "ragged", "megablox")),
        ("h100-1", "auto", ("cudnn", "triton", "triton")),
        ("h100-1", "float32", ("xla", "xla", "xla")),
    ],
)
@pytest.mark.optimised
def test_an_emulated_chip_samples_scores_and_trains_as_float32_does(random_of, chip, dtype, kernels):
    model, _ = random_of("qwen3_5_moe")
    policy = test_emulation.load(model, f"--emulate={chip}", f"--dtype={dtype}", "--max_prompt_tokens=160")
    exact = test_emulation.with_adapters(engines.load(model), 1.5)
    assert policy.plan.mesh_context.kernels == kernels
    error, cosine = test_emulation.against_float32(policy, exact, engines.mixed_pairs()[:3])
    (sample,) = sample_all(policy, [engines.request(prompt := engines.tokens(70), 20)])
    ((scored,),) = exact.score(Role.SOLVER, [SequenceGroup(prompt, (sample.token_ids,))])
    print(error, cosine, np.abs(sample.logprobs - scored).mean())
    assert error < 0.1 and cosine > 0.95 and np.abs(sample.logprobs - scored).mean() < 0.1


def test_plan_counts_active_and_resident_parameters_apart(tmp_path):
    flags = "plan", f"--model_name={shapes.save_config(tmp_path, 'qwen3_30b_a3b')}", "--estimate"
    refused = cli.gzero(*flags, "--accelerator=v5litepod-4")
    assert refused.status == 1 and "30.53 billion resident, of which 3.35 billion are active" in refused.out


def test_recurrent_states_take_slots_and_memory_and_only_attention_takes_pages(tmp_path):
    sizes = PretrainedModel.open(str(shapes.save_config(tmp_path, "qwen3_5_9b"))).architecture.sizes
    assert (2 * sizes.cached_per_token, sizes.state_bytes) == (32 * 2**10, (48 + 2.25) * 2**20)
    tight, roomy = (plan_on(name, "qwen3_5_9b") for name in ("v6e-1", "v5p-8"))
    assert tight.slots < roomy.slots == 128 and roomy.memory.states(128) == roomy.states * sizes.state_bytes // 4


def test_lora_targets_that_the_model_lacks_are_refused(random_of, tmp_path):
    model, _ = random_of("qwen3_moe")
    pairs = cli.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "A?", "chosen": "B.", "rejected": "C."}])
    flags = "dpo", f"--model_name={model}", f"--input={pairs}", *cli.stored_in(tmp_path / "run")
    for targets in ("up_proj", "gate_proj,up_proj,down_proj"):
        assert cli.gzero(*flags, f"--lora_targets={targets}").is_refusal("names no matrix", "q_proj, k_proj")
