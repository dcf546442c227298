"""A judge behind an OpenAI-compatible endpoint."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tenacity

from gzero_jax.config import JudgeConfig
from gzero_jax.errors import Outage, Stopped, UserError
from gzero_jax.evals.judges.completions import Completions, Failure
from gzero_jax.evals.judges.judge import Comparison, Verdict
from gzero_jax.evals.judges.keys import key_variable, warn_if_readable, without_key
from gzero_jax.evals.judges.replies import read_verdict
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress, say

FIRST_WAIT_SECONDS = 0.5
_TRIES = 8
_TRIES_TO_CHECK = 4
_LONGEST_WAIT_SECONDS = 600
_MOST_FAILURES_IN_A_ROW = 16
_LETTER_TOKENS = 16
_THINKING_TOKENS = 8192
_FEWER_THINKING_TOKENS = 1024
_ODDS = {"logprobs": True, "top_logprobs": 5}
# The options to ask with, best first, each with the name of its token limit. OpenAI's reasoning models take the last.
_DIALECTS: list[tuple[dict[str, Any], str]] = [
    ({**_ODDS, "temperature": 0}, "max_tokens"),
    ({"temperature": 0}, "max_tokens"),
    ({**_ODDS, "temperature": 0}, "max_completion_tokens"),
    ({}, "max_completion_tokens"),
]
_EMPTY = Failure("an empty reply")
_NOT_ASKED = Failure("it was not asked")


class EndpointJudge:
    def __init__(self, config: JudgeConfig, hosts: Hosts, progress: Progress) -> None:
        self._config = config
        self._hosts = hosts
        self._progress = progress
        self._completions = Completions(config.judge_url, config.judge_timeout)
        self._model = config.alpaca_judge_model
        """The model's name. If the user gave none, it is the one that the endpoint gives."""
        self.name = ""
        self.reading = "letter"
        self._dialect = _DIALECTS[0]
        self._reply_tokens = _LETTER_TOKENS
        self._gave_odds = False
        self._given_up = threading.Event()
        self._latest_failure = _NOT_ASKED

    def check(self) -> None:
        """Tries one short question, to learn the endpoint's options and model, and whether it gives odds."""
        url = self._completions.url
        if self._hosts.is_main:
            warn_if_readable(url)
            verdict = self._try_dialects()
            if verdict.first_wins is None:
                say(f"Note: the judge answered a trial question with {verdict.reply!r}, which is neither A nor B.")
        model, gave_odds = self._hosts.all_gather([self._model, self._gave_odds])[0]
        self.name = f"{model or 'the model'} at {url}"  # A local server answers to any model's name.
        self.reading = "odds" if gave_odds else "letter"

    def _try_dialects(self) -> Verdict:
        trial = Comparison("What is two and two?", "Four.", "Five.").question
        refusals = []
        for self._dialect in _DIALECTS:
            reply = self._ask_with_retries(trial, _TRIES_TO_CHECK)
            if isinstance(reply, Verdict):
                return reply
            if not _is_refusal(reply):  # A busy endpoint says nothing about its options.
                raise self._unusable(reply)
            refusals.append(reply)
        raise self._unusable(refusals[0])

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
            while task.done < len(questions):
                done, _ = concurrent.futures.wait(waiting, timeout=1)
                ticket = hosts.send([(waiting.pop(future), future.result()) for future in done])
                (replies, *_), stop = hosts.receive(ticket)
                yield {index: Verdict(*verdict) for index, verdict in replies if verdict}
                task.advance(len(replies))
                self._progress.refresh()
                failures = 0 if any(verdict for _, verdict in replies) else failures + len(replies)
                stopping |= stop
                if stopping or failures >= _MOST_FAILURES_IN_A_ROW:
                    self._given_up.set()
        if stopping:
            raise Stopped
        if failures >= min(_MOST_FAILURES_IN_A_ROW, max(len(questions), 3)):
            raise self._unusable(Failure(*hosts.all_gather(self._latest_failure)[0]))

    def _ask(self, text: str) -> Verdict | None:
        """Asks one question. Returns None if no reply came."""
        reply = self._ask_with_retries(text, _TRIES)
        if isinstance(reply, Verdict):
            return reply
        if reply is not _NOT_ASKED:
            self._latest_failure = reply
        return None

    def _ask_with_retries(self, text: str, tries: int) -> Verdict | Failure:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda reply: isinstance(reply, Failure) and reply.may_pass),
            stop=tenacity.stop_after_attempt(tries),
            wait=_seconds_to_wait,
            sleep=tenacity.sleep_using_event(self._given_up),
            retry_error_callback=_last_failure,
        )
        reply = retrying(self._verdict, text)
        # An empty reply is paid for, with all of its thinking, so it gets only one more try.
        return retrying(self._verdict, text) if reply is _EMPTY else reply

    def _verdict(self, text: str) -> Verdict | Failure:
        """One verdict. A judge that thinks or explains before its letter is given room for that from then on."""
        if self._given_up.is_set():
            return _NOT_ASKED
        tokens = self._reply_tokens
        choice = self._complete(text, tokens)
        if tokens == _THINKING_TOKENS and _is_refusal(choice):
            choice = self._complete(text, _FEWER_THINKING_TOKENS)  # Its context may be too short for more.
        if isinstance(choice, Failure):
            return choice
        key = self._completions.key
        self._model = self._model or without_key(choice["model"], key)[:200]
        verdict = read_verdict(choice)
        cut_off = choice.get("finish_reason") == "length"
        if cut_off and verdict.reply[:2].rstrip(".\n") not in ("A", "B"):
            verdict = verdict._replace(first_wins=None)  # Prose that was cut off may have been about to turn.
        if verdict.first_wins is None and (cut_off or not verdict.reply) and tokens < _THINKING_TOKENS:
            self._reply_tokens = _THINKING_TOKENS
            return self._verdict(text)
        if not verdict.reply:
            return _EMPTY
        self._gave_odds |= bool(choice.get("logprobs"))
        return verdict._replace(reply=without_key(verdict.reply, key)[:200])

    def _complete(self, text: str, tokens: int) -> dict[str, Any] | Failure:
        options, limit_name = self._dialect
        messages = [{"role": "user", "content": text}]
        body = {"model": self._config.alpaca_judge_model, "messages": messages, **options, limit_name: tokens}
        return self._completions.create(body)

    def _unusable(self, failure: Failure) -> UserError:
        url = self._completions.url
        key = f"${key_variable(url)}{'' if self._completions.key else ', which is not set'}"
        if self._config.alpaca_judge_model or failure.may_pass:
            advice = f"Check --judge_url, --alpaca_judge_model and {key}, then run the same command again."
        else:
            advice = f"Name one of its models in --alpaca_judge_model, and check --judge_url and {key}."
        kind = Outage if failure.may_pass else UserError
        return kind(f"The judge at {url} does not answer ({failure.problem}). {advice}")


def _is_refusal(reply: object) -> bool:
    """Whether the endpoint will not take this request, however often it is sent."""
    return isinstance(reply, Failure) and not reply.may_pass and reply is not _EMPTY


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    """Exponential back-off with jitter, or what the endpoint asked for if that is longer."""
    half = FIRST_WAIT_SECONDS / 2
    back_off = tenacity.wait_exponential(half) + tenacity.wait_random_exponential(half)
    return min(_LONGEST_WAIT_SECONDS, max(back_off(state), _last_failure(state).retry_after))


def _last_failure(state: tenacity.RetryCallState) -> Failure:
    assert state.outcome
    return state.outcome.result()
