"""What a user gets from `pip install`, far from the checkout. A git URL installs the last commit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import peft
import pytest

from tests import tiny
from tests.commands import cli
from tests.pods.tpu_hosts import COLAB, COLAB_PACKAGES, KAGGLE, KAGGLE_PACKAGES

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def run(*command, folder):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "JAX_NUM_CPU_DEVICES")
    }
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def uv(*arguments, folder):
    return run(sys.executable, "-m", "uv", "--quiet", *arguments, folder=folder)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    uv("build", "--wheel", f"--out-dir={(built := tmp_path_factory.mktemp('wheel'))}", folder=ROOT)
    return {"wheel": next(built.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_a_toy_round_runs_and_exports(python, source, sources, talker, tmp_path):
    uv("venv", f"--python={python}", "env", folder=tmp_path)
    uv("pip", "install", "--python=env", sources[source], folder=tmp_path)
    gzero, flags = tmp_path / "env/bin/gzero", cli.run_flags(talker, tmp_path / "run")

    shipped, one_round = "--flagfile=configs/quickstart.flags", ("--num_rounds=1", "--system_prompt=")
    (summary,) = json.loads(run(gzero, shipped, *flags, *one_round, "--json", folder=tmp_path))["rounds"]
    assert summary["challenger"]["steps"] and summary["solver"]["steps"]
    run(gzero, "export", *cli.stored_in(tmp_path / "run"), "--output=adapter", folder=tmp_path)
    exported = peft.PeftModel.from_pretrained(tiny.load_torch(talker), tmp_path / "adapter")
    assert all(weight.any() for name, weight in exported.named_parameters() if "lora_B" in name)

    example = "--documents=examples/handbook", "--eval_tasks=examples/handbook_test.jsonl", "--eval_max_tokens=4"
    small = *cli.SIZES, "--max_prompt_tokens=400", "--check_teacher=false", "--distill_max_steps=1"
    learned = json.loads(run(gzero, "learn", f"--model_name={talker}", *example, *small, "--json", folder=tmp_path))
    assert learned["rounds"][0]["eval"]["handbook_test"]["problems"] == 24


@pytest.mark.parametrize(
    ("python", "packages", "variables"),
    [("3.13", COLAB_PACKAGES, COLAB), ("3.12", KAGGLE_PACKAGES, KAGGLE)],
    ids=["Colab", "Kaggle"],
)
def test_the_notebook_installs_over_what_its_hosts_ship(python, packages, variables, talker, tmp_path, monkeypatch):
    uv("venv", f"--python={python}", "env", folder=tmp_path)
    uv("pip", "install", "--python=env", *packages, folder=tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "gzero-jax").symlink_to(ROOT)
    cells = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4).cells
    (install,) = (cell.source for cell in cells if "install" in cell.metadata.get("tags", ()))
    (tmp_path / "run.flags").write_text("\n".join(cli.run_flags(talker, tmp_path / "run")))
    # In the same session, as when all cells are run at once.
    (tmp_path / "cells.ipy").write_text(f"""{install}
import gzero_jax
folder = gzero_jax.run(flagfile="run.flags")["run_folder"]
gzero_jax.export(folder, output="adapter")
""")
    said = run(tmp_path / "env/bin/ipython", "cells.ipy", folder=tmp_path)
    assert (tmp_path / "adapter/adapter_model.safetensors").exists(), said
