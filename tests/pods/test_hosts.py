import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests import tiny
from tests.commands import cli
from tests.pods.cluster import on_hosts, statuses

pytestmark = pytest.mark.integration

FLAGS = "--num_rounds=2", "--decode_slots=4", "--save_seconds=1000"
SLOW = pytest.mark.slow


@pytest.fixture
def alone(two_rounds):
    return two_rounds[0]


def near(value):
    if isinstance(value, list) and isinstance(value[0], float):
        return pytest.approx(value, abs=1e-3)
    return pytest.approx(value, rel=1e-4, abs=1e-4) if isinstance(value, float) else value


def assert_matches(folder, alone):
    """No draw of this small run lies near a tie, so even the sampled tokens are the same."""
    for number in (1, 2):
        for name in ("raw_pool.jsonl", "dpo_data.jsonl", "challenger/metrics.jsonl", "solver/metrics.jsonl"):
            rows, expected = (cli.read_rows(run / f"round_{number}" / name) for run in (folder, alone))
            assert rows == [{key: near(value) for key, value in row.items()} for row in expected]
    start, end, expected = cli.adapters(alone, 1, "challenger"), cli.adapters(folder, 2), cli.adapters(alone, 2)
    for role, adapter in expected.items():
        assert np.linalg.norm(end[role] - adapter) < 0.02 * np.linalg.norm(adapter - start[role])


@SLOW
@pytest.mark.parametrize("count", [2, 4])
def test_hosts_that_are_stopped_and_killed_finish_two_rounds_as_one_process_does(count, talker, alone, tmp_path):
    flags, last = cli.run_flags(talker, tmp_path, *FLAGS), count - 1
    outcomes, _ = on_hosts(count, *flags, faults={last: "engine.policy:JaxPolicy.update:3:SIGTERM"})
    assert statuses(outcomes) == [75] * count
    assert f"in {count} sampling replicas" in outcomes[0].err
    assert len(cli.read_rows(tmp_path / "round_1/solver/metrics.jsonl")) == 1
    shards = tmp_path / "round_1/unfinished/solver/step_000001/adapters"
    assert len(list(shards.glob("ocdbt.process_*"))) > 1

    outcomes, seconds = on_hosts(count, *flags, faults={last: "engine.sampling.replica:Replica.advance:9:SIGKILL"})
    assert 0 not in statuses(outcomes) and seconds < 60
    assert "round 1 Solver: going on after step 1" in outcomes[0].err

    outcomes, _ = on_hosts(count, *flags)
    assert statuses(outcomes) == [0] * count and "round 1 Solver: already finished" in outcomes[0].err
    assert_matches(tmp_path, alone)

    (tmp_path / "round_2/stages/solver.json").unlink()
    assert cli.run(talker, tmp_path, "--num_rounds=2").status == 0
    assert_matches(tmp_path, alone)


