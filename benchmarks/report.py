"""Times the report of three rounds of 2,000 pairs, from its making to its first pairs in chromium.

python -m benchmarks.report RUN    # its first pool's rows are repeated, and its answers grown to 1,000 tokens
"""

import itertools
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright import sync_api

from gzero_jax.io.files import write_rows
from gzero_jax.io.rows import read_rows
from gzero_jax.main import main

ROUNDS = 3
PAIRS = 2000
TOKENS = 1000
_QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def grow(run: Path, grown: Path, rounds: int = ROUNDS, pairs: int = PAIRS, tokens: int = TOKENS) -> None:
    """Copies a run, with its first pool's rows repeated and their answers grown."""
    shutil.copytree(run, grown, ignore=shutil.ignore_patterns("round_?"))
    rows = []
    for row in (row.fields for row in read_rows(run / "round_1/raw_pool.jsonl")):
        times = round(tokens / len(row["a_hard_ids"]))
        longer = {key: value * times for key, value in row.items() if key.startswith("a_hard")}
        rows.append({**row, **longer, "a_assisted": longer["a_hard"]})
    for number in range(1, rounds + 1):
        shutil.copytree(run / "round_1", grown / f"round_{number}", ignore=shutil.ignore_patterns("checkpoints"))
        write_rows(grown / f"round_{number}/raw_pool.jsonl", itertools.islice(itertools.cycle(rows), pairs))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, sync_api.sync_playwright() as playwright:
        grow(Path(sys.argv[1]), Path(scratch, "grown"))
        started = time.perf_counter()
        path = Path(scratch, "grown/report.html")
        assert main(["report", f"--storage_path={scratch}", "--tag=grown"]) == 0
        print(f"made in {time.perf_counter() - started:.1f} s, {path.stat().st_size / 1e6:.0f} MB")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        seconds = []
        for _ in range(5):
            with browser.new_page(offline=True) as page:
                started = time.perf_counter()
                page.goto(path.as_uri())
                page.wait_for_selector(".pair")
                seconds.append(time.perf_counter() - started)
        print(f"opens in {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
