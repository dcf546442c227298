"""BLEU clustering of a large batch, and `report` and `calibrate` on a large pool.

python -m benchmarks.scale RUN    # its first pool is grown to 20,000 rows, with answers of 2,000 tokens
"""

import concurrent.futures
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.memory import peak_gb
from gzero_jax.method.proposer.diversity import cluster_shares

QUESTIONS = 1280
WORDS = 150
ROWS = 20_000
TOKENS = 2000


def questions() -> list[str]:
    """Texts with words as frequent as a language has them. Each is one of 200, with a part of its words changed."""
    random = np.random.default_rng(0)
    originals = random.zipf(1.3, (200, WORDS))[random.integers(200, size=QUESTIONS)]
    changed = random.random((QUESTIONS, WORDS)) < random.uniform(0, 0.3, (QUESTIONS, 1))
    return [" ".join(map(str, row)) for row in np.where(changed, random.zipf(1.3, changed.shape), originals)]


def measure(*arguments: str) -> str:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "gzero_jax.main", *arguments], check=True, stdout=subprocess.DEVNULL)
    return f"{arguments[0]}: {time.perf_counter() - started:.0f} s, {peak_gb(of_children=True):.2f} GB"


if __name__ == "__main__":
    texts = questions()
    started = time.process_time()
    clusters = sum(1 / share for share in cluster_shares(texts, 0.5)) / QUESTIONS
    print(f"clustering: {time.process_time() - started:.1f} s of CPU, {clusters:.0f} clusters")
    with tempfile.TemporaryDirectory() as scratch:
        report.grow(Path(sys.argv[1]), Path(scratch, "grown"), 1, ROWS, TOKENS)
        for command in (["report"], ["calibrate", f"--sheet={scratch}/sheet.csv"]):
            # A process knows only the highest peak among all of its children.
            with concurrent.futures.ProcessPoolExecutor(1) as fresh:
                print(fresh.submit(measure, *command, f"--storage_path={scratch}", "--tag=grown").result())
        print(f"the page: {Path(scratch, 'grown/report.html').stat().st_size / 1e6:.0f} MB")
