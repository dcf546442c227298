"""The families beyond Llama and dense Qwen, against transformers and PEFT."""

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from gzero_jax.model.delta_rule.chunked import chunked_delta_rule
from gzero_jax.model.delta_rule.inputs import Inputs, State, convolve
from tests import engines, tiny
from tests.engine.test_training import assert_trains_as_peft, dpo_steps, grpo_steps
from tests.model.test_parity import BACKENDS, assert_match
from tests.model.test_quantization import rounded_by_torch

pytestmark = pytest.mark.integration
slow = pytest.mark.slow

VARIANTS = {
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_moe_with_a_dense_layer": ("qwen3_moe", {"mlp_only_layers": [0], "attention_bias": True}),
    "qwen3_5": ("qwen3_5", {"tie_word_embeddings": True, "attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_both_backends_match_transformers_to_position_2000(variant, tmp_path):
    family, switches = VARIANTS[variant]
    peer = tiny.load_torch(tiny.save_model(tmp_path, family, **switches))
    policies = (engines.load(tmp_path, backend, longest=2048, draft_tokens=0) for backend in BACKENDS)
    assert_match(policies, peer, engines.tokens(700), engines.tokens(1300), 1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "qwen3_5_moe"])
def test_numpy_applies_an_adapter_as_peft_does(family, random_of):
    model, adapter = random_of(family)
    peer = peft.PeftModel.from_pretrained(tiny.load_torch(model), adapter)
    assert_match([engines.load(model, "numpy", adapter)], peer, engines.tokens(30), engines.tokens(50), 1e-4)


@pytest.mark.parametrize(
    ("family", "plan", "steps"),
    [
        ("qwen3_5_moe", "saved", dpo_steps),
        pytest.param("qwen3_5_moe", "split", grpo_steps, marks=slow),
        pytest.param("qwen3_5", "recomputed", dpo_steps, marks=slow),
        pytest.param("qwen3_moe", "split", dpo_steps, marks=slow),
        pytest.param("smollm3", "saved", dpo_steps, marks=slow),
        pytest.param("mistral", "recomputed", grpo_steps, marks=slow),
    ],
)
def test_losses_gradients_and_three_updates_match_peft(family, plan, steps, random_of):
    model, adapter = random_of(family)
    assert_trains_as_peft(engines.load(model, adapter=adapter), plan, steps, model, adapter)


@pytest.mark.parametrize("backend", [pytest.param("jax", marks=slow), "numpy"])
def test_int8_rounds_the_experts_too_and_leaves_the_router(backend, random_of):
    model, _ = random_of("qwen3_5_moe")
    peer = rounded_by_torch(model)
    assert_match([engines.load(model, backend, quantize="int8")], peer, engines.tokens(30), engines.tokens(50), 1e-4)


def test_chunks_stay_exact_with_heads_that_forget_at_once_and_a_token_that_repeats():
    """Running sums of the decay would lose their digits on the first, and a power series on the second."""
    rng, tokens = np.random.default_rng(0), 256
    channels = rng.normal(size=(tokens, 1, 32)).astype(np.float32)
    channels[100:] = channels[100]
    log_decay = -np.stack([rng.choice([1e-2, 300], tokens), np.full(tokens, 1e-4)], -1, dtype=np.float32)[:, None]
    beta, taps, positions = np.full_like(log_decay, 0.99), jnp.ones((1, 32, 1)), jnp.arange(tokens)
    empty = State(jnp.zeros((1, 2, 8, 8)), jnp.zeros((1, 0, 32)))
    ours, _ = jax.jit(chunked_delta_rule)(Inputs(channels, log_decay, beta), taps, positions, empty)

    q, k, v = (torch.tensor(np.array(x))[None] for x in convolve([channels], taps, positions, 2, 8))
    g, beta = (torch.tensor(x[None, :, 0]) for x in (log_decay, beta))
    theirs, _ = torch_recurrent_gated_delta_rule(q * 8**0.5, k, v[:, :, 0], g, beta)
    np.testing.assert_allclose(ours[:, 0], theirs[0], atol=3e-6)
