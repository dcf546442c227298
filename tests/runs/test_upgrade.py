"""Run folders that 0.5.0 wrote, under the commands that began them. The archive is never regenerated.

`commands.json` has each command. The runs `run`, `dpo` and `int8` were stopped midway, and `run_finished` and
`dpo_finished` are the first two as that release ended them. Those five were made on the real engine, and the
others on the fake policy. The model is the one in the archive of 0.4.0.
"""

import contextlib
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from gzero_jax.flags.parse import parse
from tests.commands import cli
from tests.fake_policy import faking_the_engine

pytestmark = pytest.mark.integration

STORED = Path(__file__).parent / "stored"
CONFIGS = Path(__file__).parents[2] / "configs"


def unpack(version, folder, prefix=""):
    with tarfile.open(STORED / f"{version}.tar.xz") as stored:
        wanted = [each for each in stored if each.name.removeprefix("./").startswith(prefix)]
        stored.extractall(folder, wanted, filter="data")


@pytest.fixture
def again(tmp_path, monkeypatch):
    """Gives a run's original command again."""
    unpack("0.4.0", tmp_path, "model")
    unpack("0.5.0", tmp_path)
    monkeypatch.chdir(tmp_path)
    commands = json.loads(Path("commands.json").read_text())

    def run(tag, *more):
        name = tag.removesuffix("_finished")
        with contextlib.nullcontext() if name in ("run", "dpo", "int8") else faking_the_engine():
            return cli.gzero(*commands[name], f"--tag={tag}", *more)

    return run


def targets(run):
    return parse([f"--flagfile={run}/config.flags"])[0].lora.lora_targets


def work_in(run):
    """What training and sampling left, without what is only graded from it."""
    kept = ("stages", "checkpoints", "watch")
    files = cli.contents(Path("runs") / run).items()
    return {path: each for path, each in files if set(path.parts) & set(kept) or path.name.endswith("pool.jsonl")}


@pytest.mark.parametrize("tag", ["run_finished", "dpo_finished", "conversations", "seeds", "questions", "documents"])
def test_a_finished_run_has_nothing_left_to_do(tag, again):
    before = work_in(tag)
    for _ in range(2):  # The first writes `run.json` and `config.flags` anew.
        outcome = again(tag)
        assert outcome.status == 0, outcome.err
        assert "Redoing" not in outcome.err and ": sampling" not in outcome.err
        assert work_in(tag) == before


def test_a_finished_sweep_has_nothing_left_to_do(again):
    before, outcome = work_in("sweep"), again("sweep")
    assert outcome.status == 0 and work_in("sweep") == before


@pytest.mark.parametrize("tag", ["run", "dpo"])
def test_a_stopped_run_ends_as_that_release_ended_it(tag, again):
    outcome = again(tag, "--json")
    assert "going on after step" in outcome.err
    assert outcome.data["rounds"][0]["solver"]["steps"] == {"run": 2, "dpo": 50}[tag]  # Of 60 pairs, one to a step.
    ours, theirs = (cli.adapters(Path("runs").absolute() / name, 1)["solver"] for name in (tag, f"{tag}_finished"))
    assert ours.shape == theirs.shape and np.abs(ours - theirs).max() < 2e-4


@pytest.mark.slow
def test_a_stopped_pool_keeps_its_samples_and_guards_them(again):
    assert again("int8", "--solver_max_tokens=23").is_refusal("--solver_max_tokens=32", "unfinished", "--redo")
    outcome = again("int8")
    assert outcome.status == 0 and "saved samples" in outcome.err and "lm_head" in targets("runs/int8")


def test_a_new_seed_begins_as_its_job_did_and_a_new_run_does_not(again):
    for name in ("seeds/seed_0", "seeds/seed_1"):
        assert "lm_head" in targets(f"runs/{name}")
    assert again("seeds", "--seeds=2").status == again("seeds", "--tag=new").status == 0
    assert "lm_head" in targets("runs/seeds/seed_2") and "lm_head" not in targets("runs/new/seed_0")


def test_an_evaluation_keeps_its_responses_and_an_export_its_weights(again):
    finished = "--tag=run_finished"
    outcome = cli.gzero("eval", finished, "--eval_tasks=task.jsonl", "--eval_max_tokens=16")
    assert outcome.status == 0 and "Loading" not in outcome.err
    assert cli.gzero("export", finished, "--output=again").status == 0
    assert cli.contents(Path("again"), "*.safetensors") == cli.contents(Path("exported"), "*.safetensors")
    assert cli.gzero("export", finished, "--output=exported").status == 0 and not list(Path("exported").glob("*.bak"))


def test_a_run_of_0_4_names_no_targets_and_keeps_the_head(tmp_path, monkeypatch):
    unpack("0.4.0", tmp_path)
    monkeypatch.chdir(tmp_path)
    flags = Path("runs/finished/config.flags").read_text()
    assert "lora_targets" not in flags
    # Its command may have named `stable.flags`, which has gained this line since.
    Path("original.flags").write_text(f"{flags}\n--keep_if_no_worse\n")
    for _ in range(2):
        outcome = cli.gzero("--flagfile=original.flags", cli.shared_cache())
        assert outcome.status == 0 and "Redoing" not in outcome.err and "before --keep_if_no_worse" in outcome.err
    assert "lm_head" in targets("runs/finished")


def test_only_the_papers_flag_files_adapt_the_head():
    default = parse([])[0].lora.lora_targets
    assert "lm_head" not in default
    for file in CONFIGS.rglob("*.flags"):
        config = parse([f"--flagfile={file}"])[0]
        is_the_papers = "paper's" in file.read_text()
        assert config.lora.lora_targets == ((*default, "lm_head") if is_the_papers else default), file.name


def test_a_quickstart_that_began_without_a_system_prompt_goes_on_under_the_same_command(talker, fake_engine, tmp_path):
    shipped, own = "--flagfile=configs/quickstart.flags", (f"--model_name={talker}", "--max_prompt_tokens=2000")
    flags = shipped, *own, *cli.stored_in(tmp_path), "--num_rounds=1"
    assert cli.gzero(*flags, "--system_prompt=", "--solver_max_tokens=64", "--chosen_min_chars=100").status == 0
    assert cli.gzero(*flags).err.count("already finished") == 4
    assert cli.gzero(*flags, "--solver_max_tokens=128").is_refusal("--redo")