@pytest.mark.parametrize(("count", "mesh"), [(2, "2,1,1"), pytest.param(4, "2,2,2", marks=SLOW)])
def test_hosts_go_on_from_a_checkpoint_and_train_a_round_as_one_process_does(count, mesh, talker, alone, tmp_path):
    """There are two replicas. On four hosts, each spans two."""
    folder = shutil.copytree(alone, tmp_path / "run")
    shutil.rmtree(folder / "round_2")
    devices = {"JAX_NUM_CPU_DEVICES": str(count // 2)}
    outcomes, _ = on_hosts(count, *cli.run_flags(talker, folder, *FLAGS, f"--mesh={mesh}"), env=devices)
    assert statuses(outcomes) == [0] * count and "in 2 sampling replicas" in outcomes[0].err
    assert_matches(folder, alone)


@SLOW
def test_two_hosts_fill_their_tails_with_drafts_evaluation_and_another_seed(talker, tmp_path):
    rows = [{"prompt": f"Describe {'owls ' * (n % 4)}{n}?", "answer": n} for n in range(40)]
    flags = "--num_rounds=2", f"--eval_tasks={cli.write_rows(tmp_path / 'own.jsonl', rows)}", "--eval_max_tokens=90"
    job = cli.run_flags(talker, tmp_path / "job", *flags, "--seeds=1,0", "--decode_slots=16")
    outcomes, _ = on_hosts(2, *job, faults={1: "engine.sampling.replica:Replica.advance:4:SIGTERM"})
    assert statuses(outcomes) == [75, 75] and list(tmp_path.glob("job/seed_*/base/unfinished/*/work_*"))
    assert statuses(on_hosts(2, *job)[0]) == [0, 0]

    assert cli.run(talker, tmp_path / "alone", *flags, "--nofill_tails", "--draft_tokens=0").status == 0
    assert_matches(tmp_path / "job/seed_0", tmp_path / "alone")
    assert cli.contents(tmp_path / "job/seed_0", "own_*.jsonl") == cli.contents(tmp_path / "alone", "own_*.jsonl")
    entries = json.loads((tmp_path / "job/seed_0/ledger.json").read_text())
    assert any(any(batch.get("accepted_drafts", ())) for entry in entries for batch in entry["batches"])


@SLOW
def test_two_hosts_sweep_and_draw_a_sheet(talker, alone, tmp_path):
    outcomes, _ = on_hosts(2, "sweep", *cli.run_flags(talker, tmp_path, *FLAGS, "--sweep_windows=0-50,50-100"))
    assert statuses(outcomes) == [0, 0]
    rows, expected = (
        cli.read_rows(run / "round_1/dpo_data.jsonl") for run in (min(tmp_path.glob("sweep/0-50*")), alone)
    )
    assert rows == [{key: near(value) for key, value in row.items()} for row in expected]

    outcomes, _ = on_hosts(
        2, "calibrate", *cli.run_flags(talker, tmp_path, *FLAGS, f"--sheet={tmp_path / 'sheet.csv'}")
    )
    assert statuses(outcomes) == [0, 0]
    drawn = {row["a_assisted"] for row in cli.read_rows(tmp_path / "calibration/round_1/pairs.jsonl")}
    assert None not in drawn and drawn >= {row["chosen"] for row in rows}


@SLOW
def test_all_are_gone_within_a_minute_of_the_first_hosts_death(talker, tmp_path):
    outcomes, seconds = on_hosts(
        2, *cli.run_flags(talker, tmp_path), faults={0: "engine.sampling.replica:Replica.advance:2:SIGKILL"}
    )
    assert 0 not in statuses(outcomes) and seconds < 60


def test_sigterm_to_an_idle_host_stops_the_one_that_samples_and_keeps_what_has_ended(random_model, tmp_path):
    model = shutil.copytree(random_model, tmp_path / "endless")
    weights = safetensors.numpy.load_file(model / "model.safetensors")
    weights["lm_head.weight"][[tiny.END_OF_TEXT, tiny.IM_END]] = 0
    safetensors.numpy.save_file(weights, model / "model.safetensors")
    # The context leaves the second prompt a few tokens, and the first two thousand.
    rows = [{"prompt": "tea", "answer": 1}, {"prompt": "~" * 2020, "answer": 1}]
    flags = f"--eval_tasks={cli.write_rows(tmp_path / 'own.jsonl', rows)}", f"--output={tmp_path / 'eval'}"
    flags = "eval", f"--model_name={model}", "--dtype=float32", "--decode_slots=2", *flags
    outcomes, _ = on_hosts(
        2, *flags, faults={1: "engine.sampling.replica:Replica.advance:5:SIGTERM"}, env={"JAX_NUM_CPU_DEVICES": "1"}
    )
    assert statuses(outcomes) == [75, 75]
    (work,) = (tmp_path / "eval/unfinished").rglob("work_*.json")
    assert len(json.loads(work.read_text())["results"]) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        pytest.param(["--seed=1"], "differ in --seed", marks=SLOW),
        (["--storage_path=own_disk"], "does not see what host 0 writes"),
        pytest.param(["--challenger_prompt_file=absent.txt"], "absent.txt", marks=SLOW),
    ],
)
def test_one_hosts_mistake_is_named_on_all_before_weights_load(flags, cause, talker, tmp_path):
    outcomes, _ = on_hosts(2, *cli.run_flags(talker, tmp_path), own_flags={1: flags})
    assert statuses(outcomes) == [2, 2]
    assert all(cause in outcome.err and "Loading" not in outcome.err for outcome in outcomes)


