"""Sweeps of several rounds, own pools and controls, on the fake policy."""

import re

import numpy as np
import pytest

from gzero_jax.analysis.seeds import CHANGED_VERDICTS, SEED_DEVIATION, detectable_gain, over_seeds
from gzero_jax.analysis.sweep import Arm, Outcome, sweep_verdict, tabulate
from gzero_jax.evals.intervals import Bootstrap, BootstrapEstimate
from gzero_jax.evals.task import Sampling, Task
from gzero_jax.flags.parse import parse
from gzero_jax.hardware.prices import Prices
from gzero_jax.pricing.assumptions import Assumptions
from tests.commands import cli
from tests.experiments.test_compare import GRADE
from tests.fake_policy import FakePolicy

pytestmark = pytest.mark.usefixtures("fake_engine")


def test_an_arm_with_its_own_pool_is_that_seeds_whole_run(talker, plugin, prompts, tmp_path, monkeypatch):
    flags = plugin(GRADE), *prompts, "--num_rounds=2", "--eval_seed=0"
    sweep = "sweep", *flags, "--sweep_seeds=0,1", "--sweep_own_pools", "--sweep_controls=no_hint"
    first = cli.run(talker, tmp_path / "sweep", *sweep, "--num_rounds=1")
    assert re.search(r"10 problems and 2 seeds, this sweep can detect a gain of about .*\nLoading", first.err)

    updates, update = [], FakePolicy.update

    def stopping_now_and_then(*arguments):
        updates.append(None)
        if len(updates) % 5 == 0:
            raise KeyboardInterrupt
        return update(*arguments)

    with monkeypatch.context() as patches:
        patches.setattr(FakePolicy, "update", stopping_now_and_then)
        while (outcome := cli.run(talker, tmp_path / "sweep", *sweep, "--json")).status == 75:
            assert len(updates) < 60
    assert [(row["control"], row["pairs"]) for row in outcome.data["rows"]] == [("none", 8), ("no_hint", 8)]
    assert outcome.data["verdict"].keys() == {"base", "no_hint"} and "No gain is shown" in first.out
    for row in outcome.data["rows"]:
        for seed, arm in enumerate(row["arms"]):
            alone, arm = tmp_path / arm, tmp_path / "sweep/sweep" / arm
            assert cli.run(talker, alone, *flags, f"--seed={seed}", f"--control={row['control']}").status == 0
            assert cli.adapters(arm, 2) == cli.adapters(alone, 2)
            assert cli.contents(arm / "round_2", "*.jsonl") == cli.contents(alone / "round_2", "*.jsonl")


@pytest.mark.parametrize(
    ("real", "placebo", "words"),
    [
        (0.3, 0.0, ["better than the base", "is better than the control no_hint", "none of these placebos explains"]),
        (0.3, 0.29, ["is better than the base", "not shown to be better than the control", "not shown to come from"]),
        (0.0, 0.3, ["not shown to be better than the base", "worse than the control", "No gain is shown"]),
    ],
)
def test_the_verdict_is_in_words_and_a_control_never_wins(real, placebo, words):
    def outcome(value):
        change = BootstrapEstimate(value, np.full(9, value - 0.03), np.full(9, value + 0.03))
        return Outcome(4, change, None, change)

    table = tabulate(
        {
            Arm("0-50", 9, n, control): outcome(x)
            for control, x in (("none", real), ("no_hint", placebo))
            for n in range(3)
        }
    )
    assert all(each in line for each, line in zip(words, sweep_verdict(table), strict=True))
    assert (table["leader"], table["winner"]) == (0, None)


def test_the_gain_that_is_said_to_be_detectable_is_detected_about_four_times_in_five():
    rng, problems, seeds = np.random.default_rng(0), 300, 3
    gain = detectable_gain([Task("own", None, range(problems), Sampling(1))], seeds)
    bootstrap, everyone, found = Bootstrap("own", problems), np.ones(problems), []
    for _ in range(200):
        chances = [(CHANGED_VERDICTS - gain) / 2, 1 - CHANGED_VERDICTS, (CHANGED_VERDICTS + gain) / 2]
        changes = rng.choice([-1, 0, 1], problems, p=chances) + rng.normal(0, SEED_DEVIATION, (seeds, 1))
        base = bootstrap.share(0 * everyone, everyone)
        found.append(over_seeds([bootstrap.share(each, everyone).change_from(base) for each in changes]).low > 0)
    assert 0.7 < np.mean(found) < 0.92


def test_the_shipped_experiment_is_priced_as_its_twelve_arms(tmp_path):
    config = parse(["--flagfile=configs/qwen3_8b_base_placebos.flags"])[0]
    stages = Assumptions(config, Prices.load("").assumed, 32768).workload().stages
    done = {
        name: sum(w.repeats * w.passes for w in stages if w.stage == name) for name in ("challenger", "solver", "eval")
    }
    assert done == {"challenger": 3 + 12, "solver": 24, "eval": 1 + 24}
    flags = "--flagfile=configs/qwen3_8b_base_placebos.flags", f"--model_name={tmp_path}"
    assert "`gzero sweep` plays them all" in cli.gzero(*flags, *cli.stored_in(tmp_path)).err


def test_pool_sizes_count_the_users_questions(talker, questions, tmp_path):
    flags = "sweep", questions(), "--num_questions=2000", "--sweep_pool_sizes=4,2000", "--json"
    rows = cli.run(talker, tmp_path / "run", *flags).data["rows"]
    pools = [cli.read_rows(tmp_path / "run/sweep" / row["arms"][0] / "round_1/raw_pool.jsonl") for row in rows]
    assert [row["pool_size"] for row in rows] == list(map(len, pools)) == [4, 10]
