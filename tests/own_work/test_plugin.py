"""The user's functions, on the fake policy."""

from pathlib import Path

import numpy as np
import pytest

import gzero_jax
from gzero_jax.flags.parse import parse
from launch_tpu import bundle
from tests.commands import cli
from tests.fake_policy import FakePolicy

pytestmark = pytest.mark.usefixtures("fake_engine")

REWARD = "def reward(question, hint, answer, delta):\n    return 2.0 * ('tea' in hint) + delta\n"
KEEP = "def keep(question, hint, chosen, rejected):\n    return len(chosen) > len(rejected)\n"
GRADE = "def grade(prompt, response):\n    print('noise')\n    return min(1, len(response) / 50)\n"


def test_the_reward_is_added_to_each_valid_proposals_and_shows_in_the_metrics(
    talker, plugin, two_fake_rounds, tmp_path
):
    assert cli.run(talker, tmp_path / "run", plugin(REWARD)).status == 0
    (own,), (plain,) = (
        cli.read_rows(run / "round_1/challenger/metrics.jsonl") for run in (tmp_path / "run", two_fake_rounds[0])
    )
    calls = cli.read_rows(tmp_path / "run/round_1/challenger/plugin_rewards.jsonl")
    assert len(calls) == 4 * own["challenger/valid_frac"] and all(call["answer"].startswith("Well") for call in calls)
    added = sum(2.0 * ("tea" in call["hint"]) + call["delta"] for call in calls) / 4
    assert own["challenger/plugin_reward_mean"] == pytest.approx(added) != 0
    assert own["challenger/reward_mean"] == pytest.approx(plain["challenger/reward_mean"] + added)


def test_keep_drops_pairs_and_others_are_sampled_in_their_place(talker, plugin, tmp_path):
    flags, played = (plugin(KEEP), "--num_questions=100", "--seed=1"), tmp_path / "run/round_1"
    (summary,) = cli.run(talker, tmp_path / "run", *flags, "--json").data["rounds"]
    pairs = cli.read_rows(played / "dpo_data.jsonl")
    assert len(pairs) == 4 and all(len(pair["chosen"]) > len(pair["rejected"]) for pair in pairs)
    assert summary["pairs"]["dropped"]["plugin"] > 0
    again = "filter", f"--input={played}/raw_pool.jsonl", f"--output={tmp_path / 'pairs.jsonl'}", "--chosen_min_chars=5"
    assert cli.gzero(*again, flags[0]).status == 0 and cli.read_rows(tmp_path / "pairs.jsonl") == pairs
    assert cli.gzero(*again, "--json").data["pairs"] == 4 + summary["pairs"]["dropped"]["plugin"]


def test_a_file_of_prompts_is_scored_by_the_grader_with_a_paired_interval(talker, plugin, prompts, tmp_path):
    (summary,) = cli.run(talker, tmp_path / "run", plugin(GRADE), *prompts, "--json").data["rounds"]
    before, after = (
        100
        * np.mean(
            [
                min(1, len(row["response"]) / 50)
                for row in cli.read_rows(tmp_path / f"run/{name}/eval/own_responses.jsonl")
            ]
        )
        for name in ("base", "round_1")
    )
    entry = summary["eval"]["own"]
    assert entry["score"] == pytest.approx(after) and entry["change"]["score"]["points"] == pytest.approx(
        after - before
    )
    given = f"--responses={tmp_path / 'run/base/eval/own_responses.jsonl'}"
    assert cli.gzero("eval", given, prompts[0], plugin(GRADE), "--json").data["own"]["score"] == pytest.approx(before)


def test_without_a_grader_or_a_judge_prompts_alone_are_refused(talker, prompts, tmp_path):
    assert cli.run(talker, tmp_path / "run", *prompts).is_refusal("own.jsonl", "--plugin", "--judge_url")


@pytest.mark.parametrize("bias", ["none", "first"])
def test_a_judge_sees_both_orders_under_the_users_rubric(talker, prompts, server, tmp_path, bias):
    def judge(text, _):
        first, second = (text.partition(f"<reply_{x}>\n")[2].partition("\n</reply")[0] for x in "AB")
        return "A" if bias == "first" or len(first) > len(second) else "B"

    server.judge = judge
    flags = *prompts, server.flag, "--judge_rubric=Prefer {the} longer."
    (summary,) = cli.run(talker, tmp_path / "run", *flags, "--json").data["rounds"]
    base, own = (cli.read_rows(tmp_path / f"run/{name}/eval/own_responses.jsonl") for name in ("base", "round_1"))
    longer = [np.sign(len(a["response"]) - len(b["response"])) for a, b in zip(own, base, strict=True)]
    expected = [0.5 if bias == "first" else (1 + sign) / 2 for sign in longer]
    assert [row["wins"] for row in cli.read_rows(tmp_path / "run/round_1/eval/own_verdicts.jsonl")] == expected
    wins = 100 * np.mean(expected)
    entry = summary["eval"]["own"]
    assert entry["win_rate"] == pytest.approx(wins) and entry["change"]["win_rate"]["points"] == pytest.approx(
        wins - 50
    )
    assert sum("Prefer {the} longer." in text for text in server.times) == 20 and {-1, 1} <= set(longer)
    assert cli.gzero("eval", f"--model_name={talker}", *flags).is_refusal("base model", "--adapter")


