import contextlib
import math
import os
import re
import shutil
import subprocess
import time

import pytest
import requests

from tests.commands import cli
from tests.judges import KEY
from tests.pods.cluster import free_port

pytestmark = pytest.mark.integration


@pytest.fixture
def judged(tmp_path, monkeypatch):
    """Grades answers of which three in four are good."""
    monkeypatch.setattr("gzero_jax.evals.intervals.RESAMPLES", 40)  # Length control fits a model to each.

    def run(count, *flags):
        data = [{"instruction": f"q{n}", "output": "fair"} for n in range(count)]
        given = [{"prompt": f"q{n}", "response": "good" if n % 4 else "poor"} for n in range(count)]
        files = (
            f"--eval_data={cli.write_rows(tmp_path / 'data.jsonl', data)}",
            f"--responses={cli.write_rows(tmp_path / 'given.jsonl', given)}",
        )
        return cli.gzero("eval", *files, f"--output={tmp_path / 'kept'}", "--eval_concurrency=4", "--json", *flags)

    return run


def fair(text, _=None):
    first, second = (["poor", "fair", "good"].index(word) for word in re.findall(r"<reply_.>\n(\w+)", text))
    return "A" if first > second else "**B**"


def number_in(text):
    return int(re.search(r"q(\d+)", text)[1])


def test_a_judge_that_always_picks_the_first_gives_about_half(server, judged):
    server.judge = lambda *_: "A"
    result = judged(400, server.flag).data["alpaca"]
    assert 44 < result["win_rate"] < 56 and 1 < server.most_busy <= 4


def test_a_fair_judge_is_heard_through_every_kind_of_failure_and_paid_once(server, judged, tmp_path):
    def flaky(text, attempt):
        number = number_in(text)
        if number < 4:
            return "As a language model I enjoy both."
        if attempt > 1:
            return fair(text)
        return time.sleep(1.5) if number % 6 == 5 else [429, 500, "", b"<html>", {"choices": []}][number % 6]

    server.judge = flaky
    outcome = judged(24, server.flag, "--judge_timeout=1")
    assert (outcome.data["alpaca"]["win_rate"], outcome.data["alpaca"]["unreadable"]) == (75, 4)
    (limited,) = (times for text, times in server.times.items() if "q6\n" in text)
    assert limited[1] - limited[0] >= 1

    server.judge = lambda *_: pytest.fail("a verdict was asked for again")
    assert judged(24, server.flag).data == outcome.data
    assert server.keys == {f"Bearer {KEY}"} and {path for path, _ in server.asked} == {"/v1/chat/completions"}
    assert not any(KEY.encode() in content for content in cli.contents(tmp_path).values())


def test_a_judge_that_goes_down_stops_the_command_and_only_the_rest_is_asked_later(server, judged):
    server.judge = lambda text, _: fair(text) if len(server.times) < 12 else 503
    assert judged(60, server.flag).is_refusal("does not answer", "503")
    server.times.clear()
    server.judge = fair
    assert judged(60, server.flag).data["alpaca"]["win_rate"] == 75 and len(server.times) < 56


def test_a_wrong_key_is_named_at_once_and_not_shown(server, judged):
    server.passes_trial, server.judge = False, lambda *_: 401
    outcome = judged(8, server.flag)
    assert outcome.is_refusal("401", "G_ZERO_JUDGE_KEY") and KEY not in outcome.err and len(server.times) == 1


def test_a_verdict_is_weighted_by_its_probability_and_nonsense_gets_no_score(server, judged):
    def weighted(text, _):
        letter = fair(text).strip("*")
        top = [{"token": x, "logprob": math.log(0.72 if x == letter else 0.18)} for x in "AB"]
        return {
            "choices": [
                {"message": {"content": letter}, "logprobs": {"content": [{"token": letter, "top_logprobs": top}]}}
            ]
        }

    server.judge = weighted
    assert judged(8, server.flag).data["alpaca"]["win_rate"] == pytest.approx(0.75 * 80 + 0.25 * 20)
    server.judge = lambda *_: "A banana"
    result = judged(8, server.flag, "--alpaca_judge_model=other").data["alpaca"]
    assert result["unreadable"] == 8 and "win_rate" not in result


def completion(content, **choice):
    return {"choices": [{"message": {"content": content}, **choice}]}


def with_odds(text, _=None):
    """A fair judge that is 60% sure, in the shape of Together's log-probabilities."""
    letter = fair(text).strip("*") if "two and two" not in text else "A"
    return completion(letter, logprobs={"tokens": [letter], "token_logprobs": [math.log(0.6)]})


