"""Both backends against transformers and PEFT."""

import json

import numpy as np
import pytest
import torch

from gzero_jax.policy import Role, SequenceGroup, sample_all
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat
from tests import engines, tiny

pytestmark = pytest.mark.integration

BACKENDS = ("jax", "numpy")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "llama3_rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "llama_tied_linear_rope": (
        "llama",
        {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    ),
    "llama2_biases_odd_vocab": (
        "llama",
        {"num_key_value_heads": 8, "attention_bias": True, "mlp_bias": True, "vocab_size": 411},
    ),
    "qwen2_yarn_in_shards": (
        "qwen2",
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **YARN}, "max_shard_size": "100KB"},
    ),
    "mistral": ("mistral", {"head_dim": 16, "attention_bias": True}),
    "smollm3": ("smollm3", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_tied_biased": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True}),
}


@torch.no_grad()
def assert_match(policies, peer, prompt, answer, tolerance, greedy_tokens=12):
    expected = tiny.torch_logprobs(peer, prompt, answer).numpy()
    for policy in policies:
        ((scored,),) = policy.score(Role.SOLVER, [SequenceGroup(prompt, (answer,))])
        error = np.abs(scored - expected).max()
        print(f"{type(policy).__name__}: largest error {error:.1e} over {len(answer)} tokens")
        assert error < tolerance

        (sample,) = sample_all(policy, [engines.request(prompt, greedy_tokens, temperature=0)])
        logits = peer(torch.tensor([[*prompt, *sample.token_ids[:-1]]])).logits[0, len(prompt) - 1 :]
        assert list(sample.token_ids) == logits.argmax(-1).tolist()
        np.testing.assert_allclose(sample.logprobs, logits.log_softmax(-1).amax(-1), atol=tolerance, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_and_switch_matches_transformers_past_the_trained_context(variant, tmp_path):
    family, switches = VARIANTS[variant]
    peer = tiny.load_torch(tiny.save_model(tmp_path, family, **switches))
    policies = (engines.load(tmp_path, backend, longest=768, draft_tokens=0) for backend in BACKENDS)
    assert_match(policies, peer, engines.tokens(380), engines.tokens(330), 1e-4)


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["Llama-3.1-8B-Instruct", "Qwen2.5-7B-Instruct", "Qwen3-4B"])
def test_a_shrunken_real_config_matches_transformers_on_a_long_input(name, reference_data, tmp_path):
    config = json.loads((reference_data / "models" / name / "config.json").read_text())
    small = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": tiny.VOCAB}
    config |= small | {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 0}
    switches = {key: config[key] for key in (*small, "num_attention_heads", "num_key_value_heads")}
    switches |= {key: config[key] for key in ("tie_word_embeddings", "head_dim") if key in config}
    tiny.save_model(tmp_path, config["model_type"], **switches)
    (tmp_path / "config.json").write_text(json.dumps(config))  # As published, in the older spelling of RoPE.

    prompt, answer = engines.tokens(2048), engines.tokens(8192)
    with torch.no_grad():
        expected = tiny.torch_logprobs(tiny.load_torch(tmp_path), prompt, answer)
    for backend in BACKENDS:
        ((scored,),) = engines.load(tmp_path, backend, longest=10240).score(
            Role.SOLVER, [SequenceGroup(prompt, (answer,))]
        )
        np.testing.assert_allclose(scored, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("tied", "settings"),
    [(True, {}), (False, {"target_modules": ["q_proj", "down_proj"], "use_rslora": True, "layers_to_transform": [1]})],
)
def test_an_adapter_matches_peft_and_changes_the_output(tied, settings, tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", tie_word_embeddings=tied)
    peer = tiny.with_random_lora(tiny.load_torch(base), **settings)
    peer.save_pretrained(tmp_path / "adapter")
    prompt, answer = engines.tokens(30), engines.tokens(50)
    moved = tiny.torch_logprobs(peer, prompt, answer) - tiny.torch_logprobs(tiny.load_torch(base), prompt, answer)
    assert moved.abs().max() > 0.05
    assert_match(
        (engines.load(base, backend, tmp_path / "adapter") for backend in BACKENDS), peer, prompt, answer, 1e-4
    )


@pytest.mark.optimised
def test_the_real_model_matches_transformers(real_model):
    chat = Chat(PretrainedModel.open(real_model), "auto")
    prompt = chat.prompt("Why do tides come twice a day?")
    answer = chat.answer_ids(" ".join(f"At hour {hour}, the Moon pulls the sea — 潮 rises." for hour in range(62)))
    assert len(answer) > 1000
    policies = (engines.load(real_model, backend, longest=len(prompt) + len(answer)) for backend in BACKENDS)
    assert_match(policies, tiny.load_torch(real_model), prompt, answer, 1e-3, greedy_tokens=32)
