"""`--quantize=int8` against transformers and PEFT, on weights that torch has rounded."""

import json

import jax
import numpy as np
import peft
import pytest
import torch

from gzero_jax.policy import Role, SequenceGroup, sample_all
from gzero_jax.pretrained.quantization import quantize
from tests import engines, tiny
from tests.commands import cli


@torch.no_grad()
def rounded_by_torch(folder):
    model = tiny.load_torch(folder)
    for weight in (each for name, each in model.model.layers.named_parameters() if "proj" in name and each.ndim > 1):
        rows = weight.view(-1, weight.shape[-1])
        scales, zeros = rows.abs().amax(dim=1) / 127, torch.zeros(len(rows), dtype=torch.int32)
        rows.copy_(torch.fake_quantize_per_channel_affine(rows, scales, zeros, 0, -127, 127))
    return model


def test_a_row_of_zeros_stays_zero_and_a_nan_is_not_hidden():
    values, scales = quantize(np.array([[0, 0], [np.nan, 1], [-2, 1]], np.float32))
    np.testing.assert_allclose(values * scales[:, None], [[0, 0], [np.nan, np.nan], [-2, 128 / 127]], rtol=1e-6)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("backend", "mesh", "kept"),
    [
        ("numpy", "1,1,1", None),
        ("jax", "1,1,1", "int8"),
        ("jax", "1,1,1", "uint16"),
        pytest.param("jax", "1,2,2", "int8", marks=pytest.mark.slow),
    ],
)
def test_sampler_scorer_and_trainer_all_use_the_rounded_weights(
    backend, mesh, kept, random_model, random_adapter, monkeypatch
):
    if kept == "int8":
        monkeypatch.setattr("gzero_jax.engine.mesh.memory._WIDENED_SHARE", 0)
    policy = engines.load(random_model, backend, random_adapter, mesh=mesh, quantize="int8")
    peer = peft.PeftModel.from_pretrained(rounded_by_torch(random_model), random_adapter, is_trainable=True)
    unrounded = peft.PeftModel.from_pretrained(tiny.load_torch(random_model), random_adapter)
    (sample,) = sample_all(policy, [engines.request(prompt := engines.tokens(40), 30)])
    expected, other = (tiny.torch_logprobs(each, prompt, sample.token_ids) for each in (peer, unrounded))
    ((scored,),) = policy.score(Role.SOLVER, [SequenceGroup(prompt, (sample.token_ids,))])

    assert (expected - other).abs().max() > 3e-3
    np.testing.assert_allclose([sample.logprobs, scored], [expected.detach()] * 2, atol=1e-4, rtol=0)
    if backend == "jax":
        assert jax.tree.leaves(policy.decoder.stacks[0].mlp.gate_up.weight)[0].dtype == kept
        engines.grpo_update(policy, [engines.rollout(prompt, sample)], 0)
        (-expected.sum()).backward()
        theirs = peer.get_parameter("base_model.model.model.layers.0.self_attn.k_proj.lora_A.default.weight").grad
        assert engines.relative_error(engines.first_gradient(policy)["k_proj"].a[0], theirs.numpy()) < 1e-3


@pytest.mark.integration
def test_a_run_keeps_its_base_and_its_exports_say_which(talker, tmp_path):
    run, flags = tmp_path / "run", ["--run_phase1=false", "--watch_prompts=0", "--json"]
    assert cli.run(talker, run, *flags, "--quantize=int8").data["rounds"][0]["solver"]["steps"]
    assert cli.run(talker, run, *flags).is_refusal("--quantize=int8, not none", "--redo")

    for name, more in {"adapter": [], "merged": ["--merge"]}.items():
        outcome = cli.gzero("export", *cli.stored_in(run), f"--output={tmp_path / name}", *more, "--json")
        assert outcome.data["quantize"] == json.loads((tmp_path / name / "gzero_export.json").read_text())["quantize"]
        assert ("--merge" in outcome.err) == (name == "adapter")
        assert "--quantize=int8" in (tmp_path / name / "README.md").read_text()
    trained = peft.PeftModel.from_pretrained(rounded_by_torch(talker), tmp_path / "adapter")
    tokens = engines.tokens(10), engines.tokens(20)
    merged = tiny.torch_logprobs(tiny.load_torch(tmp_path / "merged"), *tokens)
    torch.testing.assert_close(merged, tiny.torch_logprobs(trained, *tokens), atol=1e-4, rtol=0)
