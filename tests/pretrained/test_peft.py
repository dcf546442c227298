import dataclasses
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from gzero_jax.errors import UserError
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")


@pytest.fixture(scope="module")
def architecture(random_model):
    return PretrainedModel.open(str(random_model)).architecture


@pytest.fixture(scope="module")
def saved(random_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    tiny.with_random_lora(tiny.load_torch(random_model)).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True},
        {"lora_alpha": 0},
        {"lora_alpha": 0, "alpha_pattern": {"v_proj": 8}},
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {"rank_pattern": {"q_proj": 7, "layers.1.mlp.up_proj": 2}, "alpha_pattern": {"v_proj": 20}, "use_rslora": True},
    ],
)
def test_factors_and_scale_give_the_update_that_peft_applies(random_model, architecture, tmp_path, settings):
    model = tiny.with_random_lora(tiny.load_torch(random_model), **settings)
    model.save_pretrained(tmp_path)
    adapter = PeftAdapter.open(tmp_path, architecture)
    assert set(adapter.factors) == set(settings.get("target_modules", tiny.MATRICES))
    for name, (a, b) in adapter.factors.items():
        modules = [module for path, module in model.named_modules() if path.endswith(name)]
        updates = (adapter.scale * b @ a).reshape(-1, *architecture.matrix_shape(name))
        for module, update in zip(modules, updates, strict=True):
            expected = module.get_delta_weight("default").detach().numpy() if hasattr(module, "lora_A") else 0
            np.testing.assert_allclose(update, expected, atol=3e-7)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("peft_type", "IA3", "peft_type 'IA3' is not implemented"),
        ("use_dora", True, "use_dora is not implemented"),
        ("use_qalora", True, "use_qalora is not implemented"),
        ("lora_bias", True, "lora_bias is not implemented"),
        ("bias", "all", "bias=all is not implemented"),
        ("alpha_pattern", {"q_proj(": 2}, "no valid pattern"),
        ("modules_to_save", ["norm"], "modules_to_save is not implemented"),
        ("layer_replication", [[0, 2]], "layer_replication is not implemented"),
        ("trainable_token_indices", [5], "trainable_token_indices is not implemented"),
        ("alora_invocation_tokens", [5], "alora_invocation_tokens is not implemented"),
        ("init_lora_weights", "pissa_niter_4", "pissa_niter_4 is not implemented"),
        ("r", 0, "r and lora_alpha"),
        ("lora_alpha", None, "r and lora_alpha"),
        ("r", 8, r"has shape \(4, 64\)"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(folder, architecture, option, value, message):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {option: value}))
    with pytest.raises(UserError, match=message):
        PeftAdapter.open(folder, architecture)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, architecture, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(UserError, match=f"{name}.*(not valid JSON|damaged)"):
        PeftAdapter.open(folder, architecture)
    (folder / name).unlink()
    with pytest.raises(UserError, match=f"has no {name}"):
        PeftAdapter.open(folder, architecture)


@pytest.mark.parametrize(("change", "message"), [({"hidden_size": 32}, "--model_name"), ({"layers": 1}, r"layers\.1")])
def test_an_adapter_of_another_model_is_refused(saved, architecture, change, message):
    with pytest.raises(UserError, match=message):
        PeftAdapter.open(saved, dataclasses.replace(architecture, **change))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no LoRA weights"),
        (["model.embed_tokens.lora_embedding_A"], "lora_embedding_A"),
        (["model.layers.0.self_attn.q_proj.lora_A.weight"], r"q_proj\.lora_B"),
    ],
)
def test_tensors_that_are_no_whole_lora_on_a_projection_are_refused(folder, architecture, names, message):
    tensors = {f"base_model.model.{name}": np.ones((4, 64), np.float32) for name in names}
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(UserError, match=message):
        PeftAdapter.open(folder, architecture)
