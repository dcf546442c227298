"""What transformers and PEFT make of an export, against our own log-probabilities from the run's checkpoint."""

import contextlib
import datetime
import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

import gzero_jax
from benchmarks.exports import blocks_under
from gzero_jax.engine.checkpoints import read_solver
from gzero_jax.policy import Role, SequenceGroup
from gzero_jax.pretrained import writing
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.tensors import TensorFiles
from gzero_jax.text import templates
from gzero_jax.text.chat import Chat
from gzero_jax.text.turns import Turn
from tests import engines, tiny
from tests.commands import cli

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")]

PAIRS = [{"prompt": f"Describe {w}?", "chosen": f"Sure {w}.", "rejected": "Well ice."} for w in ("tea", "owls", "moss")]
WITH_THE_HEAD = f"--lora_targets={','.join(tiny.MATRICES)}"


def trained(model, folder, *flags):
    source = cli.write_rows(folder.with_suffix(".jsonl"), PAIRS)
    flags = f"--input={source}", "--dpo_batch_size=1", "--dpo_num_epochs=4", *cli.stored_in(folder), *flags
    assert cli.gzero("dpo", f"--model_name={model}", *cli.SIZES, *flags).status == 0
    return lambda output, *more: cli.gzero("export", *cli.stored_in(folder), f"--output={output}", "--json", *more)


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_both_exports_of_a_bfloat16_base_trained_at_the_papers_rate_match_ours(tied, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 200_000 if tied else 10**9)
    base = tiny.save_model(tmp_path / "base", "llama", tie_word_embeddings=tied)
    tiny.load_torch(base).to(torch.bfloat16).save_pretrained(base)
    export = trained(base, tmp_path / "run", "--dtype=bfloat16", WITH_THE_HEAD)
    assert export(tmp_path / "adapter").status == 0
    assert export(tmp_path / "merged", "--merge").data["rounding_error"] < 0.01
    assert export(tmp_path / "small", "--merge", "--merge_dtype=bfloat16").data["rounding_error"] > 0.5
    assert "Rounding to bfloat16 changed the update" in (tmp_path / "small/README.md").read_text()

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


