"""`learn`: `run`, with the defaults that `config/learning.py` gives it."""

import dataclasses
import shlex

from gzero_jax.commands import Result, run
from gzero_jax.config import Config
from gzero_jax.io.hosts import Hosts


def execute(config: Config, hosts: Hosts) -> Result:
    result = run.execute(config, hosts)
    if config.rounds.seeds:
        return result
    chat = f"gzero chat --model_name={shlex.quote(str(config.run.folder))} --show_base"
    return dataclasses.replace(result, text=f"{result.text}\nTo talk to the trained model: {chat}")
