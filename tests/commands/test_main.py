import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from gzero_jax import __version__
from gzero_jax.commands import COMMANDS
from gzero_jax.config import Config
from gzero_jax.flags.parse import parse
from gzero_jax.pretrained.tensors import TensorFiles
from tests.commands import cli

HEAVY = ["jax", "transformers", "numpy"]
ROW = {"prompt": "p", "question": "q", "hint": "h", "a_hard": "a", "a_assisted": "b", "chosen": "c", "rejected": "r"}
ROW |= {"delta": 0.1}


def test_help_lists_the_commands_without_heavy_imports():
    outcome = cli.gzero_without(HEAVY, "--help")
    assert outcome.status == 0 and all(f"\n  {name} " in outcome.out for name in COMMANDS)
    assert "\n  --" not in outcome.out


@pytest.mark.parametrize(
    ("name", "own", "foreign"),
    [
        ("run", "--challenger_steps", "--input"),
        ("sample", "--solver_max_tokens", "--dpo_beta"),
        ("score", "--adapter", "--solver_max_tokens"),
        ("filter", "--pct_low", "--model_name"),
        ("dpo", "--dpo_beta", "--pct_low"),
        ("eval", "--judge_url", "--dpo_beta"),
        ("export", "--merge", "--judge_url"),
        ("plan", "--accelerator", "--judge_timeout"),
    ],
)
def test_a_commands_help_lists_only_its_flags_without_heavy_imports(name, own, foreign):
    outcome = cli.gzero_without(HEAVY, name, "--helpfull")
    assert outcome.status == 0 and f"{own}=" in outcome.out and f"{foreign}=" not in outcome.out


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_a_screen_and_its_examples_and_flags_are_the_commands_own(name):
    text, own = cli.gzero(name, "--help").out, Config().flags(*COMMANDS[name].flags).keys()
    examples = [line.split()[2:] for line in text.splitlines() if line.startswith(f"  gzero {name} ")]
    assert len(text.splitlines()) <= 36 and len(examples) == 2
    assert all(parse(example)[0].typed <= own for example in examples)
    assert set() < set(re.findall(r"^  --(\w+)", text, re.MULTILINE)) <= own


def test_learn_shows_its_own_defaults():
    assert "--run_phase1=false" in cli.gzero("learn", "--helpfull").out


def test_proposer_stands_for_challenger_also_in_a_flag_file(tmp_path):
    (tmp_path / "my.flags").write_text("--proposer_steps=3\n--challenger_lr=1")
    config, _ = parse([f"--flagfile={tmp_path / 'my.flags'}", "--proposer_lr=0.5"])
    assert (config.grpo.challenger_steps, config.grpo.challenger_lr) == (3, 0.5)
    assert (config.given, config.typed) == ({"challenger_steps", "challenger_lr"}, {"challenger_lr"})


def test_gzero_alone_prints_help():
    assert cli.gzero_without(HEAVY) == cli.gzero("--help")


@pytest.mark.parametrize("code", ["\x1b]0;title\x07", "\x9b2J", "\r", "\x08", "\u202e", "\udc9b"], ids=ascii)
def test_terminal_codes_are_spelled_out_in_errors_and_results(tmp_path, code):
    source = cli.write_rows(tmp_path / "in.jsonl", [{f"a{code}b": 1}])
    error = cli.gzero("filter", f"--input={source}", f"--output={tmp_path / 'out'}").err
    cli.write_rows(source, [ROW])
    result = cli.gzero("filter", f"--input={source}", f"--output={tmp_path}/a{code}b", "--chosen_min_chars=1").out
    for text in (error, result):
        assert f"a{ascii(code)[1:-1]}b" in text and text.replace("\n", "").isprintable()


def test_version_is_printed():
    assert cli.gzero("--version") == (0, f"gzero-jax {__version__}\n", "")


