"""Times the quickstart with nothing compiled, then a later run's start, then ten times that run's questions.

python -m benchmarks.growth [--flag=value ...]
"""

import concurrent.futures
import contextlib
import io
import multiprocessing
import sys
import tempfile
import time
from unittest import mock

from benchmarks.memory import peak_gb
from gzero_jax.io.progress import Progress, TokenKind
from gzero_jax.main import main

_POOL_ONLY = ("--num_rounds=1", "--run_phase1=false", "--full_pool")
RUNS = {
    "quickstart": (),
    "32 questions": (*_POOL_ONLY, "--num_questions=32"),
    "320 questions": (*_POOL_ONLY, "--num_questions=320"),
}


def measure(flags: list[str], started: float) -> str:
    count = Progress.count
    sampled_at = []

    def note_time(progress: Progress, kind: TokenKind, tokens: int) -> None:
        if kind == "sampled":
            sampled_at.append(time.time() - started)
        count(progress, kind, tokens)

    with mock.patch.object(Progress, "count", note_time), contextlib.redirect_stdout(io.StringIO()):
        assert main(flags) == 0
    return f"{time.time() - started:.0f} s, first tokens after {sampled_at[0]:.1f} s, peak {peak_gb():.2f} GB"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        common = ["--flagfile=configs/quickstart.flags", f"--storage_path={scratch}", f"--compilation_cache={scratch}"]
        for name, flags in RUNS.items():
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                figures = fresh.submit(measure, [*common, *sys.argv[1:], *flags, f"--tag={name}"], time.time())
                print(f"{name}: {figures.result()}", flush=True)
