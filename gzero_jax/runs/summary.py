"""What a round did, as data and in words."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.files import exists, read_json, write_json
from gzero_jax.method.trends import FOR_VALID_PROPOSALS
from gzero_jax.progress import counted
from gzero_jax.runs.events import write_events
from gzero_jax.runs.folder import STAGE_GROUPS, RunFolder, Stage

_STEP_FIGURES = {
    "challenger/reward_mean": "reward {:.3f}",
    "challenger/valid_frac": "valid {:.0%}",
    "challenger/delta_mean_valid": "delta {:.3f}",
    "dpo_loss": "loss {:.4f}",
    "margin": "margin {:.4f}",
}
_WATCH_FIGURES = {
    "answer_chars": "answers of {:.0f} characters",
    "entropy": "entropy {:.2f}",
    "kl_from_base": "KL from the base {:.4f}",
    "kl_from_last": "from the last round {:.4f}",
    "repetition": "repetition {:.0%}",
    "diversity": "distinct questions {:.0%}",
    "overlap": "overlap {:.2f}",
}


def summarise_rounds(folder: RunFolder) -> list[dict[str, Any]]:
    """One entry per finished round, which is also written to `rounds_summary.json`."""
    rounds = folder.hosts.read(lambda: list(_finished_rounds(folder)))
    folder.hosts.write(_write_summary, folder, rounds)
    return rounds


def _write_summary(folder: RunFolder, rounds: list[dict[str, Any]]) -> None:
    path = folder.path / "rounds_summary.json"
    with contextlib.suppress(UserError):
        if read_json(path) == rounds:
            return
    if rounds or exists(path):
        base = {"eval": folder.evaluation_summary(0), "watch": (folder.watched(0) or {}).get("figures")}
        write_events(folder.path / "tensorboard", [base, *rounds])
    write_json(path, rounds)


def _finished_rounds(folder: RunFolder) -> Iterator[dict[str, Any]]:
    for number in itertools.takewhile(lambda number: folder.finished(Stage(number, "solver")), itertools.count(1)):
        summary: dict[str, Any] = {"round": number}
        for name in STAGE_GROUPS:
            if record := folder.finished(Stage(number, name)):
                summary[name] = {key: value for key, value in record.items() if key != "flags"}
        if watched := folder.watched(number):
            summary["watch"] = watched["figures"] | {"warnings": watched["warnings"]}
        if evaluation := folder.evaluation_summary(number):
            summary["eval"] = evaluation
        yield summary


def describe_step(metrics: Mapping[str, float]) -> str:
    return _spell(_STEP_FIGURES, metrics)


def describe_selection(counts: Mapping[str, Any]) -> str:
    dropped = ", ".join(f"{rule} {count}" for rule, count in counts["dropped"].items())
    pairs, rows = counted(counts["pairs"], "pair"), counted(counts["rows"], "row")
    text = f"{pairs} from the {counts['in_window']} of {rows} in the delta window"
    if counts["unanswered"]:
        text += f" ({counts['unanswered']} without a hinted answer)"
    return f"{text}; dropped: {dropped}"


def describe_round(summary: Mapping[str, Any]) -> str:
    lines = [f"Round {summary['round']}"]
    for stage in STAGE_GROUPS:
        if record := summary.get(stage):
            tokens = ", ".join(f"{count:,} {kind}" for kind, count in record["tokens"].items()) or "none"
            lines += [
                f"  {stage:<11}{_describe_stage(stage, record)}",
                f"{'':13}{record['seconds']:.0f} s; tokens: {tokens}",
            ]
    if families := summary.get("pairs", {}).get("families"):
        lines.append(f"  {'families':<11}{describe_families(families)}")
    if watch := summary.get("watch"):
        lines.append(f"  {'watch':<11}{_spell(_WATCH_FIGURES, watch)}")
        lines += [f"  WARNING    {warning}" for warning in watch["warnings"]]
    return "\n".join(lines)


def describe_families(families: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {each['rows']} (delta {each['delta_mean']:.3f})" for name, each in families.items())


def _spell(forms: Mapping[str, str], figures: Mapping[str, float]) -> str:
    return ", ".join(form.format(figures[name]) for name, form in forms.items() if name in figures)


def _describe_stage(stage: str, record: Mapping[str, Any]) -> str:
    if stage == "pairs":
        return describe_selection(record)
    if stage == "pool":
        valid = f"{record['valid']} of {record['proposals']} proposals valid"
        if not record["valid"]:
            return f"{valid}. {FOR_VALID_PROPOSALS}"
        return f"{valid}; delta mean {record['delta_mean']:.3f}, median {record['delta_median']:.3f}"
    if not record["steps"]:
        return "NOT TRAINED: no pair is left" if stage == "solver" else "not trained"
    if record["steps"] == 1:
        return f"1 step: {describe_step(record['last'])}"
    return f"{record['steps']} steps; first: {describe_step(record['first'])}; last: {describe_step(record['last'])}"
