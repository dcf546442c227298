"""G-Zero self-play in JAX. The names in `__all__` are its Python interface; all modules are internal."""

from typing import TYPE_CHECKING, Any

from gzero_jax.errors import UserError

if TYPE_CHECKING:
    from gzero_jax.api import Model, Run, compare, cost, dpo, evaluate, export, learn, load, plan, report, run, sweep

__version__ = "0.8.0"
__all__ = [
    "Model",
    "Run",
    "UserError",
    "compare",
    "cost",
    "dpo",
    "evaluate",
    "export",
    "learn",
    "load",
    "plan",
    "report",
    "run",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gzero_jax.dependencies import explaining_import_errors

    with explaining_import_errors():
        from gzero_jax import api  # Late, so that `--help` waits for no library.

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
