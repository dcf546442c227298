"""A folder's `summary.json`, to which each evaluation of the same model adds its tasks."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from gzero_jax.errors import UserError
from gzero_jax.evals.intervals import BootstrapEstimate
from gzero_jax.evals.summary import PAPER_FIGURES, Evaluation, Figure, average_of
from gzero_jax.io.progress import say
from gzero_jax.io.shared_path import SharedPath


def add_to_summary(folder: SharedPath, evaluation: Evaluation) -> None:
    """Writes an evaluation's entries over those of the same tasks, and takes the average over old and new."""
    summary_file, resamples_file = folder / "summary.json", folder / "resamples.json"
    earlier = _unless_damaged(summary_file)
    others = {task: entry for task, entry in earlier.items() if task not in (*evaluation.tasks, "average")}
    # An interval cannot be put together from other intervals, so the resampled values of each figure are kept.
    stored = _unless_damaged(resamples_file)
    figures = {
        key: _from_json(stored[" ".join(key)]) for key in PAPER_FIGURES if key[0] in others and " ".join(key) in stored
    }
    figures |= evaluation.figures
    average = average_of(figures)
    averaged_before = earlier.get("average", {}).get("figures", ())
    if len(averaged_before) > len(figures) and all(name.split()[0] in others for name in averaged_before):
        average = {"average": earlier["average"]}  # 0.4.0 kept no resampled values.
    if figures:
        resamples_file.write_json({" ".join(key): _as_json(figure) for key, figure in figures.items()})
    summary_file.write_json(average | others | {task: evaluation.summary[task] for task in evaluation.tasks})


def _unless_damaged(file: SharedPath) -> dict[str, Any]:
    try:
        return file.read_object() or {}
    except UserError as error:
        say(f"Note: {error} It is written anew, from this evaluation's tasks alone.")
        return {}


def _as_json(figure: Figure) -> dict[str, str]:
    parts = {name: np.hstack([each.value, each.lows, each.highs]) for name, each in figure._asdict().items() if each}
    return {name: base64.b64encode(values.astype("<f8").tobytes()).decode() for name, values in parts.items()}


def _from_json(parts: Mapping[str, Any]) -> Figure:
    arrays = {name: np.frombuffer(base64.b64decode(text), "<f8") for name, text in parts.items()}
    return Figure(**{name: BootstrapEstimate(float(each[0]), *np.split(each[1:], 2)) for name, each in arrays.items()})
