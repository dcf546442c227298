"""Flags described for people: `--help`, and the table in the docs."""

import textwrap
from collections.abc import Iterable
from typing import Any

from gzero_jax.config import Config
from gzero_jax.flags.declare import Spec, declared, spell


def as_help(groups: Iterable[Any]) -> str:
    lines = []
    for group in groups:
        lines += ["", f"{group.__doc__}:"]
        for name, default, spec in declared(group):
            lines += [f"  --{name}={spell(default)}", textwrap.indent(textwrap.fill(_explain(spec), 90), " " * 6)]
    return "\n".join(lines)


def as_markdown() -> str:
    lines = ["# Flags", "", "`make docs` writes this page from `gzero_jax/config.py`."]
    for group in Config().groups().values():
        lines += ["", f"## {group.__doc__}", "", "| flag | default | meaning |", "|---|---|---|"]
        for name, default, spec in declared(group):
            shown = f"`{spell(default)}`" if spell(default) else ""
            lines.append(f"| `--{name}` | {shown} | {_explain(spec)} |")
    return "\n".join(lines)


def _explain(spec: Spec) -> str:
    return f"{spec.help} ({spec.allowed})" if spec.allowed else spec.help
