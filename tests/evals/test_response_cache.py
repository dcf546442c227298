import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from gzero_jax.config import Config
from gzero_jax.evals.response_cache import Response, ResponseCache
from gzero_jax.io.hosts import Hosts
from gzero_jax.session.model import ModelSource
from tests.commands import cli
from tests.fake_policy import FakePolicy


@pytest.fixture
def flags(fake_engine, tmp_path):
    own = cli.write_rows(tmp_path / "own.jsonl", [{"prompt": f"Describe {n}?", "answer": n} for n in range(5)])
    aime = cli.write_rows(tmp_path / "aime24.jsonl", [{"problem": f"Count {n}?", "answer": n} for n in range(3)])
    tasks = (
        f"--eval_tasks=aime24,{own}",
        f"--eval_data={aime}",
        "--aime_samples=2",
        "--max_prompt_tokens=128",
        "--eval_max_tokens=32",
    )
    return *tasks, f"--eval_cache={tmp_path / 'cache'}"


def sampled(folder, number=0):
    """How many responses a run sampled for a round's evaluation."""
    ledger = json.loads((folder / "ledger.json").read_text())
    entries = [e for e in ledger if (e["round"], e["stage"]) == (number, "eval")]
    return sum(len(batch["answers"]) for entry in entries for batch in entry["batches"])


@pytest.mark.parametrize(
    ("change", "count"),
    [
        ("--dpo_lr=0.1", 0),
        ("--seed=1", 6),
        ("--seed=1 --eval_seed=0", 0),
        ("--aime_samples=3", 3),
        ("--eval_max_tokens=31", 11),
        ("--quantize=int8", 11),
        ("--dtype=bfloat16", 11),
    ],
)
def test_another_run_samples_only_the_base_responses_that_would_differ(change, count, flags, talker, tmp_path):
    for name, more in (("first", []), ("second", change.split())):
        assert cli.run(talker, tmp_path / name, *flags, *more).status == 0
    assert (sampled(tmp_path / "first"), sampled(tmp_path / "second")) == (11, count)
    assert sampled(tmp_path / "second", 1) >= 11
    if not count:
        assert cli.contents(tmp_path / "second/base") == cli.contents(tmp_path / "first/base")


def test_eval_takes_a_runs_own_seed_and_weights_and_adds_its_base_to_the_cache(flags, talker, tmp_path):
    own = "--eval_seed=5", "--quantize=int8"
    assert cli.run(talker, tmp_path / "first", *flags, *own, "--eval_cache=").status == 0
    outcome = cli.gzero("eval", *cli.stored_in(tmp_path / "first"), *flags, "--dtype=float32")
    assert outcome.status == 0 and "Loading" not in outcome.err
    assert cli.run(talker, tmp_path / "second", *flags, *own).status == 0
    assert sampled(tmp_path / "second") == 0


def test_a_damaged_file_is_passed_over_and_a_folder_that_cannot_be_written_is_refused(flags, talker, tmp_path):
    assert cli.run(talker, tmp_path / "first", *flags).status == 0
    (file,) = (tmp_path / "cache").glob("*/own/*/*.jsonl")
    file.write_bytes(file.read_bytes()[:-20])
    assert "passed over" in cli.run(talker, tmp_path / "second", *flags).err and sampled(tmp_path / "second") == 5
    refused = cli.run(talker, tmp_path / "third", *flags, f"--eval_cache={file}")
    assert refused.is_refusal("--eval_cache") and "Loading" not in refused.err


def test_runs_that_write_at_once_lose_nothing(tmp_path):
    place = str(tmp_path)

    def write(writer):
        cache = ResponseCache.open(place, {"model": "a"}, Hosts())
        cache.add("task", {name: Response(name * 10**5, "stop", 1) for name in ("common", str(writer))})
        return cache.read("task")

    with ThreadPoolExecutor(4) as threads:
        seen = list(threads.map(write, range(8)))
    assert all(response.response == name * 10**5 for each in seen for name, response in each.items())
    assert len(ResponseCache.open(place, {"model": "a"}, Hosts()).read("task")) == 9
    assert not ResponseCache.open(place, {"model": "b"}, Hosts()).read("task")


@pytest.mark.parametrize("of_a_run", [True, False])
def test_a_response_is_kept_and_shared_only_under_its_own_dtype(of_a_run, flags, talker, tmp_path, monkeypatch):
    asked, sample = [], FakePolicy._sample
    monkeypatch.setattr(FakePolicy, "_sample", lambda self, request: asked.append(request) or sample(self, request))

    def count(dtype):
        asked.clear()
        if of_a_run:
            outcome = cli.run(talker, tmp_path / "run", *flags, f"--dtype={dtype}")
        else:
            outcome = cli.gzero(
                "eval", f"--model_name={talker}", *flags, f"--dtype={dtype}", f"--output={tmp_path / 'out'}"
            )
        assert outcome.status == 0, outcome.err
        return sum(request.key.stage.startswith("eval") for request in asked)

    each = 22 if of_a_run else 11
    monkeypatch.setattr("gzero_jax.engine.mesh.hardware._cpu_multiplies_bfloat16", lambda: True)
    assert [count("auto"), count("bfloat16")] == [each, 0]
    monkeypatch.setattr("gzero_jax.engine.mesh.hardware._cpu_multiplies_bfloat16", lambda: False)
    assert [count("auto"), count("float32"), count("bfloat16")] == [each, 0, 0]


def test_eval_plans_once_although_it_needs_the_dtype_first(flags, talker, tmp_path, monkeypatch):
    plans, plan = [], ModelSource.plan_execution
    monkeypatch.setattr(ModelSource, "plan_execution", lambda *given: plans.append(given) or plan(*given))
    outcome = cli.gzero("eval", f"--model_name={talker}", *flags, "--dtype=auto", f"--output={tmp_path / 'out'}")
    assert outcome.status == 0 and len(plans) == 1


def test_runs_in_one_storage_path_share_their_base_by_default(flags, talker, tmp_path):
    def count(name, *more):
        assert cli.run(talker, tmp_path / name, *flags, f"--eval_cache={Config().eval.eval_cache}", *more).status == 0
        return sampled(tmp_path / name)

    assert (count("first"), count("second"), count("exact", "--deterministic"), count("other/first")) == (11, 0, 11, 11)
    shutil.rmtree(tmp_path / ".evaluations")
    (tmp_path / ".evaluations").touch()
    assert count("without") == 11
