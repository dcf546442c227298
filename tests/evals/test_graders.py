"""The graders against published figures, through the command line."""

import json

import pytest

from tests.commands import cli

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    """No test here reads an interval, and length control fits a model to each resample."""
    monkeypatch.setattr("gzero_jax.evals.intervals.RESAMPLES", 40)


def grade(task, data, responses, *flags):
    return cli.gzero("eval", f"--eval_tasks={task}", f"--eval_data={data}", f"--responses={responses}", *flags)


def test_ifeval_gives_the_official_checkers_figures_and_reports_the_prompt_that_differs(reference_data):
    flags = "ifeval", reference_data, reference_data / "ifeval/gpt4_responses.jsonl"
    result = grade(*flags, "--json").data["ifeval"]
    official = {"prompt_strict": 77.08, "instruction_strict": 83.69, "prompt_loose": 79.67, "instruction_loose": 85.61}
    print(result)
    assert {name: result[name] for name in official} == pytest.approx(official, abs=0.4)
    assert (result["missing"], result["unknown"], result["complete"]) == (1, 1, False)


def test_aime_agrees_answer_by_answer(reference_data, tmp_path):
    responses = reference_data / "aime/aime24_responses.jsonl"
    result = grade("aime24", reference_data / "aime", responses, f"--output={tmp_path}", "--json").data
    published = {row["prompt"]: row["published_correct"] for row in cli.read_rows(responses)}
    assert {row["prompt"]: row["correct"] for row in cli.read_rows(tmp_path / "aime24_verdicts.jsonl")} == published
    assert result["aime24"]["accuracy"] == pytest.approx(100 * 7 / 30)


@pytest.mark.parametrize(
    ("model", "win_rate", "lc"), [("FuseChat-Llama-3.1-8B-Instruct", 63.3316, 64.8615), ("alpaca-7b", 2.5915, 6.6442)]
)
def test_alpaca_gives_the_published_win_rates(reference_data, model, win_rate, lc):
    result = grade("alpaca", reference_data, reference_data / f"alpaca/judged_{model}.jsonl", "--json").data["alpaca"]
    print(result)
    assert result["win_rate"] == pytest.approx(win_rate, abs=5e-5)
    assert result["lc_win_rate"] == pytest.approx(lc, abs=0.1)


def test_gamed_rows_give_the_difficulty_and_weaken_the_length_term(tmp_path):
    """The model is mostly short, and loses when it is. In the gamed rows, length makes no difference."""
    data = cli.write_rows(
        tmp_path / "alpaca.jsonl", [{"instruction": f"q{n}", "output": "x" * 100} for n in range(100)]
    )
    rows = [{"prompt": f"q{n}", "response": "y" * (n + 20), "preference": 1 + (n / 100) ** 3} for n in range(100)]
    responses = cli.write_rows(tmp_path / "judged.jsonl", rows)
    without = grade("alpaca", data, responses, "--json").data["alpaca"]
    gamed = [f"m,{n % 100},0.5,{(-1) ** (n // 100) * 2},{n % 100 % 3 / 10},False\n" for n in range(200)]
    header = "model,index,preference,std_delta_len,instruction_difficulty,not_gamed_baseline\n"
    (tmp_path / "df_gamed.csv").write_text(header + "".join(gamed))
    result = grade("alpaca", data, responses, "--json").data["alpaca"]
    assert (without["gamed_rows"], without["difficulty"], result["gamed_rows"], result["difficulty"]) == (
        0,
        False,
        200,
        True,
    )
    assert result["win_rate"] < result["lc_win_rate"] < without["lc_win_rate"] - 5


def test_an_own_test_is_graded_and_a_partial_file_says_so(tmp_path):
    (own := tmp_path / "capitals.csv").write_text(
        "Prompt;Answer\nFrance?;Paris\nPeru?;Lima\nSix times seven?;42\nChad?;N'Djamena\n"
    )
    given = {"France?": "Hm.\n**Answer:** paris.", "Peru?": "Quito", "Six times seven?": "6 x 7 = 42", "Mars?": "None"}
    responses = cli.write_rows(tmp_path / "given.jsonl", [{"prompt": p, "response": r} for p, r in given.items()])
    flags = "eval", f"--eval_tasks={own}", f"--responses={responses}"
    assert json.loads(cli.gzero(*flags, "--json").out)["capitals"]["accuracy"] == pytest.approx(200 / 3)
    assert "INCOMPLETE, 1 of 4 prompts are missing" in (text := cli.gzero(*flags).out) and "1 unknown" in text
