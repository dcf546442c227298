"""What is kept is never passed off as the result of something else."""

import json
import random
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from gzero_jax.io.digest import digest
from gzero_jax.upgrade.prompts import REQUEST_OF_0_4
from tests.commands import cli


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_one_value(path, name):
    tensors = load_file(path)
    tensors[name].flat[0] += 1
    save_file(tensors, path, {"format": "pt"})


def drop_a_merge(path):
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["merges"].pop()
    path.write_text(json.dumps(tokenizer))


EDITS = {
    "config.json": lambda model: edit(model / "config.json", rope_parameters={"rope_theta": 50.0}),
    "stop tokens": lambda model: edit(model / "generation_config.json", eos_token_id=[0, 7]),
    "tokenizer": lambda model: drop_a_merge(model / "tokenizer.json"),
    "model": lambda model: edit_one_value(model / "model.safetensors", "model.norm.weight"),
}


@pytest.fixture
def own_test(tmp_path):
    rows = [{"prompt": f"Describe {word}?", "answer": "x"} for word in ("tea", "owls")]
    return f"--eval_tasks={cli.write_rows(tmp_path / 'own.jsonl', rows)}", "--eval_max_tokens=8"


@pytest.mark.parametrize("part", EDITS)
def test_an_edited_model_is_sampled_again_and_its_run_is_refused(part, fake_engine, talker, own_test, tmp_path):
    model = shutil.copytree(talker, tmp_path / "model")
    evaluate = "eval", f"--model_name={model}", "--backend=numpy", *own_test, f"--output={tmp_path / 'eval'}"
    assert cli.run(model, tmp_path / "run").status == cli.gzero(*evaluate).status == 0
    edit(model / "config.json", transformers_version="9")
    assert cli.run(model, tmp_path / "run").status == 0 and "sampling" not in cli.gzero(*evaluate).err

    EDITS[part](model)
    assert cli.gzero(*evaluate).status == 0 and len(cli.read_rows(tmp_path / "eval/own_earlier_responses.jsonl")) == 2
    assert cli.run(model, tmp_path / "run", "--num_rounds=2").is_refusal("was made with another", part)
    assert cli.gzero("export", *cli.stored_in(tmp_path / "run"), f"--output={tmp_path / 'out'}").is_refusal(part)


@pytest.mark.parametrize(("function", "stage"), [("reward", "Proposer"), ("keep", "pairs")])
def test_a_change_in_what_a_plugin_reads_is_noticed_and_results_that_vary_are_none(
    function, stage, fake_engine, talker, tmp_path
):
    data, plugin = tmp_path / "rule.py", tmp_path / "plugin.py"
    plugin.write_text(f"import random\ndef {function}(*_): return eval(open({str(data)!r}).read())")
    flags = talker, tmp_path / "run", f"--plugin={plugin}"
    data.write_text("True")
    assert cli.run(*flags).status == cli.run(*flags).status == 0
    data.write_text("False")
    assert cli.run(*flags).is_refusal(f"round 1 {stage}", f"`{function}`", "--redo")
    data.write_text("random.random() < 0.5")
    random.seed(0)
    assert cli.run(*flags).err.count("already finished") == 4


def test_an_adapters_pattern_is_part_of_its_weights(random_model, random_adapter, own_test, tmp_path):
    adapter = shutil.copytree(random_adapter, tmp_path / "adapter")
    flags = f"--model_name={random_model}", f"--adapter={adapter}", "--backend=numpy", f"--storage_path={tmp_path}"
    assert cli.gzero("eval", *flags, *own_test).status == 0
    edit(adapter / "adapter_config.json", alpha_pattern={"q_proj": 60})
    assert cli.gzero("eval", *flags, *own_test).status == 0 and len(list((tmp_path / "evals").iterdir())) == 2


def test_a_round_without_its_markers_is_measured_anew(fake_engine, talker, own_test, tmp_path):
    def measured(folder):
        return cli.contents(folder / "watch"), cli.contents(folder / "round_1/eval")

    assert cli.run(talker, folder := tmp_path / "run", *own_test).status == 0
    before = measured(folder)
    shutil.rmtree(folder / "round_1/stages")
    for each in (folder, tmp_path / "fresh"):
        assert cli.run(talker, each, *own_test, "--dpo_lr=0.05").status == 0
    assert measured(folder) == measured(tmp_path / "fresh") != before


def test_the_bases_scores_do_not_outlive_its_chat_format(fake_engine, talker, own_test, tmp_path):
    assert cli.run(talker, folder := tmp_path / "run", *own_test).status == 0
    other = f"--eval_tasks={shutil.copy(tmp_path / 'own.jsonl', tmp_path / 'other.jsonl')}"
    assert cli.run(talker, folder, *own_test, other, "--renderer_name=role_colon", "--redo").status == 0
    assert list(json.loads((folder / "base/eval/summary.json").read_text())) == ["other"]


def test_later_stages_do_not_outlive_a_change_to_one_whose_marker_is_gone(fake_engine, talker, tmp_path):
    assert cli.run(talker, folder := tmp_path / "run").status == 0
    (folder / "round_1/stages/challenger.json").unlink()
    assert cli.run(talker, folder, "--challenger_lr=0.5").is_refusal("--challenger_lr", "--redo")
    assert cli.run(talker, folder).err.count("already finished") == 3


def test_a_run_goes_on_with_the_request_that_it_began_with(fake_engine, talker, tmp_path, monkeypatch):
    def request_after_a_run(folder, *flags):
        assert cli.run(talker, folder, "--challenger_prompt_file=", *flags).status == 0
        return json.loads((folder / "run.json").read_text())["inputs"]["request for the Proposer"]

    with monkeypatch.context() as patches:
        patches.setattr("gzero_jax.session.data.material.DEFAULT_REQUEST", REQUEST_OF_0_4)
        began_with = request_after_a_run(tmp_path / "old")
    assert began_with == "183261c9d9943360d60001fb5a3fefbdd65afe1f96d89831bc2d6173c8aed0cd"
    assert (
        request_after_a_run(tmp_path / "old", "--num_rounds=2") == began_with != request_after_a_run(tmp_path / "new")
    )


@pytest.mark.parametrize(
    ("row", "as_0_4_read_it"),
    [
        ({"system": "Be brief.", "prompt": "q", "chosen": "a", "rejected": "b"}, ("q", "a", "b")),
        ({"question": "q", "chosen": "It is so.", "rejected": "It is not."}, ("It is", "so.", "not.")),
    ],
)
def test_a_dpo_run_of_0_4_goes_on_with_its_own_file_and_no_other(row, as_0_4_read_it, fake_engine, talker, tmp_path):
    def train(row):
        pairs = cli.write_rows(tmp_path / "pairs.jsonl", [row])
        return cli.gzero("dpo", f"--model_name={talker}", f"--input={pairs}", *cli.stored_in(tmp_path / "run"))

    assert train(row).status == 0
    edit(tmp_path / "run/run.json", inputs={"command": "dpo", "--input": digest([as_0_4_read_it])})
    assert train(row | {"rejected": "It is other."}).is_refusal("another --input")
    assert all("already finished" in train(row).err for _ in range(2))
