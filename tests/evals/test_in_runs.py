import json
import shutil
import signal

import numpy as np
import pytest

from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.evals.intervals import Bootstrap
from gzero_jax.evals.summary import PAPER_FIGURES, Graded, describe_evaluation, summarise
from gzero_jax.runs.resume.cache import ResultCache
from tests.commands import cli

pytestmark = pytest.mark.integration

WORDS = ["rain", "maps", "tea", "owls", "salt", "jazz"]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    for name in ("aime24", "aime25"):
        cli.write_rows(
            data / f"{name}.jsonl", [{"Problem": f"Describe {word} \\boxed?", "Answer": 1} for word in WORDS]
        )
    return "--eval_tasks=aime24,aime25,alpaca", f"--eval_data={data}", "--eval_max_tokens=32", "--aime_samples=2"


@pytest.fixture(scope="module")
def evaluated(talker, flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    outcome = cli.run(talker, folder, *flags, "--num_rounds=2", "--dpo_lr=1e-2")
    assert outcome.status == 0, outcome.err
    return folder, outcome


def test_a_run_evaluates_the_base_once_and_each_round_against_it(evaluated):
    folder, outcome = evaluated
    assert "AlpacaEval is left out" in outcome.err and outcome.out.count("Base model") == 1
    assert outcome.out.count("within noise") == 7 and "training seeds" in outcome.out
    assert "more than noise.\n  average of 2 of the paper's 7: " in outcome.out
    base, first = (cli.read_rows(folder / name / "eval/aime24_responses.jsonl") for name in ("base", "round_1"))
    assert len(base) == 12 and base[0]["response"] != base[1]["response"] and base != first
    summary = json.loads((folder / "round_2/eval/summary.json").read_text())
    assert summary == json.loads((folder / "rounds_summary.json").read_text())[1]["eval"]
    assert summary["average"]["figures"] == ["aime24 accuracy", "aime25 accuracy"]


def whole_text(row):
    return " ".join(row["response"].split())


def with_answers(flags, folder, responses):
    """Flags for data in which the right answer to each problem is the given response."""
    for name in ("aime24", "aime25"):
        rows = [{"problem": row["prompt"], "answer": whole_text(row)} for row in responses]
        cli.write_rows(folder / f"{name}.jsonl", rows)
    return *flags, f"--eval_data={folder}"


def percent_equal(responses, right):
    answers = {row["prompt"]: whole_text(row) for row in right}
    return 100 * np.mean([whole_text(row) == answers[row["prompt"]] for row in responses])


def test_each_rounds_score_and_change_are_those_of_its_own_responses(evaluated, flags, talker, tmp_path):
    folder = shutil.copytree(evaluated[0], tmp_path / "run")
    base, *rounds = (
        cli.read_rows(folder / name / "eval/aime24_responses.jsonl") for name in ("base", "round_1", "round_2")
    )
    flags = with_answers(flags, tmp_path, right := base[::2])
    before, *after = (percent_equal(responses, right) for responses in (base, *rounds))
    assert before >= 50 and before not in after

    in_the_run = cli.run(talker, folder, *flags, "--num_rounds=2", "--dpo_lr=1e-2", "--json").data["rounds"]
    for summary, expected in zip(in_the_run, after, strict=True):
        alone = cli.gzero("eval", *cli.stored_in(folder), *cli.SIZES, *flags, f"--round={summary['round']}", "--json")
        assert alone.data == summary["eval"]
        assert alone.data["aime24"]["accuracy"] == pytest.approx(expected)
        assert alone.data["aime24"]["change"]["accuracy"]["points"] == pytest.approx(expected - before)


def test_eval_on_a_run_gives_what_the_run_gave_and_so_does_adding_tasks_later(evaluated, flags, talker, tmp_path):
    folder = shutil.copytree(evaluated[0], tmp_path / "run")
    for name in ("base", "round_1/eval", "round_2/eval"):
        shutil.rmtree(folder / name)
    assert (
        "change" in cli.gzero("eval", *cli.stored_in(folder), *cli.SIZES, *flags, "--round=1", "--json").data["aime25"]
    )
    assert cli.run(talker, folder, *flags, "--num_rounds=2", "--dpo_lr=1e-2").err.count("already finished") == 8
    assert cli.contents(folder, "*_responses.jsonl") == cli.contents(evaluated[0], "*_responses.jsonl")


def test_eval_resumes_keeps_every_response_and_passes_no_stale_one_off(flags, talker, tmp_path, monkeypatch):
    def evaluate(*more):
        return cli.gzero("eval", f"--model_name={talker}", *cli.SIZES, *flags, f"--output={tmp_path}", "--json", *more)

    with monkeypatch.context() as patches:
        add = ResultCache.add
        patches.setattr(ResultCache, "add", lambda *arguments: (add(*arguments), signal.raise_signal(signal.SIGTERM)))
        assert evaluate().status == 75
    whole = evaluate()
    assert "going on from" in whole.err and whole.data["aime24"]["cut_off"] < 12
    responses = cli.read_rows(tmp_path / "aime24_responses.jsonl")
    assert evaluate("--eval_max_tokens=2").data["aime24"]["cut_off"] == 12

    monkeypatch.setattr(JaxPolicy, "sample", lambda *_: pytest.fail("a response was sampled again"))
    regraded = evaluate(*with_answers((), tmp_path, responses[::2])).data["aime24"]
    assert (
        regraded["accuracy"] == pytest.approx(percent_equal(responses, responses[::2])) and regraded["accuracy"] >= 50
    )
    assert evaluate().data == whole.data
    assert evaluate("--eval_limit=2").data["aime24"]["responses"] == 4


def test_a_judge_that_is_not_there_is_named_before_training(flags, talker, tmp_path, monkeypatch):
    from gzero_jax.evals.judges import endpoint
    from tests.pods.cluster import free_port

    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0.001)
    data = cli.write_rows(tmp_path / "alpaca.jsonl", [{"instruction": "q", "output": "a"}])
    judge = "--eval_tasks=alpaca", f"--eval_data={data}", f"--judge_url=http://127.0.0.1:{free_port()}"
    assert cli.run(talker, tmp_path / "run", *judge).is_refusal("does not answer") and not (tmp_path / "run").exists()


def test_the_average_of_the_papers_figures_for_its_base_model_is_the_papers():
    def graded(figures):
        tasks = {
            task: Graded(
                {}, {"missing": 0, "unknown": 0, "cut_off": 0, "problems": 500, "responses": 500, "left_out": 0}
            )
            for task, _ in PAPER_FIGURES
        }
        for (task, name), figure in zip(PAPER_FIGURES, figures, strict=True):
            tasks[task].scores[name] = Bootstrap(task, 500).share([figure / 100] * 500, [1] * 500)
        tasks["alpaca"].counts["gamed_rows"] = 1
        return tasks

    base = summarise(graded([8.94, 43.07, 50.28, 56.00, 61.75, 10.42, 7.19]))
    trained = summarise(graded([8.47, 43.81, 50.83, 57.92, 63.43, 11.15, 12.40]), base)
    assert [round(each.summary["average"]["value"], 2) for each in (base, trained)] == [33.95, 35.43]
    assert describe_evaluation(trained.summary).splitlines()[0].endswith("a gain")
