"""Adapters from elsewhere, on any matrix and beside modules that text never reaches, against PEFT."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file

from gzero_jax.config import Config
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.engine.start import plan_execution
from gzero_jax.errors import UserError
from gzero_jax.io.progress import Progress
from gzero_jax.policy import Example, OptimizerStep, Role, SequenceGroup, sample_all
from gzero_jax.policy.losses import GrpoLoss
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.pretrained.writing import write_merged
from tests import engines, tiny
from tests.families.test_files import ANSWER, PROMPT, assert_gives, ours, with_vision
from tests.model.test_parity import assert_match

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")]
slow = pytest.mark.slow

EVERY_MATRIX = {
    "target_modules": r".*(_proj|in_proj_.*|shared_expert_gate|embed_tokens|lm_head)",
    "target_parameters": ["mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}


def adapted(model, folder, load=tiny.load_torch, **settings):
    """PEFT's model with a random adapter, which is saved in the folder."""
    peer = tiny.with_random_lora(load(model), **settings)
    with torch.no_grad():
        for name, parameter in peer.named_parameters():
            if "lora_embedding" in name:
                parameter.normal_(0, 0.1)
    peer.save_pretrained(folder)
    return peer.eval()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("qwen3_5_moe", {"target_modules": ["shared_expert_gate"]}, marks=slow),
        pytest.param(
            "qwen3_5_moe", {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}, marks=slow
        ),
        pytest.param(
            "qwen3_5_moe", {"target_modules": [], "target_parameters": ["layers.1.mlp.experts.down_proj"]}, marks=slow
        ),
        ("qwen3_5_moe", EVERY_MATRIX | {"rank_pattern": {"gate.weight": 2}, "alpha_pattern": {"down_proj": 20}}),
        pytest.param("qwen3_moe", {"target_modules": ["gate"]}, marks=slow),
        ("qwen3_moe", {"target_modules": "all-linear"}),
        pytest.param("qwen3_moe", {"target_modules": ["embed_tokens"]}, marks=slow),
    ],
)
def test_any_matrix_is_adapted_exported_and_merged_as_in_peft(family, settings, random_of, tmp_path):
    folder, _ = random_of(family)
    peer = adapted(folder, tmp_path / "theirs", **settings)
    expected = ours(folder, tmp_path / "theirs")
    assert np.abs(expected - ours(folder)).max() > 0.005
    assert_gives(peer, expected)

    model = PretrainedModel.open(str(folder))
    adapter = PeftAdapter.open(tmp_path / "theirs", model)
    adapter.save(tmp_path / "ours", model)
    write_merged(model, adapter, "float32", tmp_path / "merged")
    for load in [tiny.load_torch, with_vision][: 1 + (family == "qwen3_5_moe")]:
        assert_gives(peft.PeftModel.from_pretrained(load(folder), tmp_path / "ours"), expected)
    assert_gives(tiny.load_torch(tmp_path / "merged"), expected)
    np.testing.assert_allclose(ours(folder, tmp_path / "ours"), expected, atol=1e-5)


def test_an_adapter_on_a_tied_embedding_leaves_the_head_alone(tmp_path):
    folder = tiny.save_model(tmp_path / "model", "llama", tie_word_embeddings=True)
    peer = adapted(folder, tmp_path / "adapter", target_modules=["embed_tokens"])
    assert_gives(peer, expected := ours(folder, tmp_path / "adapter"))
    model = PretrainedModel.open(str(folder))
    write_merged(model, PeftAdapter.open(tmp_path / "adapter", model), "float32", tmp_path / "merged")
    assert_gives(tiny.load_torch(tmp_path / "merged"), expected)


def test_an_adapter_with_a_module_for_each_expert_loads_as_in_peft(random_of, tmp_path):
    """That is how transformers 4 had them."""
    folder, _ = random_of("qwen3_moe")
    shapes = {f"experts.{expert}.{name}_proj": (24, 64) for expert in range(8) for name in ("gate", "up")}
    shapes |= {f"experts.{expert}.down_proj": (64, 24) for expert in range(8)} | {"gate": (8, 64)}
    rng, tensors = np.random.default_rng(0), {}
    for layer in range(2):
        for name, (outputs, inputs) in shapes.items():
            for half, shape in (("A", (2, inputs)), ("B", (outputs, 2))):
                key = f"base_model.model.model.layers.{layer}.mlp.{name}.lora_{half}.weight"
                tensors[key] = rng.normal(0, 0.1, shape).astype(np.float32)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=["gate", *tiny.MATRICES[4:7]]).save_pretrained(tmp_path)
    expected = ours(folder, tmp_path)
    assert np.abs(expected - ours(folder)).max() > 0.05
    assert_gives(peft.PeftModel.from_pretrained(tiny.load_torch(folder), tmp_path), expected)


