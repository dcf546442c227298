"""The HTML page. Its content security policy lets a browser run our one script, and fetch nothing."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from gzero_jax import __version__
from gzero_jax.analysis.calibration.relation import findings
from gzero_jax.analysis.report.charts import draw_charts
from gzero_jax.analysis.report.overview import overview_of
from gzero_jax.analysis.report.record import RunRecord
from gzero_jax.analysis.sweep import sweep_cells, sweep_remark
from gzero_jax.evals.summary import ABOUT_INTERVALS
from gzero_jax.method.records import PoolEntry

_HERE = Path(__file__).parent
_STEPS_PER_NAT = 1000


def render_page(runs: Sequence[RunRecord]) -> str:
    template, script, style = ((_HERE / f"page.{kind}").read_text("utf-8") for kind in ("html", "js", "css"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(template).render(
        runs=[(run, overview_of(run)) for run in runs],
        charts=list(draw_charts(runs)),
        # Without a `<`, no text can end the element that holds it.
        pairs=json.dumps(list(_pairs(runs)), separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
        about_intervals=ABOUT_INTERVALS,
        findings=findings,
        sweep_cells=sweep_cells,
        sweep_remark=sweep_remark,
        version=__version__,
    )


def _pairs(runs: Sequence[RunRecord]) -> Iterator[dict[str, Any]]:
    for run in runs:
        for each in run.rounds:
            source = f"{run.name}, round {each.number}" if runs[1:] else f"round {each.number}"
            for entry, outcome in zip(each.pool, each.outcomes, strict=True):
                texts = {
                    "question": entry.question,
                    "hint": entry.hint,
                    "unhinted": entry.a_hard,
                    "hinted": entry.a_assisted,
                }
                yield {
                    "source": source,
                    "fate": outcome,
                    "family": entry.family,
                    "delta": entry.delta,
                    **texts,
                    "tokens": _tokens(entry),
                }


def _tokens(entry: PoolEntry) -> str:
    """Each token's characters and its δ in thousandths, as 16-bit integers: a page may hold millions."""
    if not entry.a_hard_token_chars or not entry.a_hard_token_deltas:
        return ""
    both = np.column_stack([entry.a_hard_token_chars, np.multiply(entry.a_hard_token_deltas, _STEPS_PER_NAT)])
    return base64.b64encode(both.round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes()).decode()
