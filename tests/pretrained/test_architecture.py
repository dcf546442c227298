import copy
import json
import math

import numpy as np
import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from gzero_jax.errors import UserError
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.model import PretrainedModel
from tests import tiny

SMALL = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 400,
    "max_position_embeddings": 4096,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
# The parameter counts that the publishers' checkpoints have.
PARAMETERS = {
    "Qwen3-0.6B-Base": 596_049_920,
    "Qwen3-4B": 4_022_468_096,
    "Qwen3-8B-Base": 8_190_735_360,
    "Qwen2.5-7B-Instruct": 7_615_616_512,
    "Llama-3.1-8B-Instruct": 8_030_261_248,
}


@pytest.fixture
def published(reference_data):
    return lambda name: PretrainedModel.open(str(reference_data / "models" / name))


def assert_same_rope(rope, config):
    theirs = LlamaRotaryEmbedding(config)
    np.testing.assert_allclose(rope.frequencies, theirs.inv_freq.numpy(), rtol=1e-6)
    assert rope.amplitude == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(("name", "count"), PARAMETERS.items())
def test_a_real_config_gives_the_published_parameter_count(published, name, count):
    assert sum(map(math.prod, published(name).architecture.tensor_shapes().values())) == count


@pytest.mark.parametrize(("name", "count"), [("Qwen3-8B-Base", 92_286_976), ("Llama-3.1-8B-Instruct", 88_121_344)])
def test_rank_32_lora_has_the_parameter_count_of_the_reference(published, name, count):
    architecture = published(name).architecture
    copies = dict.fromkeys(tiny.MATRICES, architecture.layers) | {"lm_head": 1}
    assert sum(32 * sum(architecture.matrix_shape(matrix)) * n for matrix, n in copies.items()) == count


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("Qwen3-8B-Base", {151643}),
        ("Qwen3-4B", {151643, 151645}),
        ("Llama-3.1-8B-Instruct", {128001, 128008, 128009}),
    ],
)
def test_a_real_config_gives_its_end_tokens(published, name, tokens):
    assert published(name).end_tokens == tokens


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_real_config_gives_the_rope_of_transformers(published, name):
    model = published(name)
    assert_same_rope(model.architecture.rope, transformers.AutoConfig.from_pretrained(model.folder))


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.0},
        YARN,
        YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False},
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
    ],
)
def test_scaled_rope_equals_that_of_transformers_in_the_old_and_the_new_spelling(scaling):
    old = SMALL | {"rope_theta": 50000.0, "rope_scaling": scaling}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(old))
    for spelling in (old, json.loads(config.to_json_string())):
        assert_same_rope(Architecture.from_config(spelling).rope, config)


def test_yarn_lengthens_the_context():
    assert Architecture.from_config(SMALL).context_length == 4096
    assert Architecture.from_config(SMALL | {"rope_scaling": YARN | {"factor": 8.0}}).context_length == 8192


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "qwen2_moe"}, "qwen2_moe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"model_type": "mistral", "architectures": None}, "sliding_window"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_an_unimplemented_option_is_refused_by_name(change, named):
    with pytest.raises(UserError, match=f"{named}.* not implemented"):
        Architecture.from_config(SMALL | change)


@pytest.mark.parametrize("family", ["smollm3", "mistral"])
def test_what_a_config_leaves_out_is_as_in_transformers(family):
    given = {key: SMALL[key] for key in ("hidden_size", "intermediate_size", "vocab_size", "max_position_embeddings")}
    given |= {"num_hidden_layers": 8, "num_attention_heads": 16, "sliding_window": None}
    whole = transformers.AutoConfig.for_model(family, **given).to_dict()
    assert Architecture.from_config(given | {"model_type": family}) == Architecture.from_config(whole)
