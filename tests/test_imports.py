import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "gzero_jax"
BASICS = {
    "__version__",
    "errors",
    "files",
    "progress",
    "config",
    "flags",
    "digest",
    "hosts",
    "rows",
    "slices",
    "accelerators",
    "dependencies",
    "machine",
}
# What each part may import, besides itself and the basics.
MAY_IMPORT = {
    "__init__": {"api"},
    **{name: set() for name in BASICS},
    "policy": set(),
    "pretrained": set(),
    "text": {"policy", "pretrained"},
    "method": {"policy", "text"},
    "runs": {"method", "policy"},
    "model": {"pretrained"},
    "engine": {"model", "policy", "pretrained"},
    "fallback": {"policy", "pretrained"},
    "check": {"runs", "policy", "engine", "model", "fallback", "pretrained"},
    "commands": {
        "check",
        "method",
        "runs",
        "policy",
        "engine",
        "fallback",
        "text",
        "pretrained",
        "evals",
        "analysis",
    },
    "analysis": {"runs", "method", "policy", "pretrained", "evals"},
    "evals": {"policy", "text"},
    "api": {"commands"},
    "main": {"commands"},
}
SOURCES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in sorted(PACKAGE.rglob("*.py"))}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "a relative import would escape this check"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + alias.name for alias in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("gzero_jax."))


@pytest.mark.parametrize("module", SOURCES)
def test_imports_point_one_way(module):
    part = module.partition(".")[0]
    assert set(imported_parts(SOURCES[module])) <= {part} | BASICS | MAY_IMPORT[part]


def test_all_but_the_engine_and_the_model_import_without_jax_or_torch():
    modules = [f"gzero_jax.{name}" for name in SOURCES if not name.startswith(("engine.", "model.", "check.work"))]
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
