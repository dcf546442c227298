"""The shipped notebook, in a real Jupyter kernel."""

import inspect
import json
from pathlib import Path

import nbclient
import nbformat
import pytest

import gzero_jax
from tests.commands import cli
from tests.pods.tpu_hosts import KAGGLE

NOTEBOOK = Path(__file__).parents[2] / "examples/notebook.ipynb"
# The libraries are imported first, since what an import does is theirs to answer for.
BEFORE = """
import tests.without_torch
import logging, os, signal, subprocess, sys, threading, warnings
import huggingface_hub.utils, jax, jax.experimental.mosaic.gpu, matplotlib.pyplot, orbax.checkpoint, tensorboard.summary
from transformers import AutoTokenizer

matplotlib.pyplot.figure()

def settings():
    loggers = [logging.getLogger(name) for name in ("", "absl", "asyncio", "gcsfs", "math_verify", "transformers")]
    return {
        **os.environ,
        **jax.config.values,
        **matplotlib.rcParams,
        **{each.name: (each.level, each.handlers[:], each.filters[:]) for each in loggers},
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, sys.stdout, sys.stderr, sys.path[:]),
        "signals": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGALRM)],
        "bars": huggingface_hub.utils.are_progress_bars_disabled(),
    }

before, started = settings(), []
sys.addaudithook(lambda event, about: event == "subprocess.Popen" and started.append(about[1]))
"""
AFTER = """
import gzero_jax
limits = {name: run.flags()[name] for name in ("eval_match", "eval_max_tokens", "eval_limit")}
summary = gzero_jax.evaluate(run, eval_tasks=test, **limits, **engine)
assert summary.items() <= run.rounds()[-1]["eval"].items() and run.status()["state"] == "finished"
after = settings()
changed = {name: (before.get(name), after.get(name)) for name in before | after if before.get(name) != after.get(name)}
assert not changed, changed
assert not any("gzero" in str(command) for command in started), started
"""

ON_A_TPU_HOST = """
import contextlib, dataclasses
from gzero_jax.engine.mesh import emulation
from tests.pods.tpu_hosts import as_a_tpu_host
as_a_tpu_host(stack := contextlib.ExitStack())

# With a chip's own blocks of 512 tokens, eight devices would take 7 GB, mostly for padding.
chips = emulation.emulated_hardware
blocks = dict(attention_block=128, prefill_chunk=128, head_chunk=128)
emulation.emulated_hardware = lambda name: dataclasses.replace(chips(name), **blocks)

held = []
def count_arrays(result):
    if "run" in globals():
        trains = any(f"gzero_jax.{name}(" in result.info.raw_cell for name in ("learn", "run"))
        held.append((trains, sum(each.nbytes for each in jax.live_arrays())))
get_ipython().events.register("post_run_cell", count_arrays)
"""
TINY = """
storage_path = "runs"
engine = dict(max_prompt_tokens=400, decode_slots=8, lora_rank=4, dtype="float32")
recipe = dict(eval_max_tokens=8, solver_max_tokens=8, challenger_max_tokens=8, watch_prompts=0, distill_max_steps=2)
recipe |= dict(check_teacher=False, num_questions=16)
"""


@pytest.fixture(autouse=True)
def _the_kernel_finds_this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(NOTEBOOK.parents[1]))


def execute(folder, replaced, last="", first="", more=()):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    for cell in notebook.cells:
        cell.source = next((replaced[tag] for tag in cell.metadata.get("tags", ()) if tag in replaced), cell.source)
    notebook.cells = [
        nbformat.v4.new_code_cell(BEFORE + first),
        *notebook.cells,
        *map(nbformat.v4.new_code_cell, more),
        nbformat.v4.new_code_cell(AFTER + last),
    ]
    nbclient.NotebookClient(notebook, timeout=7200, resources={"metadata": {"path": folder}}).execute()
    shown = [output for cell in notebook.cells[1:] for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in shown)
    assert (folder / "adapter/adapter_model.safetensors").exists() and (folder / "runs/handbook/report.html").exists()


