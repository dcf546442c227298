"""What transformers and PEFT make of an export, against our own log-probabilities from the run's checkpoint."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import gzero_jax
from gzero_jax.engine.checkpoints import read_solver
from gzero_jax.policy import Role, SequenceGroup
from gzero_jax.pretrained import merge
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat
from gzero_jax.text.formats import Turn
from tests import engines, tiny
from tests.commands import cli

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")]

PAIRS = [{"prompt": f"Describe {w}?", "chosen": f"Sure {w}.", "rejected": "Well ice."} for w in ("tea", "owls", "moss")]


def trained(model, folder, *flags):
    source = cli.write_rows(folder.with_suffix(".jsonl"), PAIRS)
    flags = f"--input={source}", "--dpo_batch_size=1", "--dpo_num_epochs=4", *cli.stored_in(folder), *flags
    assert cli.gzero("dpo", f"--model_name={model}", *cli.SIZES, *flags).status == 0
    return lambda output, *more: cli.gzero("export", *cli.stored_in(folder), f"--output={output}", "--json", *more)


@pytest.mark.parametrize("tied", [True, False])
def test_both_exports_of_a_bfloat16_base_trained_at_the_papers_rate_match_ours(tied, tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "SHARD_BYTES", 200_000 if tied else 10**9)
    base = tiny.save_model(tmp_path / "base", "llama", tie_word_embeddings=tied)
    tiny.load_torch(base).to(torch.bfloat16).save_pretrained(base)
    export = trained(base, tmp_path / "run", "--dtype=bfloat16")
    assert export(tmp_path / "adapter").status == 0
    assert export(tmp_path / "merged", "--merge").data["rounding_error"] < 0.01
    assert export(tmp_path / "small", "--merge", "--dtype=bfloat16").data["rounding_error"] > 0.5

    solver, policy = read_solver(tmp_path / "run/round_1/checkpoints/solver"), engines.load(base)
    policy.set_adapter(Role.SOLVER, solver.factors, solver.scale)
    prompt, answer = engines.tokens(20), engines.tokens(100)
    ((ours,),) = policy.score(Role.SOLVER, [SequenceGroup(prompt, (answer,))])
    moved = np.abs(ours - tiny.torch_logprobs(tiny.load_torch(base), prompt, answer).detach().numpy()).max()
    assert moved > 1e-3
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for model in (peft.PeftModel.from_pretrained(tiny.load_torch(base), tmp_path / "adapter"), merged):
        np.testing.assert_allclose(tiny.torch_logprobs(model, prompt, answer).detach(), ours, atol=1e-4)
    for ours_again in (engines.load(base, "numpy", tmp_path / "adapter"), engines.load(tmp_path / "merged", "numpy")):
        np.testing.assert_allclose(
            ours_again.score(Role.SOLVER, [SequenceGroup(prompt, (answer,))])[0][0], ours, atol=1e-4
        )


@pytest.mark.parametrize("renderer", ["auto", "qwen3_disable_thinking", "role_colon"])
def test_the_exported_tokenizer_has_the_chat_format_of_the_run(renderer, talker, tmp_path):
    assert (
        trained(talker, tmp_path / "run", f"--renderer_name={renderer}")(output := tmp_path / "out", "--merge").status
        == 0
    )
    chat, turns = (
        Chat(PretrainedModel.open(str(talker)), renderer),
        [Turn("system", "Be {{ brief }}."), Turn("user", "Tea?")],
    )
    theirs = transformers.AutoTokenizer.from_pretrained(output).apply_chat_template(
        [turn._asdict() for turn in turns], add_generation_prompt=True, tokenize=False
    )
    assert theirs == chat.tokenizer.decode(chat.render(turns))
    assert set(json.loads((output / "generation_config.json").read_text())["eos_token_id"]) == chat.stop_rule.token_ids
    assert "round 1" in (output / "README.md").read_text()


def test_an_export_replaces_only_an_earlier_export(two_rounds, tmp_path):
    def export(*flags):
        return cli.gzero("export", *cli.stored_in(two_rounds[0]), f"--output={tmp_path}", "--json", *flags)

    (tmp_path / "notes.txt").write_text("mine")
    assert export().is_refusal("no earlier export")
    (tmp_path / "notes.txt").unlink()
    assert export("--round=3").is_refusal("1, 2")
    assert export("--round=1").data["round"] == 1
    (tmp_path / "notes.txt").write_text("mine")
    assert export("--merge").data["round"] == 2
    assert not list(tmp_path.glob("adapter*")) and (tmp_path / "notes.txt").exists()


@cli.on_one_device()
def test_the_python_interface_gives_what_the_commands_give(talker, two_rounds, tmp_path):
    source, output = cli.write_rows(tmp_path / "in.jsonl", [{"prompt": "Describe tea?"}]), tmp_path / "out.jsonl"
    assert (
        cli.gzero(
            "sample", f"--model_name={talker}", *cli.SIZES, "--seed=3", f"--input={source}", f"--output={output}"
        ).status
        == 0
    )
    model = gzero_jax.load(talker, flagfile=two_rounds[0] / "config.flags")
    assert model.sample(["Describe tea?"], seed=3) == cli.read_rows(output)
    (row,) = model.score([{"question": "Describe tea?", "hint": "Mention ice.", "a_hard": "Well salt."}])
    assert row["delta"] > 0.1
    with pytest.raises(gzero_jax.UserError, match=r"triples\[0\]: the field 'hint' is missing"):
        model.score([{"question": "q"}])
    with pytest.raises(gzero_jax.UserError, match="Did you mean --num_rounds"):
        gzero_jax.run(num_round=1)

    (played,) = gzero_jax.run(flagfile=two_rounds[0] / "config.flags", storage_path=tmp_path, num_rounds=1)["rounds"]
    assert played["solver"]["last"] == cli.read_rows(two_rounds[0] / "round_1/solver/metrics.jsonl")[-1]
