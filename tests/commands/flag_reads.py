"""Fails any test in which a command reads a flag that its `--helpfull` does not list."""

import dataclasses
import functools
import sys

from gzero_jax.commands import COMMANDS, dispatch
from gzero_jax.config import Config

_FLAGS = Config().flags()
_CHECKS = ("__post_init__", "__eq__", "dispatch")
# A command that sets a flag itself never reads the user's value.
_SET_BY = {"dpo": {"objective", "hint_file", "documents_as_hints"}}
_reads = set()


def checking_dispatch(name, config):
    groups = {key: _recording(type(group))(**vars(group)) for key, group in config.groups().items()}
    _reads.clear()
    result = dispatch(name, dataclasses.replace(config, **groups))
    unlisted = _reads - Config().flags(*COMMANDS[name].flags).keys() - _SET_BY.get(name, set())
    assert not unlisted, f"`{name} --helpfull` lacks {sorted(unlisted)}"
    return result


@functools.cache
def _recording(group_type):
    def __getattribute__(self, name):
        if name in _FLAGS:
            caller = sys._getframe(1)
            module = caller.f_globals["__name__"]
            checks_it = caller.f_code.co_name in _CHECKS or module.startswith(
                ("gzero_jax.flags", "gzero_jax.config.declare")
            )
            if module.startswith("gzero_jax.") and not checks_it:
                _reads.add(name)
        return object.__getattribute__(self, name)

    return type(
        group_type.__name__, (group_type,), {"__getattribute__": __getattribute__, "__doc__": group_type.__doc__}
    )
