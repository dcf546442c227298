"""The records of stages, in words."""

from collections.abc import Mapping
from typing import Any

from gzero_jax.io.progress import counted

FOR_VALID_PROPOSALS = "Raise --challenger_max_tokens, or try another --challenger_prompt_file."

_STEP_FORMATS = {
    "challenger/reward_mean": "reward {:.3f}",
    "challenger/valid_frac": "valid {:.0%}",
    "challenger/delta_mean_valid": "delta {:.3f}",
    "dpo_loss": "loss {:.4f}",
    "margin": "margin {:.4f}",
}


def describe_metrics(formats: Mapping[str, str], metrics: Mapping[str, float]) -> str:
    return ", ".join(form.format(metrics[name]) for name, form in formats.items() if name in metrics)


def describe_step(metrics: Mapping[str, float]) -> str:
    return describe_metrics(_STEP_FORMATS, metrics)


def describe_training(record: Mapping[str, Any], untrained: str = "not trained") -> str:
    if not record["steps"]:
        return untrained
    if record["steps"] == 1:
        return f"1 step: {describe_step(record['last'])}"
    return f"{record['steps']} steps; first: {describe_step(record['first'])}; last: {describe_step(record['last'])}"


def describe_pool(record: Mapping[str, Any]) -> str:
    valid = f"{record['valid']} of {record['proposals']} proposals valid"
    if not record["valid"]:
        return f"{valid}. {FOR_VALID_PROPOSALS}"
    return f"{valid}; delta mean {record['delta_mean']:.3f}, median {record['delta_median']:.3f}"


def describe_selection(counts: Mapping[str, Any]) -> str:
    dropped = ", ".join(f"{rule} {count}" for rule, count in counts["dropped"].items())
    pairs = counted(counts["pairs"], "pair")
    text = f"{pairs} from the {counts['in_window']} of {counted(counts['rows'], 'row')} in the delta window"
    if counts["unanswered"]:
        text += f" ({counts['unanswered']} without a hinted answer)"
    return f"{text}; dropped: {dropped}"


def describe_families(families: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {each['rows']} (delta {each['delta_mean']:.3f})" for name, each in families.items())
