"""Libraries that are absent, broken or untested, and the command that mends them."""

import contextlib
import importlib.metadata
import importlib.util
import shlex
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet

from gzero_jax.errors import UserError, first_line

TESTED = {"jax": ">=0.10.2,<0.12.1", "flax": ">=0.12.8,<0.12.13", "transformers": ">=5.17,<5.28"}
"""The libraries of which another version could run and give wrong numbers, with their ranges in `pyproject.toml`."""

_ROOT = Path(__file__).parents[1]
# Each of these works only with some releases of the others, so pip has to choose them together.
_ON_JAX = ("jax", "jaxlib", "flax", "optax", "orbax")
# These have to match JAX's version, which its extra sees to.
_JAX_EXTRAS = {"libtpu": "tpu", "jax_cuda12_plugin": "cuda12", "jax_cuda13_plugin": "cuda13"}


def require(*names: str) -> None:
    """Refuses untested versions of these libraries."""
    for name in names:
        allowed = SpecifierSet(TESTED[name], prereleases=True)
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # Its import will fail, and be explained.
            version = importlib.metadata.version(name)
            if version not in allowed:
                raise UserError(f"{name} {version} is installed, and gzero-jax needs {allowed}. {_how_to_mend(name)}")
            imported = getattr(sys.modules.get(name), "__version__", version)
            if imported not in allowed:
                raise UserError(f"{name} {imported} was imported before {version} was installed. Restart Python.")


def require_extra(extra: str, needed_by: str, *modules: str) -> None:
    """Refuses to go on without the modules that an optional extra brings."""
    if not all(map(importlib.util.find_spec, modules)):
        raise UserError(f"{needed_by} needs the extra `{extra}`. {_pip_install(extra=f'[{extra}]')}")


@contextlib.contextmanager
def explaining_import_errors() -> Iterator[None]:
    """Turns the error of a library that is absent, or that fails while it is imported, into a message."""
    try:
        yield
    except Exception as error:
        module = _failed_import(error)
        if module in ("", __package__, *sys.stdlib_module_names):
            raise
        raise UserError(f"{module} cannot be imported ({first_line(error)[:100]}). {_how_to_mend(module)}") from None


def _failed_import(error: Exception) -> str:
    """The outermost library that was being imported, if any was."""
    importing = (
        frame.f_globals["__name__"].partition(".")[0]
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>" and "__name__" in frame.f_globals
    )
    missing = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    return next((name for name in importing if name != __package__), missing)


def _how_to_mend(module: str) -> str:
    if module not in _ON_JAX:
        return _pip_install()
    extras = ",".join(extra for plugin, extra in _JAX_EXTRAS.items() if importlib.util.find_spec(plugin))
    return _pip_install("--upgrade", f"jax[{extras}]" if extras else "jax", "flax", "optax", "orbax-checkpoint")


def _pip_install(*more: str, extra: str = "") -> str:
    """The command that installs this very copy again, and so brings each library into its range."""
    wheel = next(iter(importlib.metadata.distributions(name="gzero-jax", path=[str(_ROOT)])), None)
    project = [f"gzero-jax{extra}=={wheel.version}"] if wheel else ["--editable", f"{_ROOT}{extra}"]
    return f"Run: {shlex.join([sys.executable, '-m', 'pip', 'install', *project, *more])}"
