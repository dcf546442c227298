"""Saving and loading a round's pool and its pairs. Saving returns the record of the stage."""

import dataclasses
import statistics

from gzero_jax.errors import UserError
from gzero_jax.method.placebo import summarise_placebo
from gzero_jax.method.pool.filter import Selection, select_pairs
from gzero_jax.method.records import Pair, Pool, as_json
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import POOL, Record


def save_pool(folder: RunFolder, number: int, pool: Pool) -> Record:
    folder.pool_file(number).write_rows(map(as_json, pool.entries))
    record: Record = {"proposals": pool.proposals, "valid": len(pool.entries)}
    if deltas := [entry.delta for entry in pool.entries if entry.delta is not None]:
        record |= {"delta_mean": statistics.fmean(deltas), "delta_median": statistics.median(deltas)}
    return record | ({"placebo": placebo} if (placebo := summarise_placebo(pool.entries)) else {})


def load_pool(folder: RunFolder, number: int) -> Pool:
    return Pool(folder.whole_pool(number), folder.records(number)[POOL.name]["proposals"])


def save_pairs(folder: RunFolder, number: int, selection: Selection) -> Record:
    (folder.round(number) / "dpo_data.jsonl").write_rows(map(as_json, selection.pairs))
    folder.pool_file(number).write_rows(map(as_json, selection.pool))
    return selection.counts


def load_pairs(folder: RunFolder, number: int) -> Selection:
    selection = select_pairs(folder.whole_pool(number), folder.filter_config(number))
    if folder.config.pool.control == "none":
        return selection
    rows = (folder.round(number) / "dpo_data.jsonl").read_rows()  # A control's answers are not in the pool.
    if len(rows) != len(selection.pairs):
        raise UserError(
            f"{folder.round(number)}/dpo_data.jsonl has lost rows. Restore it, or delete stages/pairs.json."
        )
    return dataclasses.replace(selection, pairs=list(map(Pair.from_row, rows)))
