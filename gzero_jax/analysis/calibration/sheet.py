"""The blind CSV sheet that people fill in: writing it, and reading their labels back."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from gzero_jax.analysis.calibration.draw import CRITERIA, DrawnPair, Labels
from gzero_jax.errors import UserError
from gzero_jax.io.rows import read_rows

_A_WINS = {"a": 1.0, "b": 0.0, "tie": 0.5, "equal": 0.5, "same": 0.5}
_LONGEST_CELL = 16_000  # Excel holds 32,767 UTF-16 units, and a character may take two.
_STARTS_A_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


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
