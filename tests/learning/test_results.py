"""What `learn` says of its teacher, of its result and of bad input."""

import json
import math
import shlex
import shutil
import types

import pytest

from gzero_jax.monitor.metrics import count_recited
from gzero_jax.monitor.warnings import learning_warnings
from tests import shapes
from tests.commands import cli
from tests.learning.conftest import GUIDE, PAGES


def test_a_result_stands_between_the_base_and_the_prompted_base(learn, learner, documents, own_test, tmp_path):
    outcome = learn(documents, *own_test)
    entry = json.loads((tmp_path / "run/round_1/eval/summary.json").read_text())["own"]
    trained = entry["accuracy"]
    assert 0 < trained < entry["prompted"]["accuracy"] == 100 == entry["prompted"]["change"]["accuracy"]["points"]
    closed = entry["gap_closed"]["accuracy"]
    assert closed["percent"] == pytest.approx(trained) and closed["interval"][0] < trained < closed["interval"][1]

    plain, prompted = (
        cli.read_rows(tmp_path / "run/base/eval" / each / "own_responses.jsonl") for each in (".", "prompted")
    )
    saved = round(sum(b["prompt_tokens"] - a["prompt_tokens"] for a, b in zip(plain, prompted, strict=True)) / 20)
    assert cli.gzero("report", *cli.stored_in(tmp_path / "run")).status == 0
    for text in (outcome.out, (tmp_path / "run/report.html").read_text()):
        assert f"base 0.0, trained {trained:.1f}, base with the hint in its prompt 100.0" in text
        assert f"closed {trained:.0f}%" in text and f"saves {saved} prompt tokens" in text


def test_a_row_without_a_hint_takes_the_passage_that_it_is_about(learn, learner, documents, own_test):
    assert learn(documents, *own_test).status == 0
    asked = learner.prompts["eval/prompted/own/0"]
    assert len(asked) == 20 and all(("Owls nest" in each) == ("do owls nest" in each) for each in asked)


def test_eval_needs_no_file_of_the_run_and_compare_leaves_out_unlike_self_tests(
    learn, learner, documents, own_test, tmp_path
):
    first = learn(documents, *own_test, "--json").data["rounds"][0]["eval"]
    assert learn(documents, *own_test, "--seed=1", tag="other").status == 0
    shutil.rmtree(tmp_path / "notes")
    run = cli.stored_in(tmp_path / "run")
    assert cli.gzero("eval", *run, *own_test, "--eval_max_tokens=32", "--json").data["own"] == first["own"]
    assert cli.gzero("compare", *run, "--compare=other", "--json").data.keys() == {"own", "summary"}


def test_any_test_with_hints_in_its_rows_also_scores_the_prompted_base(talker, learner, tmp_path):
    rows = [{"prompt": f"Day {n}?", "answer": "tea", "hint": GUIDE if n else ""} for n in range(4)]
    flags = f"--model_name={talker}", f"--eval_tasks={cli.write_rows(tmp_path / 'own.jsonl', rows)}", "--json"
    flags += "--eval_match=contains", "--eval_max_tokens=32", f"--storage_path={tmp_path}"
    entry = cli.gzero("eval", *flags).data["own"]
    assert (entry["accuracy"], entry["prompted"]["accuracy"]) == (0, 75)
    too_long = cli.gzero("eval", *flags, "--max_prompt_tokens=30")
    assert "prompted" not in too_long.data["own"] and "not scored with its hints" in too_long.err


def test_without_a_test_the_self_test_gives_the_figure(learn, learner, guide, tmp_path):
    outcome = learn(guide)
    entry = json.loads((tmp_path / "run/round_1/eval/summary.json").read_text())["self-test"]
    # The hint decides one token of each answer, to which the three models give these probabilities.
    base, trained, prompted = (100 * math.exp(each) for each in (-9, -1, -0.1))
    assert (entry["agreement"], entry["prompted"]["agreement"]) == pytest.approx((trained, prompted))
    assert entry["gap_closed"]["agreement"]["percent"] == pytest.approx(100 * (trained - base) / (prompted - base))
    assert "own questions, held out of training" in outcome.out and "gzero chat" in outcome.out
    held_out = {row["prompt"] for row in cli.read_rows(tmp_path / "run/round_1/eval/self-test_responses.jsonl")}
    assert held_out and held_out.isdisjoint(
        row["question"] for row in cli.read_rows(tmp_path / "run/round_1/raw_pool.jsonl")
    )


@pytest.mark.parametrize(
    ("hinted_answer", "has_test", "reason"),
    [
        ("Well ice.", False, "much as they would be without"),
        (GUIDE[:40], False, "recite the guide"),
        ("Sure ice.", True, "on own it scores 0.0 with the hint in its prompt, and 0.0 without"),
    ],
)
def test_a_guide_that_does_not_help_stops_the_run_before_it_trains(
    hinted_answer, has_test, reason, learn, learner, guide, own_test, tmp_path
):
    learner.hinted_answer, flags = hinted_answer, (guide, *own_test * has_test)
    outcome = learn(*flags)
    assert outcome.status == 2 and not learner.batches and not (tmp_path / "run/round_1").exists()
    assert all(each in outcome.err.splitlines()[-1] for each in (reason, "larger model", "shorter"))
    assert learn(*flags, "--nocheck_teacher").status == 0 and learner.batches


def test_answers_that_recite_or_no_longer_end_get_a_warning():
    answers = [PAGES["owls.md"][20:], "Ice floats because it is less dense than the old mill.", "Yes."]
    assert count_recited(answers, list(PAGES.values())) == 1
    base = {"length_ratio": 1, "repetition": 0, "ended": 0.9, "recited": 0}
    assert not list(learning_warnings(base | {"length_ratio": 0.1}, base, is_guide=True))
    warnings = list(learning_warnings(base | {"length_ratio": 0.1, "ended": 0.4, "recited": 0.2}, base, is_guide=False))
    assert all(word in warning for word, warning in zip(("shrunk", "finish", "recite"), warnings, strict=True))


