"""`--keep_if_no_worse`, and the filter's rule on repetition."""

import json

import numpy as np
import pytest

from gzero_jax.config import FilterConfig
from gzero_jax.io.digest import digest
from gzero_jax.method.pool.filter import broken_rule
from gzero_jax.monitor.probes import PROBES, VALIDATION_PROMPTS
from gzero_jax.policy import Sample
from gzero_jax.text.overlap import seen_among
from gzero_jax.text.turns import Turn
from gzero_jax.training.validation import Validator
from tests.commands import cli
from tests.fake_policy import FakePolicy

FLAGS = "--keep_if_no_worse", "--max_prompt_tokens=120"
SOUND, LOOP, SHORT = "tea owls salt jazz rain maps", "tea tea tea tea tea tea owls", "tea"


def answering(monkeypatch, stage, texts):
    """Has each new Solver give the next of these texts, on the prompts of one stage."""
    sample, solvers = FakePolicy._sample, {}

    def fixed(self, request):
        if not request.key.stage.startswith(stage):
            return sample(self, request)
        text = texts[solvers.setdefault(self.weights["solver"], len(solvers))]
        ids = self._chat.answer_ids(f"{text}<|im_end|>")
        return Sample(ids, np.zeros(len(ids), np.float32), "stop")

    monkeypatch.setattr(FakePolicy, "_sample", fixed)


def test_a_round_that_repeats_or_shrinks_is_undone_and_the_run_goes_on(fake_engine, talker, tmp_path, monkeypatch):
    answering(monkeypatch, "validation", [SOUND, SOUND, LOOP, SHORT, SOUND])
    outcome = cli.run(talker, tmp_path, *FLAGS, "--num_rounds=4")
    rounds = json.loads((tmp_path / "rounds_summary.json").read_text())
    assert [each["solver"]["validation"]["kept"] for each in rounds] == [True, False, False, True]
    solvers = [cli.adapters(tmp_path, number)["solver"] for number in (1, 2, 3, 4)]
    assert solvers[0] == solvers[1] == solvers[2] != solvers[3] and rounds[1]["watch"]["kl_from_last"] == 0
    assert "NOT KEPT: 50% of an answer is repetition" in outcome.out and "NOT KEPT: answers have shrunk" in outcome.out
    assert cli.run(talker, tmp_path, FLAGS[1]).is_refusal("--keep_if_no_worse", "--redo")


def test_a_stored_run_with_only_the_bases_median_length_is_held_to_that(fake_engine, talker, tmp_path, monkeypatch):
    answering(monkeypatch, "validation", [SOUND, SOUND, SHORT])
    assert cli.run(talker, tmp_path, *FLAGS, "--num_rounds=1").status == 0
    file = tmp_path / "base/validation/figures.json"
    stored = json.loads(file.read_text())
    del stored["lengths"]
    file.write_text(json.dumps(stored))
    rounds = cli.run(talker, tmp_path, *FLAGS, "--num_rounds=2", "--json").data["rounds"]
    assert [each["solver"]["validation"]["length_ratio"] for each in rounds] == [1, len(SHORT) / len(SOUND)]


def test_a_score_must_not_fall_under_that_of_the_last_kept_round(
    fake_engine, talker, plugin, prompts, tmp_path, monkeypatch
):
    answering(monkeypatch, "validation", [SOUND] * 5)
    answering(monkeypatch, "eval/held", ["tea " * count for count in (2, 5, 3, 4, 5)])
    held = cli.write_rows(tmp_path / "held.jsonl", [{"prompt": "Why owls?"}])
    flags = *FLAGS, *prompts, plugin("def grade(prompt, response): return response.count('tea') / 10"), "--num_rounds=4"
    rounds = cli.run(talker, tmp_path / "run", *flags, f"--validation_tasks={held}", "--json").data["rounds"]
    decided = [(each["solver"]["validation"]["score"], each["solver"]["validation"]["kept"]) for each in rounds]
    assert decided == [(50, True), (30, False), (40, False), (50, True)] and rounds[0]["eval"].keys() == {"own"}
    shared = cli.run(talker, tmp_path / "other", *flags, f"--validation_tasks={tmp_path / 'own.jsonl'}")
    assert shared.is_refusal("share 10 prompts", "own") and "Loading" not in shared.err


@pytest.mark.parametrize("limit", [20, 48])
def test_a_limit_that_leaves_out_any_of_its_prompts_is_refused(limit, fake_engine, talker, tmp_path):
    outcome = cli.run(talker, tmp_path / "run", FLAGS[0], f"--max_prompt_tokens={limit}")
    assert outcome.is_refusal("--keep_if_no_worse", "--max_prompt_tokens") and not (tmp_path / "run").exists()


@pytest.mark.parametrize("as_0_5_began_it", [False, True])
def test_other_answers_in_the_validation_tasks_are_noticed(as_0_5_began_it, fake_engine, talker, tmp_path):
    def run(answer, *flags):
        held = cli.write_rows(tmp_path / "held.jsonl", [{"prompt": "Why owls?", "answer": answer}])
        return cli.run(talker, tmp_path / "run", *FLAGS, f"--validation_tasks={held}", "--eval_max_tokens=32", *flags)

    assert run("tea").status == 0
    if as_0_5_began_it:
        now = json.loads((tmp_path / "run/run.json").read_text())["contents"]["validation_tasks"]
        then = digest([("held", [(Turn("user", "Why owls?"),)], (32, 1, 0.0))])[:32]
        for file in (tmp_path / "run/run.json", tmp_path / "run/round_1/stages/solver.json"):
            file.write_text(file.read_text().replace(now, then))
    assert run("tea").err.count("already finished") == 4
    assert run("owls").is_refusal("--validation_tasks", "--redo")
    assert run("tea", "--eval_match=contains").is_refusal("--validation_tasks", "--redo")


@pytest.mark.integration
def test_on_the_real_engine_an_undone_round_leaves_the_adapter_as_it_was(talker, two_rounds, tmp_path, monkeypatch):
    calls = []

    def stops_and_then_rejects(self, number):
        calls.append(number)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return {"kept": False, "worse": ["it is worse"]}

    # They would need a longer limit, and other programs.
    monkeypatch.setattr("gzero_jax.training.preflight.VALIDATION_PROMPTS", ())
    monkeypatch.setattr(Validator, "measure_base", lambda self: None)
    monkeypatch.setattr(Validator, "validate", stops_and_then_rejects)
    assert [cli.run(talker, tmp_path, "--keep_if_no_worse").status for _ in range(2)] == [75, 0]
    before, after = cli.adapters(tmp_path, 1, "challenger"), cli.adapters(tmp_path, 1)
    np.testing.assert_equal(after, before)
    assert not np.array_equal(cli.adapters(two_rounds[0], 1)["solver"], before["solver"])


def test_rounds_are_kept_on_other_prompts_than_they_are_monitored_on():
    assert len(set(VALIDATION_PROMPTS)) == 32 and not seen_among(VALIDATION_PROMPTS, PROBES)


@pytest.mark.parametrize(
    ("chosen", "rejected", "rule"), [(LOOP, SOUND, "more_repetitive"), (SOUND, LOOP, None), (LOOP, LOOP, None)]
)
def test_the_filter_can_drop_a_chosen_answer_that_repeats_more(chosen, rejected, rule):
    assert broken_rule("Why?", chosen, rejected, FilterConfig(chosen_min_chars=0, drop_more_repetitive=True)) == rule
    assert broken_rule("Why?", chosen, rejected, FilterConfig(chosen_min_chars=0)) is None