@pytest.mark.parametrize(
    ("edit", "redone"),
    [
        (("def grade", "# A remark.\ndef grade"), None),
        (("/ 50", "/ 60"), None),
        (("> len(rejected)", "< len(rejected)"), "round 1 pairs"),
        (("def keep", "def unused"), "round 1 pairs"),
        (("+ delta", "- delta"), "round 1 Proposer"),
        (("def reward", "def unused"), "round 1 Proposer"),
    ],
)
def test_an_edit_redoes_the_stages_that_it_bears_on(talker, plugin, prompts, tmp_path, edit, redone):
    run, source = tmp_path / "run", REWARD + KEEP + GRADE
    assert cli.run(talker, run, plugin(source), *prompts).status == 0
    flags = plugin(source.replace(*edit)), *prompts
    if redone:
        before = cli.contents(run)
        assert cli.run(talker, run, *flags).is_refusal(redone, "--plugin", "--redo") and cli.contents(run) == before
    outcome = cli.run(talker, run, *flags, "--redo", "--json")
    assert f"Redoing {redone}" in outcome.err if redone else "Redoing" not in outcome.err
    (anew,) = cli.run(talker, tmp_path / "anew", *flags, "--json").data["rounds"]
    assert outcome.data["rounds"][0]["eval"] == anew["eval"] and cli.adapters(run, 1) == cli.adapters(
        tmp_path / "anew", 1
    )


@pytest.mark.parametrize(("function", "calls"), [("reward", 7), ("keep", 3), ("grade", 15)])
def test_an_error_names_its_line_and_mending_it_samples_and_trains_nothing_twice(
    talker, plugin, prompts, tmp_path, monkeypatch, function, calls
):
    work, sample, update = [], FakePolicy._sample, FakePolicy.update
    monkeypatch.setattr(
        FakePolicy, "_sample", lambda self, r: work.append((r, self.weights[r.role])) or sample(self, r)
    )
    monkeypatch.setattr(FakePolicy, "update", lambda self, *a: work.append(self.weights[a[0]]) or update(self, *a))
    source, flags = REWARD + KEEP + GRADE, (*prompts, "--challenger_steps=3")
    broken = f"""{source}
sound, left = {function}, [0] * {calls}
def {function}(*arguments):
    left.pop()
    return sound(*arguments)
"""
    outcome = cli.run(talker, tmp_path / "run", plugin(broken), *flags, "--json")
    assert outcome.is_refusal("plugin.py, line 11", f"`{function}`", "IndexError") and work
    assert "Redoing" not in cli.run(talker, tmp_path / "run", plugin(source), *flags).err
    assert len(work) == len(set(work))
    assert cli.run(talker, tmp_path / "unbroken", plugin(source), *flags).status == 0
    assert cli.contents(tmp_path / "run", "*.jsonl") == cli.contents(tmp_path / "unbroken", "*.jsonl")


@pytest.mark.parametrize(
    ("source", "causes"),
    [
        ("def rewards(): pass", ["defines none of"]),
        ("x = 1\ndef keep(:", ["line 2", "SyntaxError"]),
        ("\n\nimport absent_module", ["line 3", "absent_module"]),
        ("import sys\nsys.exit(0)", ["line 2", "SystemExit"]),
        ("grade = 3", ["`grade` must be a function grade(prompt, response)"]),
        ("\ndef reward(question, hint): return 0", ["line 2", "reward(question, hint, answer, delta)"]),
        ("def reward(*_): return float('nan')", ["`reward` must return a finite number", "nan"]),
        ("def reward(*_): return '1'", ["`reward` must return", "'1'"]),
        ("def keep(*_): pass", ["`keep` must return True or False", "None"]),
        ("def keep(*_): return 0.5", ["`keep` must return"]),
        ("def grade(*_): return 87", ["`grade` must return a number from 0 to 1", "87"]),
        ("import json\ndef grade(p, r):\n    return json.loads(r)", ["line 3", "JSONDecodeError"]),
    ],
)
def test_a_plugin_that_is_no_use_is_refused_before_weights_load(talker, plugin, prompts, tmp_path, source, causes):
    outcome = cli.run(talker, tmp_path / "run", plugin(source), *prompts)
    assert outcome.is_refusal(*causes) and "Loading" not in outcome.err