@pytest.mark.integration
def test_it_runs_on_a_tiny_model_and_leaves_the_kernel_as_it_was(talker, tmp_path):
    execute(tmp_path, {"parameters": f"model_name = {str(talker)!r}{TINY}"})


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("emulate", ["v5litepod-8", "h100-1"])
def test_on_a_kaggle_host_whole_rounds_run_and_give_their_memory_back(emulate, real_model, tmp_path, monkeypatch):
    for name, value in (KAGGLE | {"JAX_NUM_CPU_DEVICES": "8"}).items():
        monkeypatch.setenv(name, value)
    # An emulated token takes seconds, so the questions are given, and the Proposer is shown hints of one word.
    shown = ["Tea?", "<hint>Think</hint>", "Ice?", "<hint>Look</hint>", "Salt?", "<hint>Taste</hint>", "{question}"]
    request = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(shown)]
    (tmp_path / "request.json").write_text(json.dumps(request))
    (tmp_path / "guide.md").write_text("Start with Dear.")
    engine = {
        "max_prompt_tokens": 112,
        "decode_slots": 8,
        "lora_rank": 4,
        "micro_batch_tokens": 128,
        "emulate": emulate,
    }
    short = {"questions": [f"Is {each} hard?" for each in ("chess", "yoga", "golf", "go", "rain")], "watch_prompts": 0}
    short |= {"solver_max_tokens": 2, "eval_max_tokens": 2, "eval_limit": 4}
    recipe = short | {"hint_file": "guide.md", "check_teacher": False, "distill_max_steps": 1}
    loop = short | {"challenger_prompt_file": "request.json", "challenger_max_tokens": 8, "challenger_steps": 1}
    loop |= {"challenger_batch_size": 1, "challenger_group_size": 8, "pct_high": 100, "chosen_min_chars": 0}
    loop |= {"chosen_rejected_ratio_max": 100, "dpo_batch_size": 2, "dpo_max_steps": 1, "eval_tasks": []}
    replaced = {
        "parameters": f"model_name, storage_path, engine, recipe = {real_model!r}, 'runs', {engine}, {recipe}",
        "notes": "documents, test, question = None, 'examples/handbook_test.jsonl', 'Tea?'",
    }
    second = f"gzero_jax.run(model_name=model_name, storage_path='runs', tag='loop', **engine, **{loop})"
    last = "import json\njson.dump(held, open('held.json', 'w'))\nassert not jax.distributed.is_initialized()"
    execute(tmp_path, replaced, last, first=ON_A_TPU_HOST, more=[second])

    first, second = (gzero_jax.Run(tmp_path / "runs" / tag) for tag in ("handbook", "loop"))
    assert first.metrics() and first.rounds()[0]["eval"]["handbook_test"]
    assert second.metrics("proposer")[0]["challenger/gradient_norm"] > 0 and second.metrics()
    held = json.loads((tmp_path / "held.json").read_text())
    after_runs = [size for is_a_run, size in held if is_a_run]
    assert len(after_runs) == 2 and max(after_runs) < 1e6 and max(size for _, size in held) > 2e8


@pytest.mark.slow
@pytest.mark.optimised
def test_it_runs_as_it_is_and_shows_a_gain(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # It compiles just as it does for a user.
    execute(tmp_path, {}, 'assert summary["handbook_test"]["change"]["accuracy"]["interval"][0] > 0')


def test_every_public_name_says_what_it_does():
    public = [getattr(gzero_jax, name) for name in gzero_jax.__all__]
    methods = [
        each for owner in (gzero_jax.Model, gzero_jax.Run) for name, each in vars(owner).items() if name[0] != "_"
    ]
    assert all(inspect.getdoc(each) for each in (*public, *methods))


def test_a_runs_records_are_read_without_a_change(two_fake_rounds):
    folder = two_fake_rounds[0]
    before, run = cli.contents(folder), gzero_jax.Run(folder)
    assert run.pool() == cli.read_rows(folder / "round_2/raw_pool.jsonl") != run.pool(round=1)
    assert run.pairs(1) == cli.read_rows(folder / "round_1/dpo_data.jsonl") and run.flags()["num_rounds"] == 2
    assert [(row["round"], row["solver_dpo/step"]) for row in run.metrics()] == [(1, 0), (1, 1), (2, 0), (2, 1)]
    assert [each["round"] for each in run.rounds()] == [1, 2] and cli.contents(folder) == before
    with pytest.raises(gzero_jax.UserError, match="Round 3"):
        run.pool(3)
