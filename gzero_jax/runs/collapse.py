"""Which rounds of a run collapsed, and so which round is its result.

In a collapse, the Solver's answers go empty, begin to loop, or turn to noise. A change in length, entropy or KL is none
by itself, since those also move in a Solver that learns what it is taught.
"""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gzero_jax.errors import UserError
from gzero_jax.io.progress import say
from gzero_jax.method.proposer.diversity import repeated_share
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import PAIRS, SOLVER
from gzero_jax.text.thinking import without_thinking

_EMPTY_SHARE_OF_FLOOR = 0.25
_LOOP_REPETITION = 0.3
# A loop without spaces has no 4-grams of words. It is cut off anywhere in its unit.
_ENDS_IN_A_LOOP = re.compile(r"(.{1,12})\1{11}.{0,12}$", re.DOTALL)
_Z_AT_1_PERCENT = 2.33
_POOL_ANSWERS = 32
_NOISE_ENTROPY_RATIO = 2.0
_NOISE_KL = 2.0


class RunResult(NamedTuple):
    round: int
    """The last sound round, or 0 if there is none."""
    collapse: str = ""
    """What a user has to know if a collapse decided that."""


def choose_round(run: RunFolder, number: int) -> int:
    """The round that `--round` means. 0 is the run's result: its last sound round."""
    finished = run.rounds_with(SOLVER)
    if not finished:
        raise UserError(f"The run in {run.path} has no finished round yet. Go on with it first.")
    if number:
        if number not in finished:
            raise UserError(f"--round={number}: the finished rounds are {', '.join(map(str, finished))}.")
        if collapse := collapses_in(run).get(number):
            say(run.labelled(f"Note: round {number} collapsed: {collapse}."))
        return number
    result, stopped = result_of(run), run.stop_record()
    if not result.round:
        rate = f"--{run.recorded_config().rounds.objective}_lr"
        raise UserError(f"{run.path}: {result.collapse} Train at a lower {rate}, or name one in --round.")
    if reason := result.collapse or (stopped or {}).get("reason"):
        say(run.labelled(f"Note: taking round {result.round}. {reason}"))
    elif run.watch_record(0) and not run.watch_record(result.round):
        say(run.labelled(f"Note: round {result.round} has not been probed for a collapse. Going on does that."))
    return result.round


def result_of(run: RunFolder) -> RunResult:
    finished, stopped = run.rounds_with(SOLVER), run.stop_record()
    collapses = collapses_in(run)
    candidates = [number for number in finished if not stopped or number <= stopped["result"]]
    sound = max((number for number in candidates if number not in collapses), default=0)
    first = min((number for number in collapses if number > sound), default=None)
    if first is None:
        return RunResult(sound)
    outcome = f"The last sound round is {sound}." if sound else "No round is sound."
    return RunResult(sound, f"Round {first} collapsed: {collapses[first]}. {outcome}")


def collapses_in(run: RunFolder) -> dict[int, str]:
    """What is wrong with each round that collapsed. Only its own answers can show that a later round has recovered."""
    found: dict[int, str] = {}
    for number in run.rounds_with(SOLVER):
        if answers := _answers_beside_the_bases(run, number):
            collapse = describe_collapse(*answers, (run.stage(number, PAIRS).record() or {}).get("floor", 0))
        else:
            collapse = f"it was trained on from round {number - 1}, and not probed" if number - 1 in found else ""
        figures = ((run.watch_record(each) or {}).get("figures", {}) for each in (number, 0))
        if collapse := collapse or describe_noise(*figures):
            found[number] = collapse
    return found


def _answers_beside_the_bases(run: RunFolder, number: int) -> tuple[list[str], list[str]] | None:
    """The answers to the probes. Without those, a Solver's unhinted answers in the next pool stand in."""
    now, base = ((run.watch_record(each) or {}).get("answers") for each in (number, 0))
    if not (now and base) and all(run.pool_file(each).exists() for each in (number + 1, 1)):
        now, base = (
            [
                entry.a_hard
                for entry in itertools.islice(run.stream_pool(each), _POOL_ANSWERS)
                if entry.delta is not None
            ]
            for each in (number + 1, 1)
        )
    return (now, base) if now and base else None


def describe_collapse(answers: Sequence[str], base_answers: Sequence[str], floor: int) -> str:
    """How a Solver's answers have collapsed, if they have. `floor` is the least length that the filter teaches."""
    both = [(_fault(now, floor), _fault(then, floor)) for now, then in zip(answers, base_answers, strict=False)]
    broke = [now for now, then in both if now and not then]
    mended = sum(bool(then and not now) for now, then in both)
    # Base models loop too, so it takes McNemar's test; or, where the probes are too few for that, over a third of them.
    excess = len(broke) - mended
    if excess <= min(_Z_AT_1_PERCENT * math.sqrt(len(broke) + mended), len(both) / 3):
        return ""
    return f"{len(broke)} of {len(both)} answers {' or '.join(sorted(set(broke), reverse=True))}"


def describe_noise(figures: Mapping[str, float], base: Mapping[str, float]) -> str:
    """A Solver that is far less sure of its own words, and can no longer predict the base's, has lost its language."""
    entropy, began = figures.get("entropy", 0), base.get("entropy", math.inf)
    if entropy <= _NOISE_ENTROPY_RATIO * began or figures.get("kl_from_base", 0) <= _NOISE_KL:
        return ""
    return f"its answers turned to noise, with an entropy of {entropy:.1f} nats a token against {began:.1f}"


def _fault(text: str, floor: int) -> str:
    answer = without_thinking(text)
    if repeated_share(text) > _LOOP_REPETITION or _ENDS_IN_A_LOOP.search(text[-160:]):
        return "began to loop"
    is_blank = answer is not None and not answer.strip(" \t\r\n.,:;!?-*#")
    return "went empty" if is_blank or len(text.strip()) < _EMPTY_SHARE_OF_FLOOR * floor else ""
