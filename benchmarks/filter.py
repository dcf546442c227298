"""Time and memory of `filter` on pools of 20,000 and 200,000 rows: `python -m benchmarks.filter`."""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.memory import peak_gb
from gzero_jax.io.files import write_rows


def row(rng: random.Random) -> dict[str, object]:
    """Answers of 2,000 characters and 500 token ids, as an 8B model writes them."""
    answers = {key: rng.randbytes(1000).hex() for key in ("a_hard", "a_assisted")}
    ids = {f"{key}_ids": list(range(start := rng.randrange(10**5), start + 500)) for key in answers}
    return {"question": "Why?", "hint": "So.", "delta": rng.random(), **answers, **ids}


if __name__ == "__main__":
    for count in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as scratch:
            pool = Path(scratch, "pool.jsonl")
            rng = random.Random(0)
            write_rows(pool, (row(rng) for _ in range(count)))
            command = [sys.executable, "-m", "gzero_jax.main", "filter", f"--input={pool}", f"--output={scratch}/pairs"]
            before = sum(os.times()[2:4])
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds = sum(os.times()[2:4]) - before
            size = pool.stat().st_size / 1e9
            print(f"{count:,} rows, {size:.1f} GB: {seconds:.1f} s of CPU, peak {peak_gb(of_children=True):.2f} GB")
