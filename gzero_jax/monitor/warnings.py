"""Warnings from a round's metrics, and the diagnosis of a round without pairs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gzero_jax.method.trainer import Metrics
from gzero_jax.policy import StopRule, Tokens
from gzero_jax.runs.describe import FOR_VALID_PROPOSALS

_SHORTER = 0.75
_LONGER = 1.5
_LOWEST_ENTROPY = 0.6
_HIGHEST_ENTROPY = 1.5
_MORE_REPETITION = 0.15
_LARGEST_STEP = 0.2
_LEAST_DIVERSITY = 0.5
_MOST_OVERLAP = 0.6
_MOST_CUT_OFF = 0.5
_FEWER_ENDED = 0.3
_MORE_RECITED = 0.1

_ADVICE = {
    "too_long": "Lower --solver_max_tokens, or raise --chosen_max_chars.",
    "too_short": "If answers have shrunk, see configs/stable.flags and --dpo_lr. If not, lower the filter's floor.",
    "ratio": "The unhinted answers are far shorter than the hinted ones. See --chosen_rejected_ratio_max.",
    "repetition": "The Solver repeats itself. Start again with a lower --dpo_lr, or with configs/stable.flags.",
    "prompt_echo": "The Solver repeats the question. Check --renderer_name.",
    "role_marker": "The Solver writes a role's name. Check --renderer_name.",
    "more_repetitive": "The hinted answers repeat themselves more than the others. See --drop_more_repetitive.",
    "plugin": "The plugin's `keep` lets too little through.",
    "maths_cap": "Raise --max_maths_share.",
}


def solver_warnings(now: Metrics, last: Metrics, base: Metrics, floor: int) -> Iterator[str]:
    """Compares a round with the last and the base. `floor` is the length under which the filter drops an answer."""
    length = now["answer_chars"]
    before = last["answer_chars"]
    if drift := length_drift(now):
        yield f"the probes' {drift}."
    elif length**2 < floor * before and before >= floor:
        yield (
            f"the probes' answers went from {before:.0f} to {length:.0f} characters; at that pace they fall under "
            f"{floor} next."
        )
    if not _LOWEST_ENTROPY * base["entropy"] <= now["entropy"] <= _HIGHEST_ENTROPY * base["entropy"]:
        yield f"entropy has gone from {base['entropy']:.2f} to {now['entropy']:.2f} nats a token."
    yield from _repetition_warning(now, base)
    if now["kl_from_last"] > _LARGEST_STEP:
        yield f"this round alone moved the Solver by a KL of {now['kl_from_last']:.2f} nats a token."


def learning_warnings(now: Metrics, base: Metrics, is_guide: bool) -> Iterator[str]:
    """For a Solver that is taught a text. It is meant to move far, and a guide may well ask for another length."""
    if not is_guide and (drift := length_drift(now)):
        yield f"the probes' {drift}."
    yield from _repetition_warning(now, base)
    if now["ended"] < base["ended"] - _FEWER_ENDED:
        yield f"only {now['ended']:.0%} of the probes' answers finish, against {base['ended']:.0%} at the start."
    if now["recited"] > base["recited"] + _MORE_RECITED:
        yield f"{now['recited']:.0%} of the probes' answers recite the {'guide' if is_guide else 'documents'}."


def _repetition_warning(now: Metrics, base: Metrics) -> Iterator[str]:
    if rise := repetition_rise(now, base, _MORE_REPETITION):
        yield f"{rise}."


def repetition_rise(now: Metrics, base: Metrics, allowed: float) -> str:
    """How much answers repeat themselves, if that is over `allowed` more than the base's did."""
    if now["repetition"] > base["repetition"] + allowed:
        return f"{now['repetition']:.0%} of an answer is repetition, against {base['repetition']:.0%} at the start"
    return ""


def length_drift(now: Metrics) -> str:
    """How far answers are from the base's length, if that is far enough to be a collapse."""
    ratio = now["length_ratio"]
    if _SHORTER <= ratio <= _LONGER:
        return ""
    return f"answers have {'shrunk' if ratio < 1 else 'grown'} to {ratio:.0%} of their length at the start"


def proposer_warnings(now: Metrics) -> Iterator[str]:
    if now.get("diversity", 1) < _LEAST_DIVERSITY:
        yield f"only {now['diversity']:.0%} of the Proposer's questions are distinct."
    if now.get("overlap", 0) > _MOST_OVERLAP:
        yield f"its questions repeat those of earlier rounds, with a mean BLEU of {now['overlap']:.2f}."


def cut_off_warning(answers: Sequence[Tokens], stop_rule: StopRule) -> str:
    """A warning if most of the answers that DPO trains on never reached their stop."""
    cut_off = sum(not stop_rule(answer) for answer in answers)
    if cut_off <= _MOST_CUT_OFF * len(answers):
        return ""
    return (
        f"{cut_off} of the {len(answers)} training answers were cut off, so DPO compares unfinished texts. "
        "Sample them with a higher --solver_max_tokens."
    )


def diagnose(counts: Mapping[str, Any]) -> str:
    """Says why a round has no pairs and what to do, from the filter's counts."""
    if not counts["rows"]:
        return f"No proposal was valid. {FOR_VALID_PROPOSALS}"
    if not counts["in_window"]:
        return "No row lies inside the delta window. Widen it, or raise --num_questions."
    rule, dropped = max(counts["dropped"].items(), key=lambda each: each[1])
    return f"{rule} dropped {dropped} of the {counts['in_window']} rows in the window. {_ADVICE[rule]}"
