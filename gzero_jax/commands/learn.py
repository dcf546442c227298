"""`learn`: `run`, with the defaults that `config/learning.py` gives it."""

from gzero_jax.commands.run import execute

__all__ = ["execute"]