def test_an_export_deletes_nothing_of_the_users_and_a_failed_one_changes_nothing(two_rounds, tmp_path, monkeypatch):
    def export(*flags):
        return cli.gzero("export", *cli.stored_in(two_rounds[0]), f"--output={tmp_path}", *flags)

    assert export("--round=1").status == 0
    mine = ["train_config.json", "tokenizer_notes.txt", "other.safetensors", "README.md", "model.safetensors"]
    for name in mine:
        (tmp_path / name).write_text(f"my {name}")
    before = cli.contents(tmp_path)
    with monkeypatch.context() as patches:
        patches.setattr(writing, "write_json", mock.Mock(side_effect=KeyboardInterrupt))
        assert export("--merge").status == 75 and cli.contents(tmp_path) == before

    assert "kept as README.md.1.bak" in export("--merge").err
    assert {f"my {name}".encode() for name in mine} <= set(cli.contents(tmp_path).values())
    assert all((tmp_path / name).exists() for name in mine) and not list(tmp_path.glob("adapter*"))
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("targets", [[], [WITH_THE_HEAD]], ids=["default", "with the head"])
def test_the_cards_calls_keep_the_update_of_a_bfloat16_base_with_a_tied_head(targets, tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    tiny.load_torch(base).to(torch.bfloat16).save_pretrained(base)
    export = trained(base, tmp_path / "run", "--dtype=bfloat16", *targets)
    assert export(tmp_path / "adapter").status == 0
    for flags in ([f"--flagfile={tmp_path / 'run/config.flags'}"], ["--dtype=bfloat16"]):
        merging = *cli.stored_in(tmp_path / "run"), f"--output={tmp_path / 'merged'}", "--merge", "--json"
        assert cli.gzero("export", *flags, *merging).data["rounding_error"] < 0.02

    prompt, answer = engines.tokens(20), engines.tokens(100)
    before, ours = (
        engines.load(base, "numpy", adapter).score(Role.SOLVER, [SequenceGroup(prompt, (answer,))])[0][0]
        for adapter in (None, tmp_path / "adapter")
    )
    for name, blocks in (("adapter", 2), ("merged", 1)):
        calls, names = blocks_under("transformers", tmp_path / name, base), {}
        assert len(calls) == blocks
        for code in calls:
            with contextlib.chdir(tmp_path / name):
                exec(code.replace("max_new_tokens=256", "max_new_tokens=2"), names)
            theirs = tiny.torch_logprobs(names["model"], prompt, answer).detach().numpy()
            assert np.linalg.norm(theirs - ours) < 0.02 * np.linalg.norm(ours - before)

    (vllm,) = blocks_under("vLLM", tmp_path / "adapter", base)
    assert ("--enable-lora-embedding-modules" in vllm) == bool(targets) and "--max-lora-rank 8" in vllm
    assert bool(blocks_under("llama.cpp", tmp_path / "adapter", base)) != bool(targets)


def test_an_export_brings_back_how_it_was_trained_and_a_run_from_it_keeps_that(talker, tmp_path):
    how = {"renderer_name": "role_colon", "system_prompt": "Be <|im_end|>.", "quantize": "int8"}
    first = trained(talker, tmp_path / "first", *(f"--{name}={value}" for name, value in how.items()))
    assert first(tmp_path / "adapter").status == first(tmp_path / "merged", "--merge").status == 0

    def sampled(model, **flags):
        (row,) = gzero_jax.load(model, backend="numpy", **flags).sample(["Tea?"], max_tokens=3, temperature=0)
        return pytest.approx(row["logprobs"], abs=1e-4), row["logprobs"]

    by_run, adapter = sampled(tmp_path / "first")[0], tmp_path / "adapter"
    assert by_run == sampled(talker, adapter=adapter)[1] and by_run == sampled(tmp_path / "merged")[1]
    for typed in ({"system_prompt": ""}, {"renderer_name": "qwen3"}, {"quantize": "none"}):
        changed = sampled(tmp_path / "first", **typed)
        assert changed[0] == sampled(talker, adapter=adapter, **typed)[1] and by_run != changed[1]
    assert sampled(tmp_path / "merged", system_prompt="")[0] == sampled(tmp_path / "first", system_prompt="")[1]

    for _ in range(2):  # The second time finds it finished, and not made with other flags.
        second = trained(talker, tmp_path / "second", f"--adapter={adapter}")
    adapter.rename(tmp_path / "moved")
    assert second(tmp_path / "again").status == 0
    assert json.loads((tmp_path / "again/gzero_export.json").read_text()).items() >= how.items()


def test_a_run_keeps_the_template_of_its_adapter_and_the_date_of_its_first_day(talker, tmp_path):
    shapes_of_a_run = {"target_modules": tiny.MATRICES[:-1]}  # Whose programs are compiled already.
    tiny.with_random_lora(tiny.load_torch(talker), **shapes_of_a_run).save_pretrained(adapter := tmp_path / "adapter")
    template = "{{ strftime_now('%d %b') }}{% for m in messages %} {{ m.content + eos_token }}{% endfor %}"
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "<|im_end|>"}))
    for day in (1, 2):
        with mock.patch.object(templates, "datetime") as clock:
            clock.date.today.return_value = datetime.date(2020, 5, day)
            export = trained(talker, tmp_path / "run", f"--adapter={adapter}")
    shutil.rmtree(adapter)
    assert export(tmp_path / "out").status == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "Tea?"}], tokenize=False) == "01 May Tea?<|im_end|>"
    )


@pytest.mark.parametrize("has_digests", [True, False], ids=["today's", "0.5.0's"])
def test_edited_weights_are_kept(has_digests, two_rounds, tmp_path):
    def export(number):
        assert (
            cli.gzero("export", *cli.stored_in(two_rounds[0]), f"--output={tmp_path}", f"--round={number}").status == 0
        )
        return list(cli.contents(tmp_path, "*.bak").values())

    assert export(1) == export(2) == []
    weights, manifest = tmp_path / "adapter_model.safetensors", tmp_path / "gzero_export.json"
    weights.write_bytes(edited := weights.read_bytes()[:-1] + b"\x01")
    if not has_digests:
        listed = json.loads(manifest.read_text())
        listed["files"][weights.name] = ""
        manifest.write_text(json.dumps(listed))
    assert export(2) == [edited]


