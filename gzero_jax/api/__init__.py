"""The Python interface. Keyword arguments are the command line's flags, and results are its rows and its JSON."""

from gzero_jax.api.commands import compare, cost, dpo, evaluate, export, learn, plan, report, run, sweep
from gzero_jax.api.model import Model, load
from gzero_jax.api.runs import Run

__all__ = [
    "Model",
    "Run",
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
