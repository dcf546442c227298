"""One try at a run, which SIGKILL ends shortly after a given number of events."""

import itertools
import os
import signal
import sys
import threading

from gzero_jax.main import main
from gzero_jax.progress import Progress
from gzero_jax.runs.memo import Memo

_FILE_EVENTS = ("os.rename", "os.mkdir", "os.remove", "os.rmdir")


def try_once(flags, folder, events, delay, log):
    """Events are changes in the run folder, and pieces of work on the device. `log` gets each result's name."""
    seen, keep, count = itertools.count(1), Memo.keep, Progress.count

    def event():
        if next(seen) == events:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    def logging_keep(memo, results):
        with log.open("a") as file:
            file.writelines(f"{name}\n" for name in results)
        keep(memo, results)

    Memo.keep, Progress.count = logging_keep, lambda *arguments: (event(), count(*arguments))
    sys.addaudithook(lambda name, about: name in _FILE_EVENTS and str(folder) in str(about[0]) and event())
    os._exit(main(flags))
