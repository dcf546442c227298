"""Checkpoints as they are published, adapters in and out, and merged exports."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

from gzero_jax.errors import UserError
from gzero_jax.policy import Role, SequenceGroup
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.pretrained.writing import write_merged
from tests import engines, shapes, tiny

FAMILIES = ["qwen3_moe", "qwen3_5", "qwen3_5_moe"]
PROMPT, ANSWER = engines.tokens(20), engines.tokens(30)


def ours(model, adapter=None):
    return engines.load(model, "numpy", adapter).score(Role.SOLVER, [SequenceGroup(PROMPT, (ANSWER,))])[0][0]


def assert_gives(peer, expected):
    with torch.no_grad():
        np.testing.assert_allclose(tiny.torch_logprobs(peer.eval(), PROMPT, ANSWER), expected, atol=1e-4)


def with_vision(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture
def published(random_of, tmp_path):
    """A Qwen3.5 with each layer's experts in two tensors, and with the layer that predicts a second token."""
    folder = shutil.copytree(random_of("qwen3_5_moe")[0], tmp_path / "published")
    weights = {name: tensor.numpy() for name, tensor in with_vision(folder).state_dict().items()}
    assert weights["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (8, 48, 64)
    weights["mtp.fc.weight"] = np.ones((64, 128), np.float32)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def test_stacked_experts_and_a_model_saved_without_its_vision_tower_are_the_same_model(published, random_of, tmp_path):
    expected = ours(random_of("qwen3_5_moe")[0])
    np.testing.assert_array_equal(ours(published), expected)
    tiny.save_model(tmp_path / "text", "qwen3_5_moe_text")
    assert json.loads((tmp_path / "text/config.json").read_text())["model_type"] == "qwen3_5_moe_text"
    assert_gives(tiny.load_torch(tmp_path / "text"), ours(tmp_path / "text"))


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_our_adapter_and_transformers_the_merged_model(family, random_of, tmp_path):
    folder, theirs = random_of(family)
    model = PretrainedModel.open(str(folder))
    adapter, expected = PeftAdapter.open(theirs, model), ours(folder, theirs)
    assert np.abs(expected - ours(folder)).max() > 0.05
    adapter.save(tmp_path / "adapter", model)
    write_merged(model, adapter, "float32", tmp_path / "merged")
    for load in [tiny.load_torch, with_vision][: 1 + family.startswith("qwen3_5")]:
        assert_gives(peft.PeftModel.from_pretrained(load(folder), tmp_path / "adapter"), expected)
        assert_gives(load(tmp_path / "merged"), expected)
        (by_transformers := load(folder)).load_adapter(str(tmp_path / "adapter"))
        assert_gives(by_transformers, expected)
    np.testing.assert_allclose(ours(folder, tmp_path / "adapter"), expected, atol=1e-5)


def test_a_merged_model_keeps_the_published_layout_and_unties_its_head(published, random_of, tmp_path):
    tied = tiny.save_model(tmp_path / "tied", "qwen3_5", tie_word_embeddings=True)
    for base, family, added in ((published, "qwen3_5_moe", set()), (tied, "qwen3_5", {"lm_head.weight"})):
        model, theirs = PretrainedModel.open(str(base)), random_of(family)[1]
        write_merged(model, PeftAdapter.open(theirs, model), "float32", merged := tmp_path / family)
        assert PretrainedModel.open(str(merged)).stored_files.shapes.keys() == model.stored_files.shapes.keys() | added
        for load in (tiny.load_torch, with_vision):
            assert_gives(load(merged), ours(base, theirs))
    assert (tmp_path / "qwen3_5_moe/preprocessor_config.json").exists()


def test_an_adapter_of_the_model_with_its_vision_tower_loads(random_of, tmp_path):
    folder, _ = random_of("qwen3_5")
    targets = r"model\.language_model\..*\.(in_proj_z|up_proj)"
    peer = tiny.with_random_lora(with_vision(folder), target_modules=targets)
    peer.save_pretrained(tmp_path)
    assert_gives(peer, ours(folder, tmp_path))


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Qwen3.5-0.8B", "Qwen3.5-9B", "Qwen3.5-27B", "Qwen3.5-35B-A3B"])
def test_a_published_config_has_as_many_parameters_as_in_transformers(name, reference_data):
    folder = reference_data / "models" / name
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
        peer = transformers.AutoModelForCausalLM.from_config(config)
    model = PretrainedModel.open(str(folder))
    counts = model.architecture.count_parameters()
    assert counts["resident"] == peer.num_parameters() and model.end_tokens == {config.eos_token_id}
    assert round(counts["active"] / 1e9) == 3 if "A3B" in name else counts["active"] == counts["resident"]
    np.testing.assert_allclose(
        model.architecture.rope.frequencies, type(peer.model.rotary_emb)(config).inv_freq, rtol=2e-7
    )
    if (key := name.lower().replace(".", "_").replace("-", "_")) in shapes.MODELS:
        assert Architecture.from_config(shapes.MODELS[key]).sizes == model.architecture.sizes


@pytest.mark.parametrize(
    ("outer", "inner", "cause"),
    [
        ({"model_type": "qwen3_next"}, {}, "model_type 'qwen3_next' is not implemented"),
        ({"architectures": ["Qwen3_5MoeForSequenceClassification"]}, {}, "ForSequenceClassification"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config"),
        ({}, {"attn_output_gate": False}, "attn_output_gate"),
        ({}, {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({}, {"layer_types": ["mamba"] * 40}, "'mamba' in layer_types"),
        ({}, {"layer_types": ["full_attention"]}, "each of the num_hidden_layers"),
        ({}, {"num_experts_per_tok": 300}, "more than num_experts"),
        ({}, {"linear_num_value_heads": 24}, "no multiple of linear_num_key_heads"),
        ({}, {"partial_rotary_factor": 0.1}, "pairs of features"),
    ],
)
def test_what_would_change_a_result_is_refused_by_name(outer, inner, cause):
    config = {"model_type": "qwen3_5_moe", "text_config": shapes.MODELS["qwen3_5_35b_a3b"] | inner} | outer
    with pytest.raises(UserError, match=cause):
        Architecture.from_config(config)
