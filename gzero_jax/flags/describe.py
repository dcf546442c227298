"""Flags described for people: `--help`, and the table in the docs."""

import textwrap
from collections.abc import Container, Iterable
from typing import Any

from gzero_jax.config import Config
from gzero_jax.config.declare import Spec, declared, spell


def as_help(names: Iterable[str]) -> str:
    """The help of the flags and groups that `names` give. Each group stands where its first flag is named."""
    defaults = Config()
    group_of = {name: group for group in defaults.groups().values() for name in vars(group)}
    wanted = defaults.flags(*names)
    return "\n".join(group_help(group, wanted) for group in dict.fromkeys(group_of[name] for name in wanted))


def group_help(group: Any, wanted: Container[str]) -> str:
    lines = ["", f"{group.__doc__}:"]
    for name, default, spec in declared(group):
        if name in wanted:
            lines += [f"  --{name}={spell(default)}", textwrap.indent(textwrap.fill(_explain(spec), 90), " " * 6)]
    return "\n".join(lines)


def as_markdown(*more: Any) -> str:
    lines = ["# Flags", "", "`make docs` writes this page from `gzero_jax/config/` and `launch_tpu/options.py`."]
    for group in (*Config().groups().values(), *more):
        lines += ["", f"## {group.__doc__}", "", "| flag | default | meaning |", "|---|---|---|"]
        for name, default, spec in declared(group):
            shown = f"`{spell(default)}`" if spell(default) else ""
            lines.append(f"| `--{name}` | {shown} | {_explain(spec)} |")
    return "\n".join(lines)


def _explain(spec: Spec) -> str:
    return f"{spec.help} ({spec.allowed})" if spec.allowed else spec.help