def test_a_reasoning_model_of_openai_gets_the_options_that_it_takes(server, judged):
    server.refuses = lambda body: 400 if body.keys() & {"max_tokens", "temperature", "logprobs"} else None
    server.passes_trial = False

    def thinks_first(text, _):
        if server.asked[-1][1]["max_completion_tokens"] < 1000:
            return completion(None, finish_reason="length")
        return "A" if "two and two" in text else fair(text)

    server.judge = thinks_first
    result = judged(8, server.flag).data["alpaca"]
    assert (result["win_rate"], result["unreadable"], result["judge_reading"]) == (75, 0, "letter")


@pytest.mark.parametrize("most_tokens", [10_000, 4096])
def test_prose_that_was_cut_off_is_asked_for_whole(most_tokens, server, judged):
    server.refuses = lambda body: 400 if body["max_tokens"] > most_tokens else None

    def explains(text, attempt):
        if server.asked[-1][1]["max_tokens"] < 1000:
            return completion("Reply A is better, because at first sight", finish_reason="length")
        return f"<think>A is better.</think>Both have merit.\nVerdict: {fair(text)}"

    server.judge = explains
    assert judged(8, server.flag, "--eval_concurrency=1").data["alpaca"]["win_rate"] == 75


def test_a_failure_inside_a_200_is_never_kept_as_a_verdict(server, judged, tmp_path):
    failures = {"error": {"code": 502}}, completion("A", finish_reason="error"), completion(None), b"<html>Sign in"
    server.judge = lambda text, _: failures[number_in(text)] if number_in(text) < 4 else fair(text)
    assert judged(8, server.flag, "--eval_concurrency=8").data["alpaca"]["unreadable"] == 4
    assert len(cli.read_rows(tmp_path / "kept/judge_replies.jsonl")) == 4
    assert [len(times) for text, times in server.times.items() if "q2\n" in text] == [
        3
    ]  # Then twice with room to think.
    server.judge = fair
    assert judged(8, server.flag).data["alpaca"]["win_rate"] == 75


def test_a_busy_trial_does_not_turn_the_odds_off_and_each_reading_has_its_own_verdicts(server, judged):
    server.passes_trial, server.judge = False, with_odds
    server.refuses = lambda body: 429 if len(server.asked) <= 4 else None
    assert judged(8, server.flag).is_refusal("429")
    result = judged(8, server.flag).data["alpaca"]
    assert (result["win_rate"], result["judge_reading"]) == (pytest.approx(55), "odds")

    server.refuses = lambda body: 400 if "logprobs" in body else None
    server.passes_trial, server.judge = True, fair
    result = judged(8, server.flag).data["alpaca"]
    assert (result["win_rate"], result["judge_reading"]) == (75, "letter")


def test_the_verdicts_that_0_4_kept_are_used_unless_they_were_errors_or_misread(server, judged, tmp_path):
    server.judge = fair
    expected = judged(8, server.flag).data
    rows = cli.read_rows(file := tmp_path / "kept/judge_replies.jsonl")
    old = [{**row, "key": row["key"][:32]} for row in rows if row.pop("judge_reading")]
    old[0] |= {"first_wins": None, "reply": ""}
    old[1] |= {"first_wins": 1.0, "reply": "Reply A: incorrect. Reply B: correct. So B"}
    cli.write_rows(file, old)
    server.times.clear()
    assert judged(8, server.flag).data == expected and len(server.times) == 1 + 2


def test_the_time_limit_ends_a_reply_that_trickles(server, judged):
    server.judge = lambda text, attempt: fair(text) if attempt > 1 else "Too late."
    server.padding = lambda text: 40 if "q0\n" in text and len(server.times[text]) == 1 else 0
    assert judged(1, server.flag, "--judge_timeout=0.5").data["alpaca"]["unreadable"] == 0


def test_a_urls_query_is_sent_and_may_hold_no_secret(server, judged):
    server.judge = fair
    assert judged(1, f"{server.flag}?api-version=2024-06-01").status == 0
    assert {path for path, _ in server.asked} == {"/v1/chat/completions?api-version=2024-06-01"}
    assert judged(1, f"{server.flag}?api-key=abc").is_refusal("G_ZERO_JUDGE_KEY")
    outcome = judged(1, f"{server.flag}?k={KEY}")
    assert outcome.is_refusal("holds a key") and KEY not in outcome.err


