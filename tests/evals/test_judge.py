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
def judged(tmp_path):
    """Grades answers of which three in four are good."""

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


def test_a_judge_that_always_picks_the_first_gives_about_half(server, judged):
    server.judge = lambda *_: "A"
    result = judged(400, server.flag).data["alpaca"]
    assert 44 < result["win_rate"] < 56 and 1 < server.most_busy <= 4


def test_a_fair_judge_is_heard_through_every_kind_of_failure_and_paid_once(server, judged, tmp_path):
    def flaky(text, attempt):
        number = int(re.search(r"q(\d+)", text)[1])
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
    assert server.keys == {f"Bearer {KEY}"}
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
