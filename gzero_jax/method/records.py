"""The pool's entries and the pairs made from them. Their fields are the keys of the files that hold them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gzero_jax.config import FAMILIES
from gzero_jax.io.rows import Row
from gzero_jax.method.proposals import Proposal
from gzero_jax.method.task_families import family_of
from gzero_jax.policy import Tokens

PROMPT_PREFIX = "prompt_prefix"
"""The key of what a pair's prompt has before its question. A teacher that saw it would often just repeat it."""
_PER_TOKEN = ("_ids", "_chars", "_deltas")
_STOPPED = "a_assisted_longer_than"
_PLACEBO = "delta_mismatched"
_VERDICT = "kept_by_plugin"
_UNHINTED = ("a_hard", "rejected")
NO_DELTA = "has no unhinted answers or delta, which `learn` does not need. Run that again with --full_pool --redo."


@dataclass(frozen=True)
class PoolEntry:
    """A valid proposal with its answers and its δ.

    `a_assisted` is None until a hinted answer is sampled, and `delta` until an unhinted one is. Until then, `a_hard` is
    empty, and null in a file. Ids are None in pools that other programs made.
    """

    question: str
    hint: str
    a_hard: str
    a_assisted: str | None
    logp_q: float | None
    logp_qh: float | None
    delta: float | None
    a_hard_ids: Tokens | None = None
    a_assisted_ids: Tokens | None = None
    a_hard_token_chars: Sequence[int] | None = None
    """How many characters of `a_hard` each token spells."""
    a_hard_token_deltas: Sequence[float] | None = None
    """Each token's log p(a_t | q) − log p(a_t | q, h). Their mean is δ."""
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    a_assisted_longer_than: int | None = None
    """Where the hinted answer was stopped as too long for a pair: a count of characters that it had passed."""
    delta_mismatched: float | None = None
    """δ under another question's hint. Only a part of a pool has it."""
    kept_by_plugin: bool | None = None
    """The verdict of a plugin's `keep`, if it was asked. It is stored, so that reading a pool runs nobody's code."""

    @property
    def proposal(self) -> Proposal:
        return Proposal(self.question, self.hint)

    @property
    def family(self) -> str:
        """The entry's own label if that is one of ours, and otherwise the labeller's."""
        given = self.extra.get("family")
        return given if given in FAMILIES else family_of(self.question)

    def without_tokens(self) -> "PoolEntry":
        """The entry without what it has for each token, which takes ten times the memory of its texts."""
        absent: dict[str, Any] = {key: None for key in vars(self) if key.endswith(_PER_TOKEN)}
        return dataclasses.replace(self, **absent)

    @classmethod
    def keys(cls) -> list[str]:
        return [name for name in cls.__dataclass_fields__ if name != "extra"]

    @classmethod
    def from_row(cls, row: Row, needs_delta: bool = True) -> "PoolEntry":
        known, is_scored = cls.keys(), _is_scored(row, "a_hard")
        if needs_delta and not is_scored:
            raise row.error(f"this pool {NO_DELTA}")
        return cls(
            question=row.text("question"),
            hint=row.text("hint") if row.has("hint") else "",
            a_hard=row.text("a_hard") if is_scored else "",
            a_assisted=None if "a_assisted" in row.fields and not row.has("a_assisted") else row.text("a_assisted"),
            logp_q=row.number("logp_q") if row.has("logp_q") else None,
            logp_qh=row.number("logp_qh") if row.has("logp_qh") else None,
            delta=row.number("delta") if is_scored else None,
            a_hard_ids=row.token_ids("a_hard_ids") if row.has("a_hard_ids") else None,
            a_assisted_ids=row.token_ids("a_assisted_ids") if row.has("a_assisted_ids") else None,
            a_hard_token_chars=row.nested("a_hard_token_chars") if row.has("a_hard_token_chars") else None,
            a_hard_token_deltas=row.nested("a_hard_token_deltas") if row.has("a_hard_token_deltas") else None,
            extra={key: value for key, value in row.fields.items() if key not in known},
            a_assisted_longer_than=int(row.number(_STOPPED)) if row.has(_STOPPED) else None,
            delta_mismatched=row.number(_PLACEBO) if row.has(_PLACEBO) else None,
            kept_by_plugin=str(row.fields[_VERDICT]).lower() == "true" if row.has(_VERDICT) else None,
        )


class Pool(NamedTuple):
    """A round's entries, and the number of proposals, valid or not, that they came from."""

    entries: list[PoolEntry]
    proposals: int


@dataclass(frozen=True)
class Pair:
    """A preference pair. The hinted answer is the chosen one."""

    prompt: str
    chosen: str
    rejected: str
    delta: float | None
    chosen_ids: Tokens | None = None
    rejected_ids: Tokens | None = None
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_entry(cls, entry: PoolEntry) -> "Pair":
        return cls(
            prompt=f"{entry.extra.get(PROMPT_PREFIX) or ''}{entry.question}",
            chosen=entry.a_assisted or "",
            rejected=entry.a_hard,
            delta=entry.delta,
            chosen_ids=entry.a_assisted_ids,
            rejected_ids=entry.a_hard_ids,
            extra=entry.extra,
        )

    @classmethod
    def from_row(cls, row: Row) -> "Pair":
        """A row of a run's own `dpo_data.jsonl`."""
        chosen_ids, rejected_ids = (
            row.token_ids(key) if row.has(key) else None for key in ("chosen_ids", "rejected_ids")
        )
        extra = {key: value for key, value in row.fields.items() if key not in cls.__dataclass_fields__}
        rejected, delta = (row.text("rejected"), row.number("delta")) if _is_scored(row, "rejected") else ("", None)
        return cls(row.text("prompt"), row.text("chosen"), rejected, delta, chosen_ids, rejected_ids, extra)

    def swapped(self) -> "Pair":
        return dataclasses.replace(
            self, chosen=self.rejected, rejected=self.chosen, chosen_ids=self.rejected_ids, rejected_ids=self.chosen_ids
        )


def _is_scored(row: Row, unhinted: str) -> bool:
    return any(key not in row.fields or row.has(key) for key in (unhinted, "delta"))


def as_json(record: PoolEntry | Pair) -> dict[str, Any]:
    """A record's keys, then the user's own. What is not known of its tokens is left out."""
    optional = (*_PER_TOKEN, _STOPPED, _PLACEBO, _VERDICT)
    fields = {key: value for key, value in vars(record).items() if value is not None or not key.endswith(optional)}
    if record.delta is None:  # No trainer may take it for an empty answer.
        fields |= {key: None for key in _UNHINTED if key in fields}
    extra = fields.pop("extra")
    return fields | {key: value for key, value in extra.items() if key not in fields}
