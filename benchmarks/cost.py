"""How far the cost model is off, and the figures that the docs take from it.

python -m benchmarks.cost              # each published speed, predicted from the others
python -m benchmarks.cost MODEL        # what each lever saves on the paper's recipe, and the price of its experiments
python -m benchmarks.cost PILOT RUN    # a run's hours, predicted from its tokens and another run's ledger
"""

import contextlib
import io
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from gzero_jax.flags.parse import parse
from gzero_jax.hardware.prices import Prices
from gzero_jax.main import main
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pricing.assumptions import Assumptions
from gzero_jax.pricing.calibration import left_out_errors, published_points
from gzero_jax.pricing.catalogue import Catalogue

MACHINES = {"v5e": "v5litepod-4", "h100": "h100-1"}
# Each adds to those before it.
LEVERS = {
    "none": "--draft_tokens=0 --nofill_tails --chosen_max_chars=1000000",
    "hinted answers stopped": "--chosen_max_chars=10000",
    "tails filled": "--fill_tails",
    "drafts": "--draft_tokens=15",
    "the base's evaluation kept": "--eval_cache=kept",
    "a short pool": "--stop_pool_early",
    "int8": "--quantize=int8",
    "three seeds, for each": "--seeds=0,1,2",
}
EXPERIMENTS = {
    "three rounds": "ablations/three_rounds",
    "two rounds, as for Llama": "qwen3_8b_base",
    "no Phase 1": "ablations/no_phase1",
    "windows": "ablations/windows",
    "pool sizes": "ablations/pool_sizes",
}


def priced(*flags: str) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["cost", "--json", *flags]) == 0
    return json.loads(printed.getvalue())


def spot_dollars(*flags: str, with_loops: bool = False) -> np.ndarray:
    """The bill on each of `MACHINES`. `gzero cost --accelerator` would show the same."""
    config, prices = parse(flags)[0], Prices.load()
    architecture = PretrainedModel.open(config.model.model_name).architecture
    workload = Assumptions(config, prices.assumed, architecture.context_length, with_loops).workload()
    bills = []
    for chip, name in MACHINES.items():
        estimates = Catalogue(config, architecture, prices, workload, name).on(prices.chip_prices[chip])
        bills.append(next(each for each in estimates if each.name == name).bill("spot"))
    return np.array(bills)


def levers(model: str) -> None:
    recipe = ["--flagfile=configs/qwen3_8b_base.flags", f"--model_name={model}", "--num_rounds=1"]
    print("spot dollars on", *MACHINES.values())
    for with_loops in (False, True):
        flags, before = list(recipe), None
        for name, flag in LEVERS.items():
            flags += flag.split()
            bills = spot_dollars(*flags, with_loops=with_loops) / (3 if "seeds" in flag else 1)
            factors = "" if before is None else f", factors {(before / bills).round(2)}"
            print(f"{'with loops: ' * with_loops}{name}: {bills.round(2)}{factors}")
            before = bills
    for name, files in EXPERIMENTS.items():
        seeds = "--sweep_seeds=0,1,2" if name in ("windows", "pool sizes") else "--seeds=0,1,2"
        flags = [f"--flagfile=configs/{files}.flags", seeds, "--judge_url=https://judge.example/v1"]
        bills, looping = (spot_dollars(*flags, f"--model_name={model}", with_loops=each) for each in (False, True))
        print(f"{name}, three seeds, with AlpacaEval: {bills.round(2)}, with loops {looping.round(2)}")


def published() -> None:
    points = published_points()
    errors = left_out_errors(points)
    for point, error in zip(points, errors, strict=True):
        print(f"{point.name} on {point.chip}: predicted {error:+.0%}")
    print(f"median error {statistics.median(map(abs, errors)):.0%}")


def from_a_pilot(pilot: str, run: Path) -> None:
    options = priced(f"--storage_path={run.parent}", f"--tag={run.name}", f"--pilot={pilot}")["options"]
    steps = sum(entry["decode_steps"] for entry in json.loads((run / "ledger.json").read_text()))
    print(f"decode steps: {steps:,}, estimated {options[0]['decode_steps']:,}")
    measured, predicted = (option["hours"] for option in options[:2])
    for name in measured:
        real, guess = (3600 * lines[name]["value"] for lines in (measured, predicted))
        print(f"{name}: {real:.0f} s, predicted {guess:.0f} s ({guess / real - 1:+.0%})")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [pilot, run]:
            from_a_pilot(pilot, Path(run))
        case [model]:
            levers(model)
        case _:
            published()