def test_a_plugin_keeps_the_working_folder_that_it_chooses_and_moves_nothing_else(talker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/plugin.py").write_text(f"""import os, tempfile
os.chdir(os.path.dirname(__file__))
{KEEP}
def grade(prompt, response):
    is_home = os.path.exists("plugin.py")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
    return is_home
""")
    cli.write_rows(tmp_path / "test.jsonl", [{"prompt": "Describe tea?"}])
    flags = "--plugin=own/plugin.py", "--eval_tasks=test.jsonl", "--eval_max_tokens=32", "--json"
    (summary,) = cli.run(talker, Path("runs/a"), *flags).data["rounds"]
    assert summary["eval"]["test"]["score"] == 100 and (tmp_path / "runs/a/round_1/dpo_data.jsonl").exists()
    assert Path.cwd() == tmp_path and list((tmp_path / "own").iterdir()) == [tmp_path / "own/plugin.py"]


def test_reading_a_run_never_runs_the_plugin_that_its_flags_name(talker, plugin, prompts, tmp_path):
    run = tmp_path / "run"
    assert cli.run(talker, run, plugin(KEEP + GRADE), *prompts, "--full_pool").status == 0
    plugin(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert cli.gzero("status", *cli.stored_in(run)).status == cli.gzero("report", *cli.stored_in(run)).status == 0
    assert cli.gzero("eval", *cli.stored_in(run), *prompts).is_refusal("--plugin")
    assert "dropped by the plugin" in (run / "report.html").read_text() and not (tmp_path / "ran").exists()


def test_functions_from_python_do_what_the_file_does_and_a_changed_closure_is_noticed(
    talker, plugin, prompts, tmp_path
):
    source, functions = REWARD + KEEP + GRADE, {}
    assert cli.run(talker, tmp_path / "file", plugin(source), *prompts).status == 0
    exec(source, functions)
    given = {name: functions[name] for name in ("reward", "keep", "grade")}
    flags = {"flagfile": tmp_path / "file/config.flags", "plugin": "", "tag": "python"}
    gzero_jax.run(**given, **flags)
    gzero_jax.run(**given, **flags, num_rounds=2)
    assert cli.contents(tmp_path / "python/round_1", "*.jsonl") == cli.contents(tmp_path / "file/round_1", "*.jsonl")
    functions["len"] = lambda text: 1 / text.count("")
    with pytest.raises(gzero_jax.UserError, match="other results of `keep`"):
        gzero_jax.run(**given, **flags)


def test_the_launcher_takes_the_users_files_along(plugin, questions, prompts):
    config, files = bundle.portable(parse([plugin(KEEP), questions(), *prompts])[0])
    named = config.rollouts.plugin, config.rollouts.questions, *config.eval.eval_tasks
    assert [files[name].name for name in named] == ["plugin.py", "questions.jsonl", "own.jsonl"]


NAMED = """
def grade(prompt, response):
    return {"short": len(response) < 9, "polite": "please" in response if "tea" in prompt else None}
"""


def test_named_scores_are_reported_apart_each_over_the_prompts_that_have_it(plugin, tmp_path):
    answers = {"tea 1": "Yes", "tea 2": "Yes, please", "ice 1": "No", "ice 2": "No thank you", "ice 3": "Hm"}
    rows = cli.write_rows(tmp_path / "own.jsonl", [{"prompt": prompt} for prompt in answers])
    given = cli.write_rows(tmp_path / "given.jsonl", [{"prompt": p, "response": r} for p, r in answers.items()])
    flags = "eval", f"--eval_tasks={rows}", f"--responses={given}", plugin(NAMED), f"--output={tmp_path / 'out'}"
    entry = cli.gzero(*flags, "--json").data["own"]
    assert [entry[name] for name in entry["intervals"]] == pytest.approx([60, 60, 50])
    assert list(entry["intervals"]) == ["score", "short", "polite"] and "own polite" in cli.gzero(*flags).out
    assert cli.read_rows(tmp_path / "out/own_verdicts.jsonl")[2] == {"prompt": "ice 1", "score": 1, "short": 1}
    # None of the entry's own keys can be overwritten by a name.
    for name in (*entry.keys() - entry["intervals"].keys(), "two words"):
        plugin(f"def grade(prompt, response): return {{{name!r}: 1}}")
        assert cli.gzero(*flags).is_refusal("named a score", name)
    for result in ("{}", "{'short': 2}", "{'short': 'yes'}"):
        plugin(f"def grade(prompt, response): return {result}")
        assert cli.gzero(*flags).is_refusal("a dict of them")


def test_named_scores_follow_a_run_into_its_comparison_and_only_their_mean_decides(talker, plugin, prompts, tmp_path):
    ended = cli.run(talker, tmp_path / "a", plugin(NAMED), *prompts).out.partition("The model ")[2]
    assert "own score" in ended and "own short" not in ended
    cli.run(talker, tmp_path / "b", plugin(NAMED), *prompts, "--dpo_lr=1e-2")
    flags = "compare", *cli.stored_in(tmp_path / "a"), "--compare=b", "--json"
    assert list(cli.gzero(*flags, plugin(NAMED)).data["own"]["change"]) == ["score", "short", "polite"]
    assert list(cli.gzero(*flags, plugin(GRADE)).data["own"]["change"]) == ["score"]