def test_sigterm_exits_75(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    command = cli.command_without([], "filter", f"--input={pipe}", f"--output={tmp_path / 'out.jsonl'}")
    # Opening the pipe waits until the command reads it, and by then its handler is set.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, pipe.open("w"):
        process.send_signal(signal.SIGTERM)
        message = process.communicate(timeout=60)[1]
    assert process.returncode == 75 and message.startswith("Stopped")


def test_a_reader_that_has_left_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        done = subprocess.run(cli.command_without([], "--help"), stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (141, b"")


def test_rows_sent_to_standard_output_have_it_to_themselves(tmp_path):
    source = cli.write_rows(tmp_path / "in.jsonl", [ROW])
    outcome = cli.gzero_without([], "filter", f"--input={source}", "--output=/dev/stdout", "--chosen_min_chars=1")
    assert outcome.data["delta"] == ROW["delta"] and outcome.err.startswith("1 pair from")


@pytest.fixture
def attempt(random_model, tmp_path, monkeypatch):
    """Runs a command that is sound but for the given flags and rows. It may neither read weights nor write."""
    monkeypatch.setattr(TensorFiles, "read", lambda *_: pytest.fail("weights were loaded"))
    monkeypatch.chdir(tmp_path)

    def call(*arguments, rows=(ROW,)):
        cli.write_rows(tmp_path / "in.jsonl", rows)
        sound = (
            f"--model_name={random_model}",
            *cli.SIZES,
            *["--input=in.jsonl"] * (arguments[0] in ("sample", "score", "filter", "dpo")),
            "--output=out.jsonl",
            "--storage_path=r",
            "--eval_tasks=",
        )
        before = set(tmp_path.iterdir())
        outcome = cli.gzero(*sound, *arguments)
        assert set(tmp_path.iterdir()) == before
        return outcome

    return call


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("smaple", "Did you mean sample?"),
        ("sample extra", "'extra'"),
        ("--num_round=2", "Did you mean --num_rounds?"),
        ("--num_rounds=two", "--num_rounds"),
        ("--num_rounds=0", "at least 1"),
        ("--pct_low=60", "--pct_high"),
        ("--flagfile=absent.flags", "absent.flags"),
        ("--tag=../elsewhere", "--tag"),
        ("--model_name=/no/such/model", "/no/such/model"),
        ("--model_name=.", "config.json"),
        ("--adapter=.", "adapter_config.json"),
        ("--renderer_name=llama3", "Try auto"),
        ("--challenger_prompt_file=absent.txt", "absent.txt"),
        ("--mesh=big", "must look like"),
        ("--mesh=data=3", "JAX sees 8"),
        ("sample --cache_tokens=10000000000000", "more memory"),
        ("--eval_tasks=aime24 --eval_data=absent.jsonl", "absent.jsonl"),
        ("--eval_tasks=in.jsonl", "'answer' is missing"),
        ("plan", "--accelerator is missing"),
        ("plan --accelerator=v5litepod-12", "1, 4, 8, 16"),
        ("plan --accelerator=h900", "such as v4-32"),
        ("plan --accelerator=v4-32 --mesh=1,1,8", "needs 8 devices"),
        ("export", "no run in"),
        ("eval --round=1", "no run in"),
        ("sample --cache_tokens=10", "Raise it"),
        ("--backend=numpy", "cannot train"),
        ("dpo --backend=numpy", "cannot train"),
        ("score --backend=numpy --dtype=bfloat16", "float32"),
        ("sample --input=", "--input is missing"),
        ("score --input=absent.jsonl", "absent.jsonl"),
        ("filter --output=", "--output is missing"),
        ("sample --output=.", "it is a folder"),
        ("score --output=in.jsonl/out.jsonl", "not a writable folder"),
        ("--storage_path=in.jsonl", "not a writable folder"),
    ],
)
def test_a_wrong_argument_is_named_before_weights_load(attempt, arguments, cause):
    assert attempt(*arguments.split()).is_refusal(cause)


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("sample", {"title": "q"}, "'prompt' is missing"),
        ("sample", ["p"], "JSON object"),
        ("sample", ROW | {"prompt": 5}, "must be text"),
        ("sample", ROW | {"prompt": "tea " * 60}, "--max_prompt_tokens=48"),
        ("sample", ROW | {"prompt": "tea " * 10**6}, "4,000,000 characters"),
        ("score", ROW | {"hint": "tea " * 60}, "--max_prompt_tokens=48"),
        ("score", ROW | {"a_hard": ""}, "'a_hard' is empty"),
        ("score", ROW | {"a_hard": "tea " * 3000}, "context is 2048"),
        ("filter", ROW | {"delta": "high"}, "finite number"),
        ("dpo", ROW | {"rejected": None}, "'rejected' must be text"),
        ("dpo", ROW | {"chosen_ids": [-1]}, "token ids"),
        ("dpo", ROW | {"prompt": "tea " * 60}, "--max_prompt_tokens=48"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_row_is_named_by_file_and_line_before_weights_load(attempt, name, row, cause):
    assert attempt(name, rows=[ROW, row]).is_refusal("in.jsonl, line 2", cause)


@pytest.mark.parametrize("name", ["sample", "score", "filter", "dpo"])
def test_an_empty_input_is_refused(attempt, name):
    assert attempt(name, rows=[]).is_refusal("no rows")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"model_type": "gpt2"}, "'gpt2' is not implemented"), ({"max_position_embeddings": 64}, "Proposer's request")],
)
def test_a_model_that_cannot_serve_is_refused_before_weights_load(attempt, random_model, tmp_path, change, cause):
    config = shutil.copytree(random_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert attempt("--model_name=model").is_refusal(cause)


def test_flags_without_effect_get_a_note(attempt):
    notes = attempt("--base_url=anything", "--mesh=big").err
    assert "--base_url belongs to the authors' hosted code" in notes
