"""A judge behind an OpenAI-compatible endpoint."""

import concurrent.futures
import contextlib
import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import requests
import tenacity
import urllib3

from gzero_jax.config import JUDGE_KEY_VARIABLES, JudgeConfig
from gzero_jax.errors import Stopped, UserError
from gzero_jax.evals.judges.judge import Comparison, Verdict
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress, say

FIRST_WAIT_SECONDS = 0.5
_TRIES = 8
_TRIES_TO_CHECK = 4
_LONGEST_WAIT_SECONDS = 600
_MOST_FAILURES_IN_A_ROW = 16
_REPLY_TOKENS = 16
_VERDICT = re.compile(
    r"\W*(?:(?i:the )?(?i:better |final )?(?i:reply|answer|verdict)(?: is)?[\W_]*)*([AB12])(?![\w'’])(?! [a-z])"
)


class _TemporaryFailure(Exception):
    def __init__(self, retry_after: float = 0) -> None:
        self.retry_after = retry_after


class EndpointJudge:
    def __init__(self, config: JudgeConfig, hosts: Hosts, progress: Progress) -> None:
        self._config = config
        self._hosts = hosts
        self._progress = progress
        self._url = config.judge_url.rstrip("/").removesuffix("/chat/completions")
        self._url += "/v1/chat/completions" if self._url.count("/") == 2 else "/chat/completions"
        self.name = f"{config.alpaca_judge_model} at {self._url}"  # A local server answers to any model's name.
        self._key = next(filter(None, map(os.environ.get, JUDGE_KEY_VARIABLES)), "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError("The judge's key has characters that a key cannot have. Set $G_ZERO_JUDGE_KEY again.")
        self._options: dict[str, Any] = {"logprobs": True, "top_logprobs": 5}
        self._given_up = threading.Event()
        self._problem = ""

    def check(self) -> None:
        """Tries one short question. An endpoint that refuses log-probabilities is then asked for letters only."""
        if not self._hosts.is_main:
            return
        trial = Comparison("What is two and two?", "Four.", "Five.").question
        verdict = self._ask(trial, _TRIES_TO_CHECK)
        if verdict is None and self._problem.startswith("status 4"):
            self._options = {}
            verdict = self._ask(trial, _TRIES_TO_CHECK)
        if verdict is None:
            raise self._unusable()
        if verdict.first_wins is None:
            say(f"Note: the judge answered a trial question with {verdict.reply!r}, which is neither A nor B.")

    def decide(self, questions: Sequence[str]) -> Iterator[dict[int, Verdict]]:
        """Asks from the main host, which tells the others. Asked to stop, it still takes in the replies under way."""
        hosts = self._hosts
        stopping = False
        failures = 0
        self._given_up.clear()
        with contextlib.ExitStack() as stack:
            task = stack.enter_context(self._progress.task("judging", len(questions)))
            threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(self._config.eval_concurrency))
            stack.callback(self._given_up.set)
            waiting = {threads.submit(self._ask, text): i for i, text in enumerate(questions if hosts.is_main else ())}
            left = len(questions)
            while left:
                done, _ = concurrent.futures.wait(waiting, timeout=1)
                ticket = hosts.send([(waiting.pop(future), future.result()) for future in done])
                (replies, *_), stop = hosts.receive(ticket)
                yield {index: Verdict(*verdict) for index, verdict in replies if verdict}
                left -= len(replies)
                task.advance(len(replies))
                self._progress.refresh()
                failures = 0 if any(verdict for _, verdict in replies) else failures + len(replies)
                stopping |= stop
                if stopping or failures >= _MOST_FAILURES_IN_A_ROW:
                    self._given_up.set()
        if stopping:
            raise Stopped
        if failures >= min(_MOST_FAILURES_IN_A_ROW, max(len(questions), 3)):
            raise self._unusable()

    def _ask(self, text: str, tries: int = _TRIES) -> Verdict | None:
        """Asks one question, with retries. Returns None if no reply came."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_TemporaryFailure),
            stop=tenacity.stop_after_attempt(tries),
            wait=_seconds_to_wait,
            sleep=self._pause,
            retry_error_callback=lambda _: None,
        )
        empty_replies = 0

        def ask_once() -> Verdict | None:
            nonlocal empty_replies
            verdict = None if self._given_up.is_set() else self._post(text)
            if verdict and not verdict.reply and not empty_replies:  # A second empty reply is taken as the answer.
                empty_replies += 1
                self._problem = "an empty reply"
                raise _TemporaryFailure
            return verdict

        return retrying(ask_once)

    def _pause(self, seconds: float) -> None:
        self._given_up.wait(seconds)

    def _post(self, text: str) -> Verdict | None:
        """Makes one call. Returns None if the endpoint refuses it for good."""
        messages = [{"role": "user", "content": text}]
        body = {"model": self._config.alpaca_judge_model, "messages": messages, **self._options}
        body |= {"temperature": 0, "max_tokens": _REPLY_TOKENS}
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            reply = requests.post(self._url, json=body, headers=headers, timeout=self._config.judge_timeout)
        except requests.RequestException as error:
            self._problem = "no reply in time" if isinstance(error, requests.Timeout) else "no connection"
            raise _TemporaryFailure from None
        if reply.ok:
            verdict = _read(reply)
            return verdict._replace(reply=self._without_key(verdict.reply)[:200])
        self._problem = f"status {reply.status_code}, {self._without_key(reply.text)[:100]!r}"
        if reply.status_code >= 500 or reply.status_code in (408, 409, 429):
            raise _TemporaryFailure(_retry_after(reply))
        return None

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def _unusable(self) -> UserError:
        return UserError(
            f"The judge at {self._url} does not answer ({self._problem}). Check --judge_url, --alpaca_judge_model "
            "and $G_ZERO_JUDGE_KEY, then run the same command again."
        )


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    """Exponential back-off with jitter, or what the endpoint asked for if that is longer."""
    half = FIRST_WAIT_SECONDS / 2
    back_off = tenacity.wait_exponential(half) + tenacity.wait_random_exponential(half)
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, _TemporaryFailure)
    return min(_LONGEST_WAIT_SECONDS, max(back_off(state), failure.retry_after))


def _retry_after(reply: requests.Response) -> float:
    header = reply.headers.get("Retry-After", "0")
    try:
        return float(header) if re.fullmatch(r"\d+\.\d+", header) else urllib3.Retry().parse_retry_after(header)
    except urllib3.exceptions.InvalidHeader:
        return 0


def _read(reply: requests.Response) -> Verdict:
    """The reply's verdict. As in AlpacaEval 2, it is weighted by the first token's probabilities if those are given."""
    try:
        choice = reply.json()["choices"][0]
        text = choice["message"]["content"].rpartition("</think>")[2].strip()
    except (ValueError, LookupError, TypeError, AttributeError):
        return Verdict(None)
    letter = _VERDICT.match(re.sub(r" is (the )?better.*", "", text[:200], flags=re.DOTALL))
    if not letter:
        return Verdict(None, text)
    with contextlib.suppress(LookupError, TypeError, AttributeError, ArithmeticError):
        first = choice["logprobs"]["content"][0]
        a, b = (sum(math.exp(t["logprob"]) for t in first["top_logprobs"] if t["token"].strip() == x) for x in "AB")
        if first["token"].strip() == letter[1] and 0 <= a / (a + b) <= 1:
            return Verdict(a / (a + b), text)
    return Verdict(float(letter[1] in "A1"), text)