def test_the_probes_are_longer_than_the_answers_that_teach(learn, learner, documents):
    watch = learn(documents, "--json").data["rounds"][0]["watch"]
    assert (watch["ended"], watch["recited"]) == (1, 0)
    assert (learner.limits["pool/a_assisted"], learner.limits["watch/draw"]) == (48, 256)


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        ([], ["--documents", "--hint_file"]),
        (["--questions={asked}"], ["--documents", "--hint_file"]),
        (["--documents={empty}"], ["no Markdown"]),
        (["--hint_file={blank}"], ["holds no text"]),
        (["--hint_file={empty}"], ["empty"]),
        (["--hint_file={empty}/absent.md"], ["absent.md"]),
        (["--hint_file={long}"], ["context of 2,048", "Shorten"]),
        (["--hint_file={guide}", "--max_prompt_tokens=60"], ["--max_prompt_tokens=60"]),
        (["--hint_file={guide}", "--documents={guide}"], ["Choose one"]),
        (["--hint_file={guide}", "--questions={guide}"], ["one question"]),
        (["--hint_file={guide}", "--questions={hinted}"], ["line 1", "has a hint"]),
        (["--hint_file={guide}", "--control=mismatched_hint"], ["no_hint"]),
        (["--documents={guide}", "--control=mismatched_hint"], ["single passage"]),
        (["--documents={guide}", "--control=shuffled_labels"], ["no labels"]),
    ],
)
def test_bad_input_is_refused_before_weights_load(flags, causes, learn, tmp_path, monkeypatch):
    monkeypatch.setattr("gzero_jax.engine.start.JaxPolicy", None)
    files = types.SimpleNamespace(empty=tmp_path / "empty")
    files.empty.mkdir()
    for name, text in {"guide": GUIDE, "blank": " \n", "long": GUIDE * 200, "asked": "Why?\nHow?"}.items():
        setattr(files, name, tmp_path / f"{name}.txt")
        getattr(files, name).write_text(text)
    files.hinted = cli.write_rows(tmp_path / "hinted.jsonl", [{"question": q, "hint": "Be."} for q in ("Why?", "How?")])
    assert learn(*(flag.format_map(vars(files)) for flag in flags)).is_refusal(*causes)
    assert not (tmp_path / "run").exists()


@pytest.mark.integration
def test_cost_and_plan_follow_the_text(tmp_path):
    model = f"--model_name={shapes.save_config(tmp_path, 'qwen3_8b_base')}", "--accelerator=v5litepod-4", "--json"

    def plan(copies):
        rows = cli.write_rows(tmp_path / "rows.jsonl", [{"text": page} for page in PAGES.values()] * copies)
        flags = *model, f"--documents={rows}", "--documents_as_hints", "--objective=distill"
        return flags, cli.gzero("plan", "--estimate", *flags).data

    (_, small), (flags, large) = plan(100), plan(400)
    assert large["fits"] and "challenger" not in large["hours"] and large["hours"]["self_test"]["value"] > 0
    assert large["hours"]["solver"]["value"] / small["hours"]["solver"]["value"] == pytest.approx(4, rel=0.1)
    (priced,) = (each for each in cli.gzero("cost", *flags).data["options"] if each["name"] == "v5litepod-4")
    assert priced["hours"] == large["hours"]
    # A machine that is not named is priced with the same defaults.
    others = [each for each in flags if not each.startswith("--accelerator")]
    unnamed = next(each for each in cli.gzero("cost", *others).data["options"] if each["name"] == "v6e-1")
    assert unnamed["hours"] == cli.gzero("plan", "--estimate", *others, "--accelerator=v6e-1").data["hours"]


def test_a_finished_run_is_priced_from_its_ledger(learn, learner, documents, tmp_path):
    assert learn(documents).status == 0
    shutil.rmtree(tmp_path / "notes")
    assert cli.gzero("cost", *cli.stored_in(tmp_path / "run"), "--json").data["source"] == "ledger"


def test_it_ends_by_saying_whether_the_model_got_better_and_what_to_type(learn, learner, documents, own_test):
    outcome = learn(documents, *own_test, "--json")
    entry = outcome.data["rounds"][0]["eval"]["own"]
    verdict, figure, _, *commands = learn(documents, *own_test).out.splitlines()[-6:]
    moved = "  own accuracy: 0.0 to {0:.1f}, +{0:.1f} points [{1:+.1f}, {2:+.1f}], a gain"
    assert verdict == "The model got better."
    assert figure == moved.format(entry["accuracy"], *entry["change"]["accuracy"]["interval"])
    assert [shlex.split(each)[1] for each in commands] == ["report", "chat", "export"]
    assert cli.gzero(*shlex.split(commands[0])[1:]).status == 0


def test_the_last_lines_cover_all_seeds_and_call_a_self_test_one(learn, learner, documents):
    verdict, figure, _, _, chat, _ = learn(documents, "--seeds=0,1").out.splitlines()[-6:]
    assert "over 2 seeds" in verdict and "self-test" in verdict and "self-test agreement" in figure and "seed_0" in chat


def test_a_loss_is_called_one(learn, learner, documents, own_test, tmp_path):
    rows = [row | {"answer": "ice"} for row in cli.read_rows(tmp_path / "own.jsonl")]
    cli.write_rows(tmp_path / "own.jsonl", rows)
    assert "\nThe model got worse.\n" in learn(documents, *own_test, "--check_teacher=false").out