@SLOW
def test_check_passes_on_two_hosts(random_model, tmp_path):
    flags = [f"--model_name={random_model}", *cli.SIZES, "--decode_slots=8", "--eval_tasks=", *cli.stored_in(tmp_path)]
    outcomes, _ = on_hosts(2, "check", *flags)
    assert statuses(outcomes) == [0, 0] and outcomes[0].out.count("\nok ") == 6


@SLOW
@pytest.mark.optimised
def test_two_emulated_tpu_hosts_choose_alike_and_sample_as_one_replica(talker, tmp_path):
    small = "--num_questions=4", "--solver_max_tokens=8", "--pct_high=100", "--dpo_max_steps=1", "--decode_slots=4"
    outcomes, _ = on_hosts(2, *cli.run_flags(talker, tmp_path, "--emulate=v4-16", "--dtype=auto", *small))
    assert statuses(outcomes) == [0, 0]
    assert all("replicas" not in each.err and "splash (interpreted)" in each.err for each in outcomes)


@SLOW
def test_two_hosts_agree_on_a_plugin_whose_results_vary_and_go_on_after_its_error(talker, tmp_path):
    words = ["rain", "maps", "tea", "owls", "salt", "jazz", "moss", "kites"]
    rows = [{"question": f"Describe {a} {b}?", "hint": f"Mention {a}."} for a in words for b in words[:5]]
    questions = cli.write_rows(
        tmp_path / "questions.jsonl", [*rows, {"question": "Describe ice?"}, {"question": "Why?"}]
    )
    test = cli.write_rows(tmp_path / "own.jsonl", [{"prompt": f"Describe {n}?"} for n in range(4)])
    source = "import random\nreward = keep = lambda *_: random.random() < 0.7\ngrade = lambda *_: random.random()\n"
    (plugin := tmp_path / "plugin.py").write_text(f"{source}left = [1] * 20\nkeep = lambda *_: left.pop() * reward()")
    own = f"--questions={questions}", f"--plugin={plugin}", f"--eval_tasks={test}", "--eval_max_tokens=32"
    sizes = "--num_questions=42", "--pct_high=100", "--dpo_max_steps=12", "--decode_slots=32", "--max_prompt_tokens=100"
    more = "--system_prompt=Be brief.", "--keep_if_no_worse", "--control=mismatched_hint", "--json"
    flags = cli.run_flags(talker, tmp_path / "run", *own, *sizes, *more)
    outcomes, _ = on_hosts(2, *flags)
    assert statuses(outcomes) == [2, 2] and all("plugin.py, line 5" in each.err for each in outcomes)

    plugin.write_text(source)
    flags.append("--redo")  # Its rewards differ each time, so an edit outdates them.
    outcomes, _ = on_hosts(2, *flags, faults={1: "engine.policy:JaxPolicy.update:4:SIGKILL"})
    assert 0 not in statuses(outcomes)
    outcomes, _ = on_hosts(2, *flags)
    assert statuses(outcomes) == [0, 0] and "round 1 pairs: already finished" in outcomes[0].err
    first, second = (json.loads(each.out.splitlines()[-1]) for each in outcomes)
    assert first == second and first["rounds"][0]["pairs"]["dropped"]["plugin"] > 0
