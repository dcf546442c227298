"""Reading `--questions` and `--documents`, and putting each question or passage into the Proposer's request."""

import contextlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gzero_jax.config import Config, RolloutConfig
from gzero_jax.errors import UserError
from gzero_jax.io.digest import digest_of_list
from gzero_jax.io.documents import Document, read_documents
from gzero_jax.io.files import as_path, is_stream
from gzero_jax.io.progress import counted
from gzero_jax.io.rows import Row, read_rows, read_unchecked_rows
from gzero_jax.method.material import Material, Source
from gzero_jax.method.proposals import (
    DEFAULT_REQUEST,
    DOCUMENT_SLOT,
    GROUNDED_REQUEST,
    HINT_REQUEST,
    QUESTION_SLOT,
    Proposal,
    filled,
)
from gzero_jax.policy import Tokens
from gzero_jax.session.data.rows import MOST_CHARACTERS_PER_TOKEN, encode_prompt, load_request
from gzero_jax.session.model import ModelSource
from gzero_jax.text.conversations import PROMPT_KEYS, read_prompt
from gzero_jax.text.passages import Passage, cut_into_passages
from gzero_jax.text.turns import Turn, Turns

_QUESTION_KEYS = ("hint", *PROMPT_KEYS)
_TOKENS_AT_THE_SEAMS = 8
"""The most that a template's own tokens can grow by, where a text meets them."""


@dataclass(frozen=True, slots=True)
class UserRow:
    """A question or a passage."""

    number: int
    """The place of the question or the document, from 0."""
    origin: str
    text: str
    hint: str = ""
    passage: Passage | None = None


def read_user_files(config: RolloutConfig, recorded: Mapping[str, str] = {}) -> tuple[list[UserRow], list[Document]]:
    """The `--questions` and the `--documents`. It needs no model. `recorded` has a run's `content_digests`."""
    flag_name, name = ("questions", config.questions) if config.questions else ("documents", config.documents)
    if not name:
        return [], []
    path = as_path(name)
    if flag_name in recorded and (as_before := _as_a_table(config, path, recorded[flag_name])):
        return as_before
    questions = _questions(read_rows(path, _QUESTION_KEYS, prose="questions")) if config.questions else []
    documents = [] if config.questions else read_documents(path)
    if not (questions or documents):
        raise UserError(f"--{flag_name}: {name} is empty: it has no rows and no text.")
    return questions, documents


def cut_documents(model: ModelSource, request: Turns, documents: Sequence[Document]) -> list[UserRow]:
    """The passages, each with its title. A row that fits is the user's own passage, and is taken as it is."""
    if not documents:
        return []
    prompts, rows = _GroundedPrompts(model, request), []
    for number, document in enumerate(documents):
        if document.kind == "row" and prompts.fits(document.text):
            rows.append(UserRow(number, document.source, document.text))
        else:
            passages = cut_into_passages(document, prompts.fits)
            rows += (UserRow(number, each.source, each.titled_text, passage=each) for each in passages)
    if not rows:
        raise UserError(f"--documents: {model.config.rollouts.documents} has front matter, and no text.")
    return rows


def content_digests(config: RolloutConfig, rows: Sequence[UserRow]) -> dict[str, str]:
    """What stands for the files among a stage's flags, so that they may move, but not change unnoticed."""
    contents = _digest((each.text, each.hint) for each in rows)
    return {name: contents for name in ("questions", "documents") if getattr(config, name)}


def request_in(config: RolloutConfig) -> Turns:
    """The turns that ask for a proposal: those of `--challenger_prompt_file`, or else ours."""
    if config.challenger_prompt_file:
        return load_request(config.challenger_prompt_file)
    return HINT_REQUEST if config.questions else GROUNDED_REQUEST if config.documents else DEFAULT_REQUEST


def encode_material(model: ModelSource, request: Turns, rows: Sequence[UserRow]) -> Material:
    if model.config.rollouts.documents:
        prompts = _GroundedPrompts(model, request)
        return Material(_PassageSources(prompts, rows), prompts.longest(each.text for each in rows))
    sources = [_question_source(model, request, each) for each in rows]
    sources = sources or [Source(_proposer_prompt(model, request, "--challenger_prompt_file"))]
    return Material(sources, max(len(source.prompt) for source in sources))


