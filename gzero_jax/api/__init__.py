"""The Python interface. Keyword arguments are the command line's flags, and results are its rows and its JSON."""

from gzero_jax.api.commands import compare, evaluate, export, learn, report, run
from gzero_jax.api.model import Model, load
from gzero_jax.api.runs import Run

__all__ = ["Model", "Run", "compare", "evaluate", "export", "learn", "load", "report", "run"]
