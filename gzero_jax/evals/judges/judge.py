"""The interface of a judge, and the question that it is asked."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

_QUESTION = """\
Two assistants replied to the same request. {} Their order and their length are no reason to prefer either.

<request>
{}
</request>

<reply_A>
{}
</reply_A>

<reply_B>
{}
</reply_B>

Which reply is better? Answer with one letter, A or B, and nothing else."""
OVERALL = (
    "Decide which reply the person who wrote the request would rather get. "
    "Judge how correct, useful and clear each one is."
)


class Verdict(NamedTuple):
    first_wins: float | None
    """The chance that the first answer is the better one. None if the reply could not be read."""
    reply: str = ""


class Judge(Protocol):
    name: str
    reading: str
    """How its verdicts are read: as the `odds` of the two letters, or as the `letter` alone."""

    def decide(self, questions: Sequence[str]) -> Iterator[dict[int, Verdict]]:
        """Yields verdicts as they come, by the question's index. One that got no reply at all is left out."""


class Comparison(NamedTuple):
    """Two answers to a request, in the order in which the judge sees them."""

    request: str
    first: str
    second: str
    criterion: str = OVERALL

    @property
    def swapped(self) -> "Comparison":
        return self._replace(first=self.second, second=self.first)

    @property
    def question(self) -> str:
        return _QUESTION.format(self.criterion, self.request, self.first, self.second)
