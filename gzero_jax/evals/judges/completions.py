"""Requests to an OpenAI-compatible endpoint, and what each kind of failure means for another try."""

import contextlib
import multiprocessing.pool
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import requests
import urllib3

from gzero_jax.evals.judges.keys import key_for, without_key
from gzero_jax.evals.judges.replies import as_text_message


class Failure(NamedTuple):
    problem: str
    may_pass: bool = False
    """Whether the same request may succeed later."""
    retry_after: float = 0
    """The seconds that the endpoint asked us to wait."""


class Completions:
    def __init__(self, url: str, timeout: float) -> None:
        address, _, self._query = url.partition("?")
        self.url = address.rstrip("/").removesuffix("/chat/completions")
        self.url += "/v1/chat/completions" if self.url.count("/") == 2 else "/chat/completions"
        self.key = key_for(self.url)
        self._timeout = timeout

    def create(self, body: Mapping[str, Any]) -> dict[str, Any] | Failure:
        """Makes one request, and returns its first choice with the name of the `model`."""
        # Without `auth`, requests would send a password from ~/.netrc instead of the key.
        options = {"json": body, "auth": self._with_key, "timeout": self._timeout, "allow_redirects": False}
        try:
            # The timeout of `requests` is for each piece of a reply, which may trickle for ever.
            with multiprocessing.pool.ThreadPool(1) as thread:
                reply = thread.apply_async(requests.post, [f"{self.url}?{self._query}"], options).get(self._timeout)
        except (requests.Timeout, multiprocessing.TimeoutError):
            return Failure("no whole reply within --judge_timeout", may_pass=True)
        except requests.RequestException:
            return Failure("no connection", may_pass=True)
        return self._choice(reply)

    def _with_key(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self.key:
            request.headers["Authorization"] = f"Bearer {self.key}"
            if "api-version=" in self._query:
                request.headers["api-key"] = self.key  # Azure's name for it.
        return request

    def _choice(self, reply: requests.Response) -> dict[str, Any] | Failure:
        """The completion in a reply. A status of 200 may bring an error or a proxy's page instead."""
        if reply.is_redirect:
            target = without_key(reply.headers["Location"].partition("?")[0], self.key)[:100]
            return Failure(f"it redirects to {target!r}, and no redirect is followed")
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            body = reply.json()
            choice = body["choices"][0]
            failed = body.get("error") or choice.get("error") or choice.get("finish_reason") == "error"
            if reply.ok and not failed:
                return choice | {"message": as_text_message(choice["message"]), "model": str(body.get("model") or "")}
        problem = f"status {reply.status_code}, {without_key(reply.text, self.key)[:100]!r}"
        may_pass = reply.ok or reply.status_code >= 500 or reply.status_code in (408, 409, 429)
        return Failure(problem, may_pass, _retry_after(reply))


def _retry_after(reply: requests.Response) -> float:
    header = reply.headers.get("Retry-After", "0")
    try:
        return float(header) if re.fullmatch(r"\d+\.\d+", header) else urllib3.Retry().parse_retry_after(header)
    except urllib3.exceptions.InvalidHeader:
        return 0
