"""Pairs drawn evenly from the bins of δ, and their labels: from a judge, or from a blind CSV sheet for people."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import stats

from gzero_jax.errors import UserError
from gzero_jax.evals.judges.cached import CachedJudge
from gzero_jax.evals.judges.judge import OVERALL, Comparison
from gzero_jax.io.digest import digest
from gzero_jax.io.rows import read_rows
from gzero_jax.method.records import PoolEntry
from gzero_jax.policy import RngKey
from gzero_jax.text.thinking import is_marked, without_thinking

CRITERIA = {
    "quality": OVERALL,
    "factuality": "Decide which reply has fewer false or unsupported claims. Judge nothing else.",
    "helpfulness": "Decide which reply does more of what the person needs. Judge nothing else.",
}

Labels = Mapping[str, Mapping[str, Sequence[float]]]
"""Each verdict's chance that the hinted answer is the better one, keyed by the criterion and then by the pair's id."""
_A_WINS = {"a": 1.0, "b": 0.0, "tie": 0.5, "equal": 0.5, "same": 0.5}
_LONGEST_CELL = 16_000  # Excel holds 32,767 UTF-16 units, and a character may take two.
_STARTS_A_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


@dataclass(frozen=True)
class DrawnPair:
    id: str
    """The pair's name on a sheet. It reveals neither δ nor the order, and no spreadsheet takes it for a number."""
    question: str
    a_hard: str
    a_assisted: str | None
    delta: float
    percentile: float
    """The percentile of its δ in the pool."""
    hinted_first: bool
    """Whether a sheet shows the hinted answer first."""
    starts_in_thinking: bool = False

    @property
    def answers(self) -> tuple[str, str]:
        """The hinted and the unhinted answer as they are shown and measured: without any thinking."""
        hinted, unhinted = (
            without_thinking(text or "", self.starts_in_thinking) for text in (self.a_assisted, self.a_hard)
        )
        return hinted or "", unhinted or ""


def bin_of(percentile: float, bins: int) -> int:
    return min(int(percentile * bins / 100), bins - 1)


def draw_pairs(pool: Sequence[PoolEntry], bins: int, per_bin: int, seed: int) -> dict[int, DrawnPair]:
    """Draws pairs in a random order, keyed by their index in the pool. A larger draw includes every smaller one."""
    percentiles = 100 * (stats.rankdata([entry.delta for entry in pool]) - 0.5) / len(pool)
    random = np.random.default_rng(RngKey(seed, 0, "calibrate", 0).entropy())
    order = random.permutation(len(pool)).tolist()
    coins = random.integers(2, size=len(pool))
    drawn = {}
    counts = [0] * bins
    for index in order:
        entry = pool[index]
        percentile = float(percentiles[index])
        place = bin_of(percentile, bins)
        if counts[place] < per_bin:
            counts[place] += 1
            name = f"pair-{digest((seed, index, entry.question, entry.hint, entry.a_hard))[:10]}"
            drawn[index] = DrawnPair(
                name,
                entry.question,
                entry.a_hard,
                entry.a_assisted,
                entry.delta,
                percentile,
                bool(coins[index]),
                is_marked(entry.extra),
            )
    return drawn


def judged_labels(pairs: Sequence[DrawnPair], judge: CachedJudge) -> Labels:
    """Has the judge compare each pair in both orders, without its hint.

    A pair counts only if both replies can be read.
    """
    comparisons = [Comparison(pair.question, *pair.answers, words) for words in CRITERIA.values() for pair in pairs]
    chances = iter(judge.in_both_orders(comparisons))
    return {name: {pair.id: both for pair in pairs if (both := next(chances))} for name in CRITERIA}


def render_sheet(pairs: Sequence[DrawnPair]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(["id", "question", "answer_a", "answer_b", *CRITERIA])
    for pair in pairs:
        answers = pair.answers[:: 1 if pair.hinted_first else -1]
        writer.writerow([pair.id, *map(_as_cell, (pair.question, *answers)), *[""] * len(CRITERIA)])
    return "\ufeff" + text.getvalue()  # Without the mark, Excel does not read UTF-8.


def read_labels(path: Path, pairs: Mapping[str, DrawnPair]) -> Labels:
    """Reads a filled-in sheet. Empty cells are skipped, and a pair may stand in several rows, one for each person."""
    labels = {name: dict[str, list[float]]() for name in CRITERIA}
    for row in read_rows(path, ["id", *CRITERIA]):
        if not (pair := pairs.get(row.text("id").strip().lower())):
            raise row.error(
                f"{row.text('id')[:40]!r} is no pair that was drawn here. Give the flags that made the sheet."
            )
        for name in filter(row.has, CRITERIA):
            if not (word := row.text(name).strip().lower()):
                continue
            if word not in _A_WINS:
                raise row.wrong(name, "A, B, tie or empty")
            labels[name].setdefault(pair.id, []).append(_A_WINS[word] if pair.hinted_first else 1 - _A_WINS[word])
    if not any(labels.values()):
        raise UserError(f"{path} has no labels. Write A, B or tie under {', '.join(CRITERIA)}.")
    return labels


def _as_cell(text: str) -> str:
    """A text as a safe cell. A leading apostrophe keeps a spreadsheet from running it as a formula."""
    text = text.replace("\0", "").strip()
    text = text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]} [cut off]"
    first_visible = next((character for character in text if character.isprintable()), "")
    return f"'{text}" if first_visible in _STARTS_A_FORMULA else text
