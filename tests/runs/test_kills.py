import itertools
import json
import multiprocessing
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests import tiny
from tests.commands import cli
from tests.pods.test_hosts import assert_matches
from tests.runs.killing import noting_each_state, noting_new_results, restore, saved_results, try_once

pytestmark = pytest.mark.integration

FLAGS = "--num_rounds=2", "--challenger_steps=2", "--save_seconds=0", "--eval_max_tokens=32"
MODES = "--deterministic", "--fill_tails", "--seeds=0,1", "own work"
NO_KILL = 0, 0
# These stages ask the same of each round's Solver, so the keys of their results recur.
SAME_IN_EACH_ROUND = ("eval", "watch", "validation")
SLOW_IMPORTS = [
    "tests.faulty",
    "tests.runs.killing",
    "gzero_jax.engine.start",
    "gzero_jax.session.evaluation",
    "gzero_jax.commands.run",
    "gzero_jax.engine.checkpoints",
    "transformers.models.auto.tokenization_auto",
]


def without_timings(folder):
    rounds = json.loads((folder / "rounds_summary.json").read_text())
    return [{k: v | {"seconds": 0} if isinstance(v, dict) else v for k, v in each.items()} for each in rounds]


def own_work(folder):
    """The flags of a run with the user's questions, system prompt, plugin and tests, which is also a control."""
    rows = [{"question": f"Describe {n}?", "hint": f"Mention {n}." * (n % 2)} for n in range(16)]
    (folder / "plugin.py").write_text("reward = keep = grade = lambda *texts: len(texts[-2]) % 4 > 0")
    files = {"questions": rows, "eval_tasks": [{"prompt": "Why?"}], "validation_tasks": [{"prompt": "How?"}]}
    flags = [f"--{name}={cli.write_rows(folder / f'{name}.jsonl', rows)}" for name, rows in files.items()]
    flags += [f"--plugin={folder / 'plugin.py'}", "--system_prompt=Be.", "--max_prompt_tokens=100"]
    return [*flags, "--control=mismatched_hint", "--keep_if_no_worse"]


@pytest.mark.parametrize(
    ("engine", "mode", "kills", "most_events"),
    [
        ("fake", "--deterministic", 5, 150),
        ("fake", "--fill_tails", 5, 150),
        ("fake", "--seeds=0,1", 5, 300),
        ("fake", "own work", 5, 200),
        pytest.param("real", "--deterministic", 50, 90, marks=pytest.mark.slow),
        pytest.param("real", "--seeds=0,1", 6, 200, marks=pytest.mark.slow),
    ],
)
def test_a_run_killed_at_seeded_moments_equals_the_unbroken_one(engine, mode, kills, most_events, talker, tmp_path):
    assert_survives_kills(engine, mode, kills, most_events, talker, tmp_path)


def test_the_real_engine_is_killed_inside_dpo_and_goes_on_to_the_same_weights(talker, two_rounds, tmp_path):
    flags = cli.run_flags(talker, tmp_path, "--num_rounds=2", "--save_seconds=0")
    killed = subprocess.run([sys.executable, "-m", "tests.faulty", "engine.policy:JaxPolicy.update:3:SIGKILL", *flags])
    assert killed.returncode == -signal.SIGKILL
    outcome = cli.gzero(*flags)
    assert outcome.status == 0 and "round 1 Solver: going on after step 1" in outcome.err
    assert_equal(tmp_path, two_rounds[0])


@pytest.mark.slow
def test_a_model_with_delta_net_and_experts_goes_through_two_rounds_and_a_kill(tmp_path):
    talker = tiny.save_talker(tmp_path / "talker", "qwen3_5_moe")
    assert_survives_kills("real", "--deterministic", 1, 150, talker, tmp_path)
    rounds = without_timings(tmp_path / "unbroken")
    assert [each[stage]["steps"] > 0 for each in rounds for stage in ("challenger", "solver")] == [True] * 4


