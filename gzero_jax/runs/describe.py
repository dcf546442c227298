"""The records of stages, in words."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gzero_jax.io.progress import counted

FOR_VALID_PROPOSALS = "Raise --challenger_max_tokens, or try another --challenger_prompt_file."

_CONTROLS = {
    "mismatched_hint": "its chosen answers were written with another question's hint",
    "no_hint": "its chosen answers were written without a hint",
    "shuffled_labels": "its chosen and rejected answers were swapped at random",
}


class Metric(NamedTuple):
    name: str
    format: str


METRICS = {
    "challenger/reward_mean": Metric("reward", ".3f"),
    "challenger/valid_frac": Metric("valid proposals", ".0%"),
    "challenger/delta_mean_valid": Metric("delta", ".3f"),
    "dpo_loss": Metric("loss", ".4f"),
    "distill_loss": Metric("loss", ".4f"),
    "margin": Metric("margin", ".4f"),
    "answer_chars": Metric("answer length", ".0f"),
    "length_ratio": Metric("length against the base", ".0%"),
    "entropy": Metric("entropy", ".2f"),
    "kl_from_base": Metric("KL from the base", ".4f"),
    "kl_from_last": Metric("KL from the last round", ".4f"),
    "repetition": Metric("repetition", ".0%"),
    "ended": Metric("finished answers", ".0%"),
    "recited": Metric("reciting answers", ".0%"),
    "diversity": Metric("distinct questions", ".0%"),
    "overlap": Metric("overlap with earlier rounds", ".2f"),
}
"""What the terminal, the report and the manual call the metrics of a step and of the probes, by their stored keys."""


def describe_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {metrics[key]:{form}}" for key, (name, form) in METRICS.items() if key in metrics)


def describe_training(record: Mapping[str, Any], untrained: str = "not trained") -> str:
    if not record["steps"]:
        return untrained
    ends = f"; first: {describe_metrics(record['first'])}; last" if record["steps"] > 1 else ""
    text = f"{counted(record['steps'], 'step')}{ends}: {describe_metrics(record['last'])}"
    return f"{text}; NOT KEPT: {undone}" if (undone := why_undone(record)) else text


def why_undone(record: Mapping[str, Any]) -> str:
    """Why a round's training was undone, if it was."""
    return "; ".join(record.get("validation", {}).get("worse", ()))


def describe_placebo(placebo: Mapping[str, Any]) -> str:
    return (
        "on {rows} rows, delta is {delta:.3f} with their own hint and {delta_mismatched:.3f} with another's: "
        "{difference:+.3f} [{interval[0]:+.3f}, {interval[1]:+.3f}]"
    ).format_map(placebo)


def placebo_warning(pool: Mapping[str, Any]) -> str:
    """A warning if a pool's record does not show its hints to do more than any text would."""
    if "placebo" not in pool or pool["placebo"]["interval"][0] > 0:
        return ""
    return (
        "the hints are not seen to move the Solver more than another question's would, so delta may not measure them."
    )


def describe_control(control: str) -> str:
    return f"This is the control {control}, not G-Zero: {_CONTROLS[control]}."


def describe_pool(record: Mapping[str, Any]) -> str:
    valid = f"{record['valid']} of {record['proposals']} proposals valid"
    if not record["valid"]:
        return f"{valid}. {FOR_VALID_PROPOSALS}"
    if "delta_mean" not in record:
        return valid
    return f"{valid}; delta mean {record['delta_mean']:.3f}, median {record['delta_median']:.3f}"


def describe_selection(counts: Mapping[str, Any]) -> str:
    dropped = ", ".join(f"{rule} {count}" for rule, count in counts["dropped"].items())
    pairs = counted(counts["pairs"], "pair")
    rows = counted(counts["rows"], "row")
    if counts["window"] or not counts["rows"]:
        rows = f"the {counts['in_window']} of {rows} in the delta window"
    text = f"{pairs} from {rows}"
    if counts["unanswered"]:
        text += f" ({counts['unanswered']} without a hinted answer)"
    return f"{text}; dropped: {dropped}"


def describe_families(families: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {each['rows']}" + ("" if each["delta_mean"] is None else f" (delta {each['delta_mean']:.3f})")
        for name, each in families.items()
    )
