"""Flags described for people: `--help`, and the table in the docs."""

import textwrap
from collections.abc import Container, Iterable
from typing import Any

from gzero_jax.config import Config
from gzero_jax.config.declare import Spec, declared, spell

_COLUMN = 20
_WIDTH = 100


def as_help(names: Iterable[str], defaults: Config) -> str:
    """The help of the flags and groups that `names` give. Each group stands where its first flag is named."""
    group_of = {name: group for group in defaults.groups().values() for name in vars(group)}
    wanted = defaults.flags(*names)
    return "\n".join(group_help(group, wanted) for group in dict.fromkeys(group_of[name] for name in wanted))


def as_short_help(names: Iterable[str], defaults: Config) -> str:
    """The help of some flags, in two columns."""
    known = {name: rest for group in defaults.groups().values() for name, *rest in declared(group)}
    lines = []
    for name in names:
        default, spec = known[name]
        text = _explain(spec) + (f" Default: {spell(default)}." if default else "")
        first, others = f"  --{name}  ".ljust(_COLUMN), " " * _COLUMN
        lines.append(textwrap.fill(text, _WIDTH, initial_indent=first, subsequent_indent=others))
    return "\n".join(lines)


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
