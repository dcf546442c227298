"""One try at a run, which SIGKILL ends shortly after a given number of events."""

import contextlib
import itertools
import os
import signal
import sys
import threading

from gzero_jax.main import main
from gzero_jax.runs.budget import Budget
from gzero_jax.runs.resume.cache import ResultCache
from tests.fake_policy import faking_the_engine

_FILE_EVENTS = ("os.rename", "os.mkdir", "os.remove", "os.rmdir")


def try_once(flags, folder, events, delay, log, fake):
    """Events are changes in the run folder, and pieces of work on the device. `log` gets each result's key."""
    seen, add, check = itertools.count(1), ResultCache.add, Budget.check

    def event():
        if next(seen) == events:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    def logging_add(cache, results):
        with log.open("a") as file:
            file.writelines(f"{key}\n" for key in results)
        add(cache, results)

    ResultCache.add = logging_add
    Budget.check = lambda budget: (event(), check(budget))
    sys.addaudithook(lambda name, about: name in _FILE_EVENTS and str(folder) in str(about[0]) and event())
    with faking_the_engine() if fake else contextlib.nullcontext():
        os._exit(main(flags))
