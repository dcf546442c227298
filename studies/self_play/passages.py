"""Each seed's own passages, and the test's questions about them."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.errors import UserError
from gzero_jax.io.rows import read_rows

FEWEST_QUESTIONS = 70


class Split(NamedTuple):
    passages: list[dict[str, Any]]
    test: list[dict[str, Any]]
    numbers: list[int]
    """Each passage's row in the file of all, which a question names in `source_row`."""


def for_seed(seed: int, passages_file: Path, test_file: Path) -> Split:
    """The passages are shuffled once. Each seed takes the next ones, until they have enough questions."""
    passages, test = ([dict(row.fields) for row in read_rows(file)] for file in (passages_file, test_file))
    questions = Counter(row["source_row"] for row in test)
    left = np.random.default_rng(0).permutation(len(passages)).tolist()
    for _ in range(seed + 1):
        own: list[int] = []
        while sum(questions[number] for number in own) < FEWEST_QUESTIONS:
            if not left:
                raise UserError(f"{passages_file} has no passages left for seed {seed}. Take a lower one.")
            own.append(left.pop())
    return _split(own, [passages[number] for number in own], test)


def first_half(split: Split) -> Split:
    half = (len(split.passages) + 1) // 2
    return _split(split.numbers[:half], split.passages[:half], split.test)


def _split(numbers: list[int], passages: list[dict[str, Any]], test: list[dict[str, Any]]) -> Split:
    return Split(passages, [row for row in test if row["source_row"] in numbers], numbers)
