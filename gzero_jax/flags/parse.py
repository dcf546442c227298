"""Arguments in, one frozen config out."""

import dataclasses
import difflib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from absl import flags

from gzero_jax.config import Config
from gzero_jax.config.declare import check_ranges, declared
from gzero_jax.errors import UserError
from gzero_jax.flags import files

ALIASES = {name.replace("challenger", "proposer"): name for name in Config().flags() if "challenger" in name}
"""The paper's Proposer is the challenger in its authors' flags, whose names a run stores."""
_FROM_ENVIRONMENT = {"storage_path": "G_ZERO_STORAGE", "compilation_cache": "G_ZERO_CACHE"}
_BOOLEAN_WORDS = ("true", "false", "t", "f", "1", "0")
_DEFINE: dict[type, Any] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}


def parse(arguments: Sequence[str]) -> tuple[Config, list[str]]:
    """The config, and the arguments that are no flags.

    Every command takes every flag, so that a run's `config.flags` serves them all.
    """
    config, _, words = parse_with(arguments, ())
    return config, words


def parse_with(arguments: Sequence[str], more: Sequence[Any]) -> tuple[Config, list[Any], list[str]]:
    """As `parse`, for a program with more groups of flags. They come back with their values."""
    values = _define(more)
    own = _define(more)
    joined = list(_join_values(arguments, values))
    try:
        _, *words = values(["gzero", *files.expand(joined)])
        own(["gzero", *itertools.filterfalse(files.is_flag_file, joined)])
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(values), n=1)
        advice = f"Did you mean --{close[0]}?" if close else "`gzero COMMAND --helpfull` lists the flags."
        raise UserError(f"There is no flag --{error.flagname}. {advice}") from None
    except flags.Error as error:
        raise UserError(f"Bad value: {error}") from None
    parsed: dict[str, Any] = {
        name: tuple(filter(None, value)) if isinstance(value, list) else value
        for name, value in values.flag_values_dict().items()
        if name not in ALIASES
    }
    parsed["documents"] = files.or_shipped_example(parsed["documents"])
    parsed["eval_tasks"] = tuple(map(files.or_shipped_example, parsed["eval_tasks"]))
    groups = [dataclasses.replace(group, **{name: parsed.pop(name) for name in vars(group)}) for group in more]
    for group in groups:
        check_ranges(group)
    given, typed = (frozenset(name for name in parsed if each[name].present) for each in (values, own))
    return Config(given=given, typed=typed).with_flags(**parsed), groups, words


def _define(more: Sequence[Any]) -> flags.FlagValues:
    values = flags.FlagValues()
    for group in (*Config().groups().values(), *more):
        for name, default, spec in declared(group):
            define = _DEFINE[type(default)]
            if name in _FROM_ENVIRONMENT:
                default = os.environ.get(_FROM_ENVIRONMENT[name]) or default
            define(name, list(default) if isinstance(default, tuple) else default, spec.help, flag_values=values)
    for alias, name in ALIASES.items():
        flags.DEFINE_alias(alias, name, flag_values=values, module_name=__name__)
    return values


def _join_values(arguments: Iterable[str], values: flags.FlagValues) -> Iterator[str]:
    """Joins `--flagfile FILE` into one argument, and so `--run_phase1 false`, as the authors' code reads it.

    absl would read true and a stray word.
    """
    switches = {f"--{name}" for name in values if values[name].boolean}
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        names_a_file = files.is_flag_file(argument) and "=" not in argument
        if rest and (names_a_file or (argument in switches and rest[0].lower() in _BOOLEAN_WORDS)):
            argument += "=" + rest.pop(0)
        yield argument