@pytest.mark.parametrize("mesh", [pytest.param(mesh, marks=slow) for mesh in ("1,1,1", "2,2,2")])
def test_the_engine_samples_and_trains_with_every_matrix_adapted_as_peft_does(mesh, random_of, tmp_path):
    folder, _ = random_of("qwen3_5_moe")
    peer = adapted(folder, tmp_path, **EVERY_MATRIX)
    policy = engines.load(folder, adapter=tmp_path, mesh=mesh, decode_slots=8)
    assert_match([policy], peer, PROMPT, ANSWER, 1e-4)

    requests = [engines.request(PROMPT, 8, item, 0, role) for item, role in enumerate(Role)]
    for request, sample in zip(requests, sample_all(policy, requests), strict=True):
        own = peer if request.role is Role.SOLVER else tiny.load_torch(folder)
        np.testing.assert_allclose(sample.logprobs, tiny.torch_logprobs(own, PROMPT, sample.token_ids).data, atol=1e-4)

    group, before = SequenceGroup(PROMPT, (ANSWER,)), policy.adapters[Role.SOLVER]
    example = Example(group, policy.score(Role.SOLVER, [group])[0], 1.0)
    policy.update(Role.SOLVER, [example], GrpoLoss(), OptimizerStep(1e-3, weight_decay=10))
    tiny.torch_logprobs(peer, PROMPT, ANSWER).sum().backward()
    gradients = engines.first_gradient(policy)
    for name in ("embed_tokens", "gate", "shared_expert_gate", "in_proj_z"):
        own = (f".{name}.lora_B", f".{name}.lora_embedding_B")
        theirs = np.stack([p.grad for key, p in peer.named_parameters() if any(each in key for each in own)]).ravel()
        mine = gradients[name].b.ravel()
        assert engines.relative_error(-mine / np.linalg.norm(mine), theirs / np.linalg.norm(theirs)) < 1e-3, name
    for name in ("experts.gate_up_proj", "experts.down_proj"):
        np.testing.assert_array_equal(policy.adapters[Role.SOLVER][name].b, before[name].b)


@slow
@pytest.mark.parametrize("chip", ["h100-1", "v6e-1"])
def test_a_chips_kernel_applies_an_adapter_on_experts(chip, random_of, tmp_path):
    folder, _ = random_of("qwen3_moe")
    adapted(folder, tmp_path, target_modules=["gate_proj", "up_proj", "down_proj"], lora_alpha=40)
    adapter = PeftAdapter.open(tmp_path, model := PretrainedModel.open(str(folder)))
    config = Config().with_flags(emulate=chip, micro_batch_tokens=512, packed_attention="xla", paged_attention="xla")
    plan = plan_execution(config.engine, config.lora, model.architecture, engines.limits(64))
    policy = JaxPolicy(model, plan, engines.NEVER, Progress())
    policy.set_adapter(Role.SOLVER, adapter.factors, adapter.scale)
    ((scored,),) = policy.score(Role.SOLVER, [SequenceGroup(PROMPT, (ANSWER,))], for_delta=True)
    expected = ours(folder, tmp_path)
    assert plan.mesh_context.kernels.grouped_matmul != "xla"
    assert np.abs(scored - expected).mean() < 0.1 * np.abs(ours(folder) - expected).mean()


def test_what_an_adapter_does_to_the_vision_tower_is_passed_over(random_of, tmp_path):
    folder, _ = random_of("qwen3_5")
    settings = {"target_modules": ["qkv", "attn.proj", "up_proj", "pos_embed"], "modules_to_save": ["merger"]}
    peer = adapted(folder, tmp_path, with_vision, **settings)
    assert any("merger" in name for name in load_file(tmp_path / "adapter_model.safetensors"))
    assert_gives(peer, ours(folder, tmp_path))


def test_an_adapter_on_nothing_but_the_vision_tower_is_refused(random_of, tmp_path):
    folder, _ = random_of("qwen3_5")
    adapted(folder, tmp_path, with_vision, target_modules=["qkv"])
    with pytest.raises(UserError, match="no LoRA weights that text reaches"):
        ours(folder, tmp_path)


@pytest.mark.parametrize("tower", ["model.language_model.visual.", "visual.", "model.vision_tower.", "model.mtp."])
def test_weights_that_text_never_reaches_are_passed_over_and_kept_wherever_they_are(tower, random_of, tmp_path):
    original, adapter = random_of("qwen3_5")
    folder = shutil.copytree(original, tmp_path / "model")
    weights = {name.replace("model.visual.", tower): x for name, x in load_file(folder / "model.safetensors").items()}
    weights |= {f"{tower}position_ids": np.arange(4), f"{tower}scale": np.array(2, np.float32)}
    save_file(weights, folder / "model.safetensors")
    np.testing.assert_array_equal(ours(folder), ours(original))

    model = PretrainedModel.open(str(folder))
    write_merged(model, PeftAdapter.open(adapter, model), "float32", tmp_path / "merged")
    merged = load_file(tmp_path / "merged/model.safetensors")
    for name in (name for name in weights if name.startswith(tower)):
        np.testing.assert_array_equal(merged[name], weights[name], strict=True)


def test_a_shard_that_text_never_reaches_need_not_be_there(random_of, tmp_path):
    original, _ = random_of("qwen3_5")
    folder = shutil.copytree(original, tmp_path / "model")
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    shards = dict.fromkeys(load_file(shard), shard.name) | {"mtp.fc.weight": "mtp.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_array_equal(ours(folder), ours(original))