def describe_material(config: Config, rows: Sequence[UserRow]) -> str:
    """What a round does with the user's files."""
    count, wanted = len(rows), config.pool.num_questions
    next_rows = f"Each round's pool takes the next {wanted:,} (--num_questions), in a shuffled order."
    if config.rollouts.documents:
        use = next_rows if count > wanted else f"A pool's {counted(wanted, 'proposal')} take them in turn."
        return f"--documents has {counted(count, 'passage')}, from {counted(rows[-1].number + 1, 'document')}. {use}"
    use = next_rows if count > wanted else "Each round's pool takes each of them once."
    lacking = sum(not each.hint for each in rows)
    hints = f"The Proposer writes {counted(lacking, 'hint')}." if lacking else "All have a hint, so GRPO is left out."
    return f"--questions has {counted(count, 'row')}. {use} {hints}"


class _GroundedPrompts:
    """The Proposer's prompt for a text. No token is shorter than a byte, so most texts fit without being tokenised."""

    def __init__(self, model: ModelSource, request: Turns) -> None:
        self._chat, self._request = model.chat, request
        self._limit = min(model.config.model.max_prompt_tokens, model.chat.context_length - 1)
        self._slots = max(1, sum(turn.content.count(DOCUMENT_SLOT) for turn in request))
        self._around_text = len(model.chat.prompt("."))
        self._around_request = len(_proposer_prompt(model, filled(request, DOCUMENT_SLOT, "."), "--documents"))

    def encode(self, text: str) -> Tokens:
        return self._chat.render_as_given(filled(self._request, DOCUMENT_SLOT, text))

    def fits(self, text: str) -> bool:
        """Whether the text alone is within `--max_prompt_tokens`, and its prompt within the model's context."""
        if len(text) > MOST_CHARACTERS_PER_TOKEN * self._limit:
            return False
        context = self._chat.context_length
        fits_alone = self._around_text + _most_tokens(text) <= self._limit or self._chat.fits(text, self._limit)
        return fits_alone and (self._at_most(text) < context or len(self.encode(text)) < context)

    def longest(self, texts: Iterable[str]) -> int:
        return max((len(self.encode(text)) for text in texts if self._at_most(text) > self._limit), default=0)

    def _at_most(self, text: str) -> int:
        return self._around_request + self._slots * _most_tokens(text)


@dataclass(frozen=True)
class _PassageSources(Sequence[Source]):
    """Tokenises a passage when it is taken, since a run may take few of a large folder's."""

    prompts: _GroundedPrompts
    rows: Sequence[UserRow]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        row = self.rows[index]
        return Source(self.prompts.encode(row.text), row=row.number, passage=row.passage)


def _most_tokens(text: str) -> int:
    spellings = (text, unicodedata.normalize("NFC", text))  # Qwen's tokenizer normalises, which can add bytes.
    return max(len(each.encode(errors="surrogatepass")) for each in spellings) + _TOKENS_AT_THE_SEAMS


def _as_a_table(config: RolloutConfig, path: Path, recorded: str) -> tuple[list[UserRow], list[Document]] | None:
    """The file's rows, if they are those that a run began with. 0.5.0 read every file as a table, even prose."""
    if is_stream(path):
        return None
    with contextlib.suppress(UserError):
        if config.questions:
            questions = _questions(read_unchecked_rows(path, _QUESTION_KEYS))
            return (questions, []) if _digest((each.text, each.hint) for each in questions) == recorded else None
        documents = list(map(Document.from_row, read_unchecked_rows(path, ["text"])))
        return ([], documents) if _digest((each.text, "") for each in documents) == recorded else None
    return None


def _digest(texts_and_hints: Iterable[tuple[str, str]]) -> str:
    return digest_of_list(texts_and_hints)[:32]


def _questions(rows: Iterable[Row]) -> list[UserRow]:
    questions = []
    for number, row in enumerate(rows):
        *earlier, last = read_prompt(row, "question")
        if earlier:
            raise row.error("a question must be one message. Leave out its earlier turns, and see --system_prompt.")
        if not last.content.strip():
            raise row.error("the field 'question' is empty.")
        questions.append(UserRow(number, row.origin, last.content, row.text("hint").strip() if row.has("hint") else ""))
    return questions


def _question_source(model: ModelSource, request: Turns, question: UserRow) -> Source:
    message = Turn("user", Proposal(question.text, question.hint).hinted_question)
    encode_prompt(model, Row({}, question.origin), [message])  # Refuses a question that is too long.
    turns = filled(request, QUESTION_SLOT, question.text)
    prompt = () if question.hint else _proposer_prompt(model, turns, question.origin)
    return Source(prompt, question.text, question.hint, question.number)


def _proposer_prompt(model: ModelSource, turns: Turns, origin: str) -> Tokens:
    prompt = model.chat.render_as_given(turns)
    if len(prompt) >= model.chat.context_length:
        raise UserError(
            f"{origin}: the Proposer's request has {len(prompt)} tokens, and the model's context is "
            f"{model.chat.context_length}. Give a shorter one."
        )
    return prompt