def test_a_reply_in_parts_is_read_without_its_reasoning(server, judged):
    shapes = [
        lambda letter: [{"type": "thinking", "thinking": [{"type": "text", "text": "A wins."}]}, as_part(letter)],
        lambda letter: [{"type": "reasoning", "text": "B wins."}, as_part("Verdict: "), as_part(letter)],
        lambda letter: ["Verdict: ", letter],
        as_part,
    ]
    server.judge = lambda text, _: completion(shapes[number_in(text) // 2](fair(text)))
    result = judged(8, server.flag).data["alpaca"]
    assert (result["win_rate"], result["unreadable"]) == (75, 0)


def test_without_a_models_name_an_endpoint_gives_its_own_or_the_user_is_asked_for_one(server, judged):
    server.passes_trial, server.judge = False, lambda *_: completion("A") | {"model": "served"}
    assert judged(1, server.flag).data["alpaca"]["judge"].startswith("served at ")
    server.refuses = lambda body: None if body["model"] == "served" else 404
    assert judged(1, server.flag).is_refusal("Name one of its models in --alpaca_judge_model")


def as_part(text):
    return {"type": "text", "text": text}


def test_the_odds_of_a_first_token_that_is_reasoning_are_not_the_verdicts(server, judged):
    def thinks(text, _):
        (choice,) = with_odds(text)["choices"]
        return completion([{"type": "thinking"}, as_part(choice["message"]["content"])], logprobs=choice["logprobs"])

    server.judge = thinks
    assert judged(8, server.flag).data["alpaca"]["win_rate"] == 75


def test_thinking_is_neither_sent_to_the_judge_nor_counted_and_without_an_end_it_loses(server, tmp_path):
    server.judge = fair
    data = cli.write_rows(tmp_path / "data.jsonl", [{"instruction": f"q{n}", "output": "fair"} for n in range(2)])
    given = [{"prompt": "q0", "response": "<think>SECRET</think>\ngood"}, {"prompt": "q1", "response": "<think>SECRET"}]
    responses = f"--responses={cli.write_rows(tmp_path / 'given.jsonl', given)}"
    assert cli.gzero("eval", f"--eval_data={data}", responses, f"--output={tmp_path}", server.flag).status == 0
    verdicts = cli.read_rows(tmp_path / "alpaca_verdicts.jsonl")
    assert [(row["preference"], row["model_chars"]) for row in verdicts] == [(2, 4), (1, 0)]
    assert not any("SECRET" in text for text in server.times)


def test_a_local_judge_gives_the_odds_of_its_two_letters(judged, random_model, tmp_path):
    import torch

    from gzero_jax.evals.judges.judge import Comparison
    from tests import tiny

    assert judged(1, f"--judge_model={random_model}", "--dtype=float32").data["alpaca"]["unreadable"] == 0
    tokenizer, model, expected = tiny.make_tokenizer(), tiny.load_torch(random_model), []
    for order in (("fair", "poor"), ("poor", "fair")):
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": Comparison("q0", *order).question}], add_generation_prompt=True
        )
        logits = model(torch.tensor([ids["input_ids"]])).logits[0, -1, tokenizer.convert_tokens_to_ids(["A", "B"])]
        expected.append(pytest.approx(logits.softmax(0)[0].item(), abs=1e-4))
    assert cli.read_rows(tmp_path / "kept/judge_replies.jsonl")[0]["first_wins"] in expected


@pytest.mark.slow
def test_llama_cpps_server_is_a_judge(judged, tmp_path):
    if not (shutil.which("llama-server") and os.environ.get("G_ZERO_TEST_GGUF")):
        pytest.skip("needs llama-server on the path, and an instruct model's file in G_ZERO_TEST_GGUF")
    port = free_port()
    command = ["llama-server", "--model", os.environ["G_ZERO_TEST_GGUF"], "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as llama:
        try:
            for _ in range(600):
                with contextlib.suppress(requests.ConnectionError):
                    if requests.get(f"http://127.0.0.1:{port}/health").ok:
                        break
                time.sleep(0.1)
            result = judged(8, f"--judge_url=http://127.0.0.1:{port}").data["alpaca"]
        finally:
            llama.kill()
    replies = cli.read_rows(tmp_path / "kept/judge_replies.jsonl")
    print(replies)
    assert len(replies) == 8 and all(row["reply"] for row in replies) and result["unreadable"] < 8
