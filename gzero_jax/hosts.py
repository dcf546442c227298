"""The processes of one command. All run the same code on the same values, and so make the same calls here.

Each exchange also carries a host's wish to stop and its failure, so all of them leave at the same point.
"""

import contextlib
import json
import signal
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol, TypeVar

from gzero_jax.errors import UserError
from gzero_jax.progress import say

_T = TypeVar("_T")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A host runs at most three exchanges ahead of what it has collected, so nobody will read an older message.
_MESSAGES_KEPT = 8


class Mailbox(Protocol):
    def put(self, key: str, value: str) -> None: ...

    def wait_for(self, key: str) -> str: ...

    def discard(self, key: str) -> None: ...


class _OwnMailbox(dict[str, str]):
    put, wait_for, discard = dict.__setitem__, dict.__getitem__, dict.__delitem__


class Hosts:
    def __init__(self, index: int = 0, count: int = 1, mailbox: Mailbox | None = None) -> None:
        self.index, self.count = index, count
        self.stopping = False
        self._mailbox: Any = mailbox or _OwnMailbox()
        self._posted = 0

    @property
    def leads(self) -> bool:
        return self.index == 0

    def post(self, value: Any, failure: str = "") -> int:
        """Sends a JSON value to all hosts without waiting for them. Returns the ticket for `collect`."""
        ticket, self._posted = self._posted, self._posted + 1
        message = {"value": value, "stop": self.stopping, "failure": failure}
        self._mailbox.put(f"{ticket}/{self.index}", json.dumps(message))
        if ticket >= _MESSAGES_KEPT:
            self._mailbox.discard(f"{ticket - _MESSAGES_KEPT}/{self.index}")
        return ticket

    def collect(self, ticket: int) -> tuple[list[Any], bool]:
        """Every host's value, and whether any of them wants to stop."""
        messages = [json.loads(self._mailbox.wait_for(f"{ticket}/{host}")) for host in range(self.count)]
        for host, message in enumerate(messages):
            if message["failure"]:
                raise UserError(f"On host {host}: {message['failure']}")
        return [message["value"] for message in messages], any(message["stop"] for message in messages)

    def gather(self, value: Any = None) -> list[Any]:
        return self.collect(self.post(value))[0]

    def from_leader(self, read: Callable[[], _T]) -> _T:
        """What `read` gives on the first host. Others may see the clock or the storage otherwise."""
        return read() if self.count == 1 else self.gather(read() if self.leads else None)[0]

    def stop_if_asked(self) -> None:
        if self.collect(self.post(None))[1]:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Turns SIGTERM and Ctrl-C into a wish, which is granted where the work can be saved."""

        def ask_to_stop(number: int, _: FrameType | None) -> None:
            if self.stopping and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.stopping = True
            if number == signal.SIGINT:
                say("Saving. Press Ctrl-C again to stop at once.")

        previous = [signal.signal(number, ask_to_stop) for number in _SIGNALS]
        try:
            yield
        finally:
            for number, handler in zip(_SIGNALS, previous, strict=True):
                signal.signal(number, handler)
