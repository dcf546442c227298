"""The commands and the Python of the README and the tutorial, as a new user would type them."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from gzero_jax.commands import COMMANDS
from gzero_jax.config import Config
from gzero_jax.flags.parse import parse
from tests.launcher.conftest import cloud  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [(ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "docs/tutorial.md")]
# Running these tests takes the first three. `make test-installs` has the last.
ELSEWHERE = ("make install", "source .venv/bin/activate", "make test", "pip install")
# What a run finds out about a model is no fault of its settings.
A_FINDING = "the hints are not seen to move the Solver"
NOTES = """# The ferry to Skarn

The ferry to Skarn leaves from pier 6 at noon. A ticket costs 14 crowns. Bicycles travel free, and dogs are not allowed.
"""


def commands_in(page):
    prose = re.sub(r"```.*?```", "", page, flags=re.DOTALL)
    lines = re.findall(r"^ {4}(\S.*)", prose.replace("\\\n", ""), re.MULTILINE)
    return [shlex.join(shlex.split(line, comments=True)) for line in lines]


TYPED = list(dict.fromkeys(command for page in PAGES for command in commands_in(page)))
ON_A_POD = [each for each in TYPED if each.startswith("python -m launch_tpu")]
HERE = [each for each in TYPED if each.startswith(("gzero ", "make quickstart"))]


def test_every_command_is_tested_and_types_only_its_own_flags():
    assert ON_A_POD and all(each.startswith(ELSEWHERE) for each in {*TYPED} - {*ON_A_POD, *HERE})
    for config, words in (parse(shlex.split(each)[1:]) for each in HERE if each.startswith("gzero ")):
        assert config.typed <= Config().flags(*COMMANDS[(words or ["run"])[0]].flags).keys()


def test_the_example_is_found_from_any_folder_unless_that_has_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--documents=examples/handbook", "--eval_tasks=examples/handbook_test.jsonl,examples/absent.jsonl"]
    config = parse(flags)[0]
    assert config.rollouts.documents == str(ROOT / "examples/handbook")
    assert config.eval.eval_tasks == (str(ROOT / "examples/handbook_test.jsonl"), "examples/absent.jsonl")
    (tmp_path / "examples/handbook").mkdir(parents=True)
    assert parse(flags)[0].rollouts.documents == "examples/handbook"


@pytest.mark.integration
@pytest.mark.parametrize("command", ON_A_POD)
def test_the_pods_command_runs_and_gives_its_slice_back(command, cloud):  # noqa: F811
    status, output = cloud.run(*shlex.split(command.replace("BUCKET", "bucket"))[3:])
    assert status == 0 and cloud.starts and not cloud.has_slice and "warning" not in output.lower()


@pytest.mark.slow
def test_the_other_commands_run_in_order_without_a_warning_and_the_example_gains(tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/ferry.md").write_text(NOTES)
    variables = {name: value for name, value in os.environ.items() if name not in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES")}
    variables |= {
        "PATH": f"{Path(sys.executable).parent}:{variables['PATH']}",
        "G_ZERO_STORAGE": str(tmp_path / "runs"),
    }
    programs = [textwrap.dedent(code) for page in PAGES for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL)]
    said = {}
    for command in (*HERE, *(shlex.join(["python", "-c", code]) for code in programs)):
        folder = ROOT if command.startswith("make") else tmp_path
        options = {"cwd": folder, "env": variables, "input": "Where is the workshop?\n", "capture_output": True}
        done = subprocess.run(shlex.split(command), text=True, **options)
        assert done.returncode == 0, (command, done.stderr[-2000:])
        warnings = re.findall(r"(?im)^.*\bwarning\b.*", done.stdout + done.stderr)
        assert [each for each in warnings if A_FINDING not in each] == [], command
        said[command] = done.stdout
    example = next(text for command, text in said.items() if "examples/handbook_test.jsonl" in command)
    assert "The model got better." in example and int(re.search(r"Training closed (\d+)%", example)[1]) > 40
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