@pytest.mark.parametrize(
    ("mode", "around"),
    [
        ("--fill_tails", ("watch/round_0.json", "round_1/eval/own_responses.jsonl")),
        *(pytest.param(mode, (), marks=pytest.mark.slow) for mode in MODES),
    ],
)
def test_a_run_goes_on_from_each_state_that_a_kill_can_leave(mode, around, fake_engine, talker, tmp_path):
    """With `around`, only from the states just before and after those files are first written."""
    folder, unbroken = tmp_path / "run", tmp_path / "unbroken"
    flags = flags_for(mode, talker, tmp_path)(folder)
    with noting_each_state(folder) as states:
        assert cli.gzero(*flags).status == 0
    folder.rename(unbroken)
    assert len(states) > 100 and not list(unbroken.rglob("unfinished"))
    firsts = [[str(folder / name) in state for state in states].index(True) for name in around]
    saved = set()
    for index, state in enumerate(states):
        saved.update(saved_results(state))
        if around and index not in firsts and index + 1 not in firsts:
            continue
        print(f"Going on from state {index}")
        restore(state)
        with noting_new_results() as made:
            outcome = cli.gzero(*flags)
        assert outcome.status == 0, outcome.err
        assert not saved & made, "saved work was done again"
        assert tokens_in_ledgers(folder) == tokens_in_ledgers(unbroken)
        for name in runs_of(mode):
            assert_equal(folder / name, unbroken / name)
        shutil.rmtree(folder)


def tokens_in_ledgers(folder):
    entries = (entry for path in folder.rglob("ledger.json") for entry in json.loads(path.read_text()))
    return sorted((each["round"], each["stage"], sorted(each["tokens"].items())) for each in entries if each["tokens"])


def flags_for(mode, talker, tmp_path):
    """A function from a run's folder to its flags."""
    test = cli.write_rows(tmp_path / "own.jsonl", [{"prompt": f"Describe {n}?", "answer": n} for n in range(6)])
    flags = *FLAGS, f"--eval_tasks={test}", *(own_work(tmp_path) if mode == "own work" else [mode])
    return lambda folder: cli.run_flags(talker, folder, *flags, f"--eval_cache={folder / 'cache'}")


def runs_of(mode):
    return ("seed_0", "seed_1") if "seeds" in mode else (".",)


def assert_survives_kills(engine, mode, kills, most_events, talker, tmp_path):
    tries, rng = Tries(engine, mode, talker, tmp_path), random.Random(kills)
    while kills:
        kills -= tries.assert_survives((rng.randint(1, most_events), rng.uniform(0, 0.02)) for _ in range(kills))


class Tries:
    """Tries at one run, each in a process of its own."""

    def __init__(self, engine, mode, talker, tmp_path):
        self.engine, self.mode, self.flags = engine, mode, flags_for(mode, talker, tmp_path)
        self.unbroken, self.killed, self.log = tmp_path / "unbroken", tmp_path / "killed", tmp_path / "made"
        self.forks = multiprocessing.get_context("forkserver")
        self.forks.set_forkserver_preload(SLOW_IMPORTS)
        assert self.attempt(self.unbroken, *NO_KILL) == 0

    def attempt(self, folder, events, delay):
        self.log.write_text("")
        arguments = self.flags(folder), folder, events, delay, self.log, self.engine == "fake"
        process = self.forks.Process(target=try_once, args=arguments)
        process.start()
        process.join(600)
        return process.exitcode

    def assert_survives(self, moments):
        """Kills a new run at each moment until it ends, and returns the number of kills that came in time.

        It has to equal the unbroken run bit for bit, unless the real engine's batches may differ from try to try.
        """
        folder, saved, lines, kills = self.killed, set(), {}, []
        shutil.rmtree(folder, ignore_errors=True)
        for moment in itertools.chain(moments, [NO_KILL]):
            status = self.attempt(folder, *moment)
            assert status in (0, -signal.SIGKILL), f"after kills at {kills}"
            assert not saved.intersection(self.log.read_text().split()), f"saved work was done again after {kills}"
            now = cli.contents(folder, "metrics.jsonl")
            assert all(now[name].startswith(before) for name, before in lines.items()), f"metrics lost after {kills}"
            if status == 0:
                break
            kills, lines = [*kills, moment], now
            saved.update(self.saved_keys())

        print(f"Killed at {kills}.")
        for name in runs_of(self.mode):
            is_rounded = self.engine == "real" and "seeds" in self.mode
            (assert_matches if is_rounded else assert_equal)(folder / name, self.unbroken / name)
        return len(kills)

    def saved_keys(self):
        recurring = (*SAME_IN_EACH_ROUND, "solver") if self.mode == "own work" else SAME_IN_EACH_ROUND  # It validates.
        for path in self.killed.glob("**/round_*/unfinished/*/work_*.json"):
            if path.parent.name not in recurring:
                yield from json.loads(path.read_text())["results"]


def assert_equal(folder, unbroken):
    for name in ("base", "round_1", "round_2"):
        assert cli.contents(folder / name, "*.jsonl") == cli.contents(unbroken / name, "*.jsonl")
    assert without_timings(folder) == without_timings(unbroken)
    for stage in itertools.product((1, 2), ("challenger", "solver")):
        np.testing.assert_equal(cli.adapters(folder, *stage), cli.adapters(unbroken, *stage))
