"""The command line in a process of its own, which sends itself a signal at a chosen call.

python -m tests.faulty module:Class.method:count:SIGNAL [arguments of gzero]
"""

import itertools
import os
import pkgutil
import signal
import sys

import tests.without_torch  # noqa: F401
from gzero_jax.main import main


def signal_at(target, count, name):
    owner, _, attribute = target.rpartition(".")
    original, calls = pkgutil.resolve_name(target), itertools.count(1)

    def counting(*arguments, **keywords):
        if next(calls) == count:
            os.kill(os.getpid(), signal.Signals[name])
        return original(*arguments, **keywords)

    setattr(pkgutil.resolve_name(owner), attribute, counting)


if __name__ == "__main__":
    if fault := sys.argv[1]:
        target, count, name = fault.rsplit(":", 2)
        signal_at(f"gzero_jax.{target}", int(count), name)
    sys.exit(main(sys.argv[2:]))