def test_the_adapter_that_a_run_began_from_is_not_replaced(talker, two_rounds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = shutil.copytree(two_rounds[0], tmp_path / "runs/first")
    assert cli.gzero("export", *cli.stored_in(first), "--output=start", "--round=1").status == 0
    export, before = trained(talker, tmp_path / "runs/second", "--adapter=start"), cli.contents(tmp_path / "start")
    assert export(shutil.copytree("start", "copy")).status == 0
    (tmp_path / "link").symlink_to("start")
    assert export("start").is_refusal("began from") and export("link", "--merge").is_refusal("began from")
    monkeypatch.chdir("runs")
    assert cli.gzero("export", *cli.stored_in(first), "--output=../start").is_refusal("began from", "second")
    assert cli.contents(tmp_path / "start") == before


def test_of_two_exports_at_once_one_is_whole_and_the_other_refused(two_rounds, tmp_path, monkeypatch):
    def export(name, *flags):
        return cli.gzero("export", *cli.stored_in(two_rounds[0]), f"--output={tmp_path / name}", *flags)

    def write_json(*arguments, write=writing.write_json):
        outcomes.append(export("both", "--round=1"))
        write(*arguments)

    outcomes = []
    assert export("alone", "--merge").status == 0
    monkeypatch.setattr(writing, "write_json", write_json)
    assert export("both", "--merge").status == 0 and outcomes[0].is_refusal("in use", "--output")
    assert cli.contents(tmp_path / "both") == cli.contents(tmp_path / "alone")


def test_no_notice_says_that_pytorch_is_missing(two_rounds, tmp_path):
    *python, program = cli.command_without([])
    call = f"import gzero_jax; gzero_jax.export({str(two_rounds[0])!r}, output={str(tmp_path)!r})"
    clean = {name: value for name, value in os.environ.items() if not name.startswith("TRANSFORMERS_")}
    done = subprocess.run([*python, program.rpartition("runpy.")[0] + call], capture_output=True, text=True, env=clean)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_transformers_4_computes_from_an_export_what_transformers_5_does(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    base = tiny.save_model(tmp_path / "base", "llama", rope_parameters=rope)
    assert trained(base, tmp_path / "run")(tmp_path / "merged", "--merge").status == 0
    old = tmp_path / "old"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={old}"]
    subprocess.run([*install, "transformers==4.57.6", "tokenizers==0.22.1", "huggingface-hub==0.36.0"], check=True)
    program = f"""
import json, transformers as t
tokenizer = t.AutoTokenizer.from_pretrained({str(tmp_path / "merged")!r})
model = t.AutoModelForCausalLM.from_pretrained({str(tmp_path / "merged")!r})
turns = [dict(role="user", content="Describe tea and owls?")]
inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True, return_tensors="pt")
print(json.dumps([t.__version__[0], model(inputs["input_ids"]).logits[0, -1].tolist()]))
"""
    (four, by_four), (five, by_five) = (
        json.loads(subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}))
        for path in (str(old), "")
    )
    assert (four, five) == ("4", "5") and by_four == pytest.approx(by_five, abs=1e-5)


@cli.on_one_device()
def test_the_python_interface_reads_the_weights_once_however_the_rows_grow(random_model, monkeypatch):
    triples = [{"question": "q", "hint": "h", "a_hard": "tea " * count} for count in (2, 300)]
    (expected,) = gzero_jax.load(random_model, backend="numpy").score(triples[1:])
    for backend in ("jax", "numpy"):
        model = gzero_jax.load(random_model, backend=backend, dtype="float32")
        model.score(triples[:1])
        with monkeypatch.context() as patches:
            patches.setattr(TensorFiles, "read", lambda *_: pytest.fail("the weights were read again"))
            assert model.score(triples[1:])[0]["logp_q"] == pytest.approx(expected["logp_q"], abs=1e-4)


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
