"""Does δ tell a hint from another question's, and does that grow with the model?

    python -m studies.placebo

The primary figure is each model's mean paired difference. The second is the largest model's less the smallest's.
The rows that they come from are kept in `rows.jsonl`, and a model that has its rows there is not run again.
"""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import gzero_jax
from gzero_jax.io.files import write_rows
from gzero_jax.io.rows import read_rows

HERE = Path(__file__).parent
MODELS: dict[str, dict[str, Any]] = {
    **{size: {"model_name": f"HuggingFaceTB/SmolLM2-{size}-Instruct"} for size in ("135M", "360M", "1.7B")},
    # It would spend all of its tokens on thinking. Like the others, it gets no system prompt in this format.
    "3B": {"model_name": "HuggingFaceTB/SmolLM3-3B", "renderer_name": "qwen3_disable_thinking"},
}
KEPT = ("question", "hint", "a_hard", "delta", "delta_mismatched")


def main() -> None:
    file = HERE / "rows.jsonl"
    rows = [row.fields for row in read_rows(file)] if file.exists() else []
    for size, flags in MODELS.items():
        if all(row["model"] != size for row in rows):
            result = gzero_jax.run(flagfile=HERE / "placebo.flags", tag=f"placebo/{size}", **flags)
            pool = (row for row in gzero_jax.Run(result["run_folder"]).pool() if "delta_mismatched" in row)
            rows += ({"model": size} | {key: row[key] for key in KEPT} for row in pool)
            write_rows(file, rows)

    differences = {}
    for size in MODELS:
        own, other = np.transpose([(row["delta"], row["delta_mismatched"]) for row in rows if row["model"] == size])
        differences[size] = own - other
        low, high = stats.ttest_rel(own, other).confidence_interval()
        print(
            f"{size}: {len(own)} rows; δ {own.mean():.3f} with their own hint and {other.mean():.3f} with another's; "
            f"{differences[size].mean():+.3f} [{low:+.3f}, {high:+.3f}]; own is larger on {(own > other).sum()}"
        )
    smallest, *_, largest = MODELS
    last, first = differences[largest], differences[smallest]
    low, high = stats.ttest_ind(last, first, equal_var=False).confidence_interval()
    print(f"{largest} less {smallest}: {last.mean() - first.mean():+.3f} [{low:+.3f}, {high:+.3f}]")


if __name__ == "__main__":
    main()
