import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gzero_jax
from gzero_jax.commands import COMMANDS

PACKAGE = Path(__file__).parents[1] / "gzero_jax"
BASICS = {"__version__", "errors", "dependencies", "config", "flags", "io", "hardware"}
# What each part may import, besides itself and the basics.
MAY_IMPORT = {
    "__init__": {"api"},
    **{name: set() for name in BASICS},
    "plugin": set(),
    "policy": set(),
    "pretrained": set(),
    "text": {"policy", "pretrained"},
    "method": {"plugin", "policy", "text"},
    "runs": {"evals", "method", "plugin", "policy", "text"},
    "monitor": {"runs", "method", "policy", "text"},
    "model": {"pretrained"},
    "scheduling": {"policy", "pretrained"},
    "engine": {"scheduling", "model", "policy", "pretrained"},
    "fallback": {"policy", "pretrained"},
    "check": {"scheduling", "runs", "policy", "engine", "model", "fallback", "pretrained"},
    "evals": {"plugin", "policy", "pretrained", "text"},
    "analysis": {"runs", "method", "plugin", "policy", "pretrained", "evals", "text"},
    "session": {"monitor", "analysis", "evals", "runs", "method", "text", "policy", "engine", "fallback", "pretrained"},
    "pricing": {"session", "analysis", "scheduling", "runs", "method", "policy", "pretrained", "evals"},
    "api": {"commands", "session", "policy", "runs"},
    "help": {"commands"},
    "main": {"commands", "help"},
}
MAY_IMPORT["upgrade"] = {"method", "policy", "pretrained", "text"}
for reader in ("runs", "evals", "engine", "session"):
    MAY_IMPORT[reader] |= {"upgrade"}
MAY_IMPORT["session"] |= {"plugin"}
MAY_IMPORT["training"] = MAY_IMPORT["session"] | {"session"}
MAY_IMPORT["commands"] = MAY_IMPORT["training"] | {"training", "check", "pricing"}
SOURCES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in sorted(PACKAGE.rglob("*.py"))}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import would escape this check"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (name.removeprefix("gzero_jax.") for name in names if name.startswith("gzero_jax."))


@pytest.mark.parametrize("module", SOURCES)
def test_imports_point_one_way(module):
    part = module.partition(".")[0]
    assert {name.partition(".")[0] for name in imported_names(SOURCES[module])} <= {part} | BASICS | MAY_IMPORT[part]


def module_of(name):
    """The module that holds a name, or is it."""
    while name and not (found := {name, f"{name}.__init__"} & SOURCES.keys()):
        name = name.rpartition(".")[0]
    return min(found) if name else None


@pytest.mark.parametrize("depth", [1, 2, 9], ids=["parts", "folders", "modules"])
def test_no_imports_run_in_a_circle(depth):
    """Those in functions and under TYPE_CHECKING count too."""
    graph = {}
    for module, path in SOURCES.items():
        own, *others = (
            tuple(each.split(".")[:depth]) for each in (module, *filter(None, map(module_of, imported_names(path))))
        )
        graph.setdefault(own, set()).update(set(others) - {own})
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.integration
def test_all_but_the_engine_and_the_model_import_without_jax_or_torch():
    modules = [
        f"gzero_jax.{name}"
        for name in SOURCES
        if not name.startswith(("engine.", "model.", "check.measurements", "check.timing"))
    ]
    program = (
        "import importlib, sys\n"
        "from importlib.machinery import PathFinder\n"
        "find, absent = PathFinder.find_spec, ['jax', 'jaxlib', 'flax', 'optax', 'orbax', 'torch']\n"
        "PathFinder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)\n"
        "for name in sys.argv[1:]:\n"
        "    importlib.import_module(name.removesuffix('.__init__'))\n"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, *modules], cwd=PACKAGE.parent, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.integration
def test_training_imports_nothing_of_the_cost_model():
    commands = ", ".join(f"gzero_jax.commands.{name}" for name in ("run", "dpo", "sweep", "status"))
    program = f"import sys, {commands}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE.parent, text=True).split()
    assert "gzero_jax.hardware.prices" in modules and "gzero_jax.cost" not in modules


def test_commands_holds_one_module_for_each_command_and_nothing_else():
    assert {path.stem for path in (PACKAGE / "commands").glob("*.py")} == {"__init__", *COMMANDS}


def test_the_method_reads_and_writes_no_files():
    assert [
        name for name, path in SOURCES.items() if name.startswith("method.") and "io.files" in path.read_text()
    ] == []


def test_only_what_spells_out_terminal_codes_writes_to_the_terminal():
    writers = {
        str(path.relative_to(PACKAGE.parent))
        for path in (*SOURCES.values(), *PACKAGE.parent.glob("launch_tpu/*.py"))
        if re.search(
            r"(?<!['\w])(print|tqdm\.write|std(out|err)\.write)\((?!json\.dumps)", path.read_text(encoding="utf-8")
        )
    }
    assert writers == {"gzero_jax/io/progress.py", "gzero_jax/io/columns.py"}


def test_no_module_would_hide_a_public_name_once_it_is_imported():
    assert set(gzero_jax.__all__).isdisjoint(name.partition(".")[0] for name in SOURCES)
