"""The records that earlier releases wrote, in today's shape."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gzero_jax.config import LORA_TARGETS, Config
from gzero_jax.errors import UserError
from gzero_jax.io.progress import say

Stored = Mapping[str, Any]
_Replies = dict[str, dict[str, Any]]

_NEVER_RELEASED = ("0.1.0", "0.2.0", "0.3.0")
_FORMER_DEFAULTS = {
    "lora_targets": LORA_TARGETS,
    "dpo_max_steps": 50,
    "alpaca_judge_model": "Qwen/Qwen3-235B-A22B-Instruct-2507",
}
"""Each default that has changed since, as those releases had it."""
_NOT_IN_0_4 = {"drop_more_repetitive": False, "keep_if_no_worse": False}
"""The flags that `stable.flags` has gained since 0.4.0. A run of that release takes them only from the command line."""
_QUICKSTART_PROMPT = "You are terse. Reply with one short sentence, and no list."
_CHANGED_IN_QUICKSTART = ("system_prompt", "solver_max_tokens", "chosen_min_chars")
_EXPORTED = re.compile(
    r"(adapter_model|model(-\d{5}-of-\d{5})?)\.safetensors|model\.safetensors\.index\.json|README\.md"
    r"|(adapter_|generation_|tokenizer_)?config\.json|tokenizer\.(json|model)|chat_template\.jinja"
)


def upgrade_manifest(manifest: Stored, folder: object) -> dict[str, Any]:
    release = manifest.get("libraries", {}).get("gzero-jax")
    if release in _NEVER_RELEASED:
        raise UserError(
            f"The run in {folder} was made by gzero-jax {release}, whose folders are no longer read. "
            "Export it with 0.6.0, and give the export in --adapter, under another --tag."
        )
    former = _FORMER_DEFAULTS | (_NOT_IN_0_4 if release == "0.4.0" else {})
    return {"former_defaults": former, "contents": {}, "plugin": "", **manifest}


def upgrade_config(recorded: Config) -> Config:
    """A run's `config.flags`, which names every flag that its release had."""
    return recorded.with_flags(**defaults_in_force(recorded, _FORMER_DEFAULTS))


def defaults_in_force(config: Config, former: Stored) -> dict[str, Any]:
    """Those of a run's former defaults that the command does not set to something else."""
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in former.items()}
    named = (config.given - _NOT_IN_0_4.keys()) | config.typed
    return {name: value for name, value in values.items() if name not in named or config.flags(name)[name] == value}


def note_overridden(config: Config, in_force: Stored) -> None:
    """Says which lines of a flag file give way to a former default."""
    for name, value in in_force.items():
        if name in config.given and config.flags(name)[name] != value:
            say(f"Note: this run began before --{name} existed, so it takes that only from the command line.")


def as_its_quickstart_was(config: Config, recorded_config: Callable[[], Config]) -> Config:
    """A run that began before `quickstart.flags` had a system prompt keeps the values that came with that change."""
    if config.model.system_prompt != _QUICKSTART_PROMPT or "system_prompt" in config.typed or config.run.redo:
        return config
    recorded = recorded_config()
    kept = [] if recorded.model.system_prompt else [name for name in _CHANGED_IN_QUICKSTART if name not in config.typed]
    return config.with_flags(**recorded.flags(*kept)) if kept else config


FIRST_DEFAULTS = upgrade_config(Config())
"""A flag that a stage's record lacks did not exist yet, and so had this value."""


def dtype_of(manifest: Stored, recorded_config: Callable[[], Config]) -> str:
    """The dtype that a run's latest command computed in. 0.4.0 kept only the flag, which may be `auto`."""
    if not manifest:
        return "auto"
    return manifest["engine"]["dtype"] if "engine" in manifest else recorded_config().engine.dtype


def comparable_flags(saved: Mapping[str, str], manifest: Stored) -> dict[str, str]:
    """A stage's saved flags. An arm of a sweep is given its first pool, which 0.4.0 recorded as having no Phase 1."""
    is_an_arm = manifest["inputs"].get("command") == "sweep"
    return {name: value for name, value in saved.items() if not (is_an_arm and name == "run_phase1")}


def upgrade_work(record: Stored) -> dict[str, Any]:
    """An entry of the ledger, or a file of unfinished work. 0.4.0 counted no decode steps."""
    return {"decode_steps": None, **record}


def upgrade_position(position: Stored) -> dict[str, Any]:
    """A checkpoint's position. A run that 0.4.0 went on with may hold checkpoints from before these were kept."""
    return {"checksums": {}, "batches": [], **position}


def upgrade_watch_record(record: Stored) -> dict[str, Any]:
    """0.4.0 kept no notices, nor the texts of the probes, and its warnings did not say whose answers they meant."""
    warnings = [re.sub(r"^answers", "the probes' answers", text) for text in record["warnings"]]
    return {"notices": [], "prompts": [], **record, "warnings": warnings}


def exported_files(manifest: Stored, present: Iterable[str]) -> dict[str, str | None]:
    """An export's files with their digests. Before 0.6.0 its manifest had none, so the files are told by name."""
    files = manifest.get("files")
    return files if isinstance(files, dict) else dict.fromkeys(filter(_EXPORTED.fullmatch, present))


def began_under_its_limit(recorded: Config, max_prompt_tokens: int) -> bool:
    """Whether a run's `--keep_if_no_worse` had this limit all along. 0.5.0 let it drop some of its prompts."""
    return recorded.rounds.keep_if_no_worse and recorded.model.max_prompt_tokens == max_prompt_tokens


def former_identity(
    weights: Mapping[str, str], arithmetic: Mapping[str, str], run_dtype: str
) -> Mapping[str, str] | None:
    """What 0.5.0 keyed a run's responses by. It left out the `arithmetic`, so they count only in the run's own."""
    return weights if run_dtype in ("auto", *arithmetic.values()) else None


def validates_on_all_prompts(
    recorded_digest: str | None, prompts_digest: str, match: str, graded: Mapping[str, str], problems: Mapping[str, str]
) -> bool:
    """Whether a run goes on deciding by all of `--validation_tasks`, even those among its training questions.

    0.5.0 did, and recorded a digest of the prompts alone. That holds while each task's `problems`, with their answers,
    are those that the base was `graded` on.
    """
    return recorded_digest == prompts_digest and match == "auto" and graded.items() <= problems.items()


def upgrade_replies(replies: _Replies, judge: str, read_letter: Callable[[str], str | None]) -> _Replies:
    """The replies, with those that 0.4.0 kept for this judge under today's keys.

    It did not record the reading, which shows in the verdicts. It kept errors as empty replies, and misread some
    prose: those are left out, and so are asked again.
    """
    old = {key: row for key, row in replies.items() if "judge_reading" not in row and row.get("judge") == judge}
    reading = "odds" if any(row["first_wins"] not in (None, 0, 1) for row in old.values()) else "letter"
    current = {key: row for key, row in replies.items() if key not in old}
    for key, row in old.items():
        letter = read_letter(row["reply"])
        if row["first_wins"] is None:
            is_sound = bool(row["reply"]) and letter is None
        else:
            is_sound = row["first_wins"] not in (0, 1) or not row["reply"] or letter == "BA"[int(row["first_wins"])]
        if is_sound:
            current[f"{key}-{reading}"] = row | {"key": f"{key}-{reading}", "judge_reading": reading}
    return current
