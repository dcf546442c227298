"""Real kills, and all that a kill could leave behind."""

import contextlib
import functools
import itertools
import json
import os
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

from gzero_jax.main import main
from gzero_jax.runs.accounting.budget import Budget
from gzero_jax.runs.resume.cache import ResultCache
from tests.fake_policy import faking_the_engine

_FILE_EVENTS = ("os.rename", "os.mkdir", "os.remove", "os.rmdir")
_REWRITTEN_ALL_THE_TIME = ("status.json", "spent.json")


def try_once(flags, folder, events, delay, log, fake):
    """One try at a run, which SIGKILL ends shortly after so many events. `log` gets each result's key.

    Events are changes in the run folder, and pieces of work on the device.
    """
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


@contextlib.contextmanager
def noting_each_state(folder):
    """Yields a list that gets the folder's contents after each change: bytes by path, and None for a folder."""
    states = [{}]

    def noting_after(name):
        change = getattr(os, name)

        def change_and_note(*arguments, **keywords):
            change(*arguments, **keywords)
            known, state = states[-1] | dict.fromkeys(map(str, arguments)), {}
            for parent, folders, files in os.walk(folder):
                state |= {f"{parent}/{each}": None for each in folders}
                paths = (f"{parent}/{each}" for each in files if each not in _REWRITTEN_ALL_THE_TIME)
                state |= {path: known.get(path) or Path(path).read_bytes() for path in paths}
            if state != states[-1]:
                states.append(state)

        return change_and_note

    with mock.patch.multiple(os, **{name: noting_after(name) for name in ("replace", "unlink", "rmdir")}):
        yield states


def restore(state):
    for path, content in state.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).mkdir(exist_ok=True) if content is None else Path(path).write_bytes(content)


def saved_results(state):
    """The folder and the key of each saved sample and score."""
    for path, content in state.items():
        folder, name = os.path.split(path)
        if name.startswith("work_"):
            yield from ((folder, key) for key in _keys_in(content))


@functools.cache
def _keys_in(content):
    return list(json.loads(content)["results"])


@contextlib.contextmanager
def noting_new_results():
    """Yields a set that gets the folder and the key of each sample and score that is computed."""
    made, add = set(), ResultCache.add

    def noting_add(cache, results):
        made.update((str(cache._folder), key) for key in results)
        add(cache, results)

    with mock.patch.object(ResultCache, "add", noting_add):
        yield made
