"""Time and memory to make a run's material from 2,500 to 10,000 documents: `python -m benchmarks.documents MODEL`."""

import multiprocessing
import random
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from benchmarks.memory import peak_gb
from gzero_jax.config import Config
from gzero_jax.session.data.material import UserFiles, content_digests
from gzero_jax.session.model import open_model

WORDS = ["the", "colony", "stores", "honey", "for", "winter", "and", "a", "keeper", "checks", "each", "frame", "café"]


def document(rng: random.Random) -> str:
    """10 kB of Markdown, with a heading above every four paragraphs."""
    text = "# Bees\n\n"
    for number in range(25):
        sentences = (" ".join(rng.choices(WORDS, k=12)).capitalize() + "." for _ in range(6))
        text += f"## Part {number}\n\n" * (number % 4 == 0) + textwrap.fill(" ".join(sentences), 100) + "\n\n"
    return text


def measure(model_name: str, folder: str) -> None:
    config = Config().with_flags(model_name=model_name, documents=folder)
    model = open_model(config)
    seconds, memory = time.process_time(), peak_gb()
    material, rows = UserFiles.read(config.rollouts).encode(model.chat)
    content_digests(config.rollouts, rows, guide="")
    material.for_pool(config.pool.num_questions, config.model.seed, round=1)
    print(f"  {len(rows):,} passages, {time.process_time() - seconds:.1f} s of CPU, {peak_gb() - memory:.2f} GB more")


if __name__ == "__main__":
    rng = random.Random(0)
    texts = [document(rng) for _ in range(100)]
    for count in (2_500, 5_000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            size = sum(
                Path(folder, f"{n}.{'md' if n % 4 else 'txt'}").write_bytes(texts[n % 100].encode())
                for n in range(count)
            )
            print(f"{count:,} documents, {size / 1e6:.0f} MB:", flush=True)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(sys.argv[1], folder))
            process.start()
            process.join()
