import ast
import importlib.metadata
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gzero_jax.dependencies import TESTED, explaining_import_errors
from gzero_jax.errors import UserError
from tests.commands import cli

ROOT = Path(__file__).parents[1]
# Versioned by date, so no number tells which release will break something.
UNBOUNDED = {"fsspec", "gcsfs", "packaging"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def ranges(listed):
    return {canonicalize_name(each.name): each.specifier for each in map(Requirement, listed)}


PINNED = ranges(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["ifeval"])


def imported_libraries():
    for path in (*ROOT.glob("gzero_jax/**/*.py"), *ROOT.glob("launch_tpu/*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                yield from (name.partition(".")[0] for name in names)


def test_all_that_is_imported_is_declared_and_all_that_is_declared_is_used():
    providers = importlib.metadata.packages_distributions()
    libraries = set(imported_libraries()) - sys.stdlib_module_names - {"gzero_jax", "launch_tpu"}
    declared = {name: set(map(canonicalize_name, providers[name])) & {*PINNED, "wandb"} for name in libraries}
    assert [name for name in libraries if not declared[name]] == []
    # transformers reads a sentencepiece model with these, and does not ask for them itself.
    assert PINNED.keys() - set().union(*declared.values()) == {"protobuf", "sentencepiece"}


def test_each_dependency_is_bounded_and_its_pinned_version_is_within():
    lines = (ROOT / "requirements.txt").read_text().lower().splitlines()
    for name, allowed in PINNED.items():
        assert {each.operator for each in allowed} == ({">="} if name in UNBOUNDED else {">=", "<"}), name
        pins = [line.partition(";")[0].partition("==")[2] for line in lines if line.startswith(f"{name}==")]
        assert pins and all(pin in allowed for pin in pins), name


def test_the_ranges_that_are_checked_are_those_that_pip_installs():
    assert {name: PINNED[name] for name in TESTED} == TESTED


@pytest.mark.parametrize(("name", "version"), [("transformers", "5.13.0"), ("jax", "0.12.2"), ("flax", "0.10.0")])
def test_an_untested_version_is_refused_with_the_command_that_mends_it(name, version, talker, tmp_path, monkeypatch):
    installed = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda each: version if each == name else installed(each))
    outcome = cli.run(talker, tmp_path / "run")
    assert outcome.is_refusal(f"{name} {version} is installed") and not (tmp_path / "run").exists()
    command = shlex.split(outcome.err.partition("Run: ")[2])
    assert command[:6] == [sys.executable, "-m", "pip", "install", "--editable", str(ROOT)]


@pytest.mark.parametrize("module", ["lm_eval", "nltk", "langdetect"])
def test_ifeval_without_its_extra_is_refused_before_weights_load(module, talker, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    row = {"prompt": "Hi", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    data = cli.write_rows(tmp_path / "ifeval.jsonl", [row])
    outcome = cli.run(talker, tmp_path / "run", "--eval_tasks=ifeval", f"--eval_data={data}")
    assert outcome.is_refusal("--eval_tasks", "pip install", "[ifeval]") and "Loading" not in outcome.err


def test_a_notebook_that_installed_over_the_jax_it_had_imported_is_told_to_restart(talker, tmp_path, monkeypatch):
    monkeypatch.setattr("jax.__version__", "0.7.2")
    assert cli.run(talker, tmp_path / "run").is_refusal("jax 0.7.2 was imported", "Restart Python")


@pytest.mark.integration
def test_a_library_that_fails_to_import_is_named_with_the_command_that_mends_it(talker, tmp_path):
    (tmp_path / "flax.py").write_text("import jax\njax.a_name_that_was_removed")
    done = subprocess.run(
        cli.command_without([], *cli.run_flags(talker, tmp_path / "run")),
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    outcome = cli.Outcome(done.returncode, done.stdout, done.stderr)
    assert outcome.is_refusal("flax cannot be imported", "pip install", "--upgrade jax")


def test_the_command_keeps_an_accelerators_plugin_in_step_with_jax(tmp_path, monkeypatch):
    (tmp_path / "jax_cuda13_plugin").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"jax\[.*cuda13\]"), explaining_import_errors():
        raise ModuleNotFoundError("No module named 'optax'", name="optax")


def test_an_error_of_our_own_is_not_blamed_on_a_library():
    with pytest.raises(ModuleNotFoundError), explaining_import_errors():
        import gzero_jax.absent  # noqa: F401
    with pytest.raises(ZeroDivisionError), explaining_import_errors():
        _ = 1 / 0
