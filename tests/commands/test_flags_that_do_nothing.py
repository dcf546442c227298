"""A typed flag has an effect or gets a note, and being given is not the same as differing from the default."""

import os
import shutil
import subprocess

import pytest

from gzero_jax.config import Config
from tests.commands import cli

DEFAULT_MODEL = Config().model.model_name


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return cli.write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "answer": 1, "response": "1"}])


@pytest.mark.parametrize(
    ("command", "flag", "advice"),
    [
        (["sample"], "--tag=g_zero_demo", "--model_name"),
        (["score"], "--seed=1", "no random numbers"),
        (["filter"], "--dpo_lr=1e-5", "It is for learn, run, dpo"),
        (["sample", "--backend=numpy"], "--decode_slots=4", "numpy"),
        (["run"], "--judge_timeout=120", "no --judge_url"),
        (["report"], "--nomerge", "It is for export"),
        (["run", "--norun_phase1"], "--challenger_lr=1", "--run_phase1 is false"),
        (["run", "--eval_tasks="], "--eval_limit=3", "--eval_tasks is empty"),
        (["eval", "--responses=rows.jsonl", "--eval_tasks=rows.jsonl"], "--adapter=a", "--responses"),
    ],
)
def test_a_flag_that_is_not_read_gets_a_note_unless_it_is_in_a_file(command, flag, advice, rows, tmp_path):
    name = flag.partition("=")[0].replace("--no", "--")
    (tmp_path / "model.flags").write_text(f"--model_name={tmp_path}")  # It is no model, so each command ends soon.
    (tmp_path / "flag.flags").write_text(flag)
    (note,) = [line for line in cli.gzero(*command, "--flagfile=model.flags", flag).err.splitlines() if "Note" in line]
    assert name in note and advice in note
    assert "Note" not in cli.gzero(*command, "--flagfile=model.flags", "--flagfile", "flag.flags").err


@pytest.mark.parametrize(
    ("command", "advice"), [("run", "gzero dpo"), ("sweep", "gzero dpo"), ("eval", "--eval_tasks")]
)
def test_rows_that_would_be_passed_over_are_refused(command, advice, rows):
    assert cli.gzero(command, f"--model_name={rows.parent}", f"--input={rows}").is_refusal("--input", advice)


@pytest.mark.parametrize("command", ["sample", "score", "chat"])
def test_the_base_model_does_not_answer_for_the_run_that_was_named(command, two_fake_rounds, talker):
    outcome = cli.gzero(command, f"--model_name={talker}", *cli.stored_in(two_fake_rounds[0]))
    assert outcome.is_refusal("--tag", "the run's folder in --model_name")


def test_an_adapter_beside_the_weights_is_applied_or_left_out_only_when_asked(random_model, random_adapter, rows):
    both = shutil.copytree(random_model, rows.parent / "both")
    shutil.copytree(random_adapter, both, dirs_exist_ok=True)
    flags = f"--model_name={both}", "--backend=numpy", "--solver_max_tokens=2", f"--input={rows}", "--output=out.jsonl"
    assert cli.gzero("sample", *flags).is_refusal("holds an adapter", "--adapter=")
    assert (
        cli.gzero("sample", *flags, "--adapter=").status == cli.gzero("sample", *flags, f"--adapter={both}").status == 0
    )


def test_a_model_named_by_its_default_is_not_the_run_under_the_default_tag(fake_engine, talker, rows, monkeypatch):
    assert cli.run(talker, rows.parent / "runs/g_zero_demo").status == 0
    (rows.parent / DEFAULT_MODEL).parent.mkdir()
    (rows.parent / DEFAULT_MODEL).symlink_to(talker)
    flags = "eval", f"--eval_tasks={rows}", "--eval_max_tokens=4"
    assert cli.gzero(*flags, f"--model_name={DEFAULT_MODEL}", "--backend=numpy").out.startswith(DEFAULT_MODEL)
    assert cli.gzero("eval", "--eval_tasks=", "--seed=0").err.startswith("Note: --seed is not read")


@pytest.mark.parametrize("tag", ["typo", "g_zero_demo"])
def test_a_typed_tag_without_a_run_is_an_error(tag, talker, rows, tmp_path):
    (tmp_path / "model.flags").write_text(f"--model_name={talker}\n--eval_tasks={rows}")
    assert cli.gzero("eval", "--flagfile=model.flags", f"--tag={tag}").is_refusal("There is no run")


def test_all_four_benchmarks_typed_out_do_not_shrink_to_one(rows):
    tasks = ",".join(Config().eval.eval_tasks)
    assert cli.gzero("eval", f"--eval_data={rows}", f"--responses={rows}").status == 0
    assert cli.gzero("eval", f"--eval_data={rows}", f"--responses={rows}", f"--eval_tasks={tasks}").is_refusal(
        "one file"
    )


@pytest.mark.parametrize(
    "flag",
    [
        "--storage_path=~nobody_here/runs",
        "--flagfile=~nobody_here/flags",
        "--judge_timeout=1e300",
        "--lora_targets=",
        *(f"--{name}={10**20}" for name in ("micro_batch_tokens", "decode_slots", "lora_rank", "num_questions")),
    ],
)
def test_an_absurd_value_gets_a_message(flag, rows):
    assert cli.gzero("report", flag).is_refusal("nobody_here" if "~" in flag else flag.partition("=")[0])


def test_help_prints_on_a_terminal_that_lacks_its_letters():
    command = cli.command_without([], "run", "--helpfull")
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"") and b"--pct_low" in done.stdout
