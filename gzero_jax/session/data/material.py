"""Reading `--questions`, `--documents` and `--hint_file`, and putting each into the Proposer's request."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gzero_jax.config import RolloutConfig
from gzero_jax.errors import UserError
from gzero_jax.io.digest import digest, digest_of_list
from gzero_jax.io.documents import Document, read_documents
from gzero_jax.io.files import as_path
from gzero_jax.io.progress import counted
from gzero_jax.io.rows import Row, read_rows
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
from gzero_jax.method.questions import GUIDE_REQUEST, SENTENCE_REQUEST
from gzero_jax.policy import Tokens
from gzero_jax.runs.folder import RunFolder
from gzero_jax.session.data.hints import check_guide_fits, material_for_documents, material_for_guide, read_guide
from gzero_jax.session.data.rows import MOST_CHARACTERS_PER_TOKEN, encode_prompt, load_request
from gzero_jax.text.chat import Chat
from gzero_jax.text.conversations import PROMPT_KEYS, read_prompt
from gzero_jax.text.hints import with_guide
from gzero_jax.text.passages import Passage, cut_into_passages
from gzero_jax.text.turns import Turn, Turns, digest_of_turns
from gzero_jax.upgrade.inputs import as_a_table
from gzero_jax.upgrade.prompts import request_as_begun

_REQUEST = "request for the Proposer"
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


@dataclass(frozen=True)
class UserFiles:
    """What the flags give the Proposer to work from. Reading it needs no model."""

    config: RolloutConfig
    request: Turns
    questions: list[UserRow]
    documents: list[Document]
    guide: str = ""

    @classmethod
    def read(cls, config: RolloutConfig, run: RunFolder | None = None) -> "UserFiles":
        """For a `run`, they are read as it first read them."""
        request = request_as_begun(request_in(config), run.recorded_inputs().get(_REQUEST) if run else None)
        recorded = run.manifest().get("contents", {}) if run else {}
        questions = read_questions(config.questions, recorded.get("questions"))
        documents = _read_documents(config.documents, recorded.get("documents"))
        return cls(config, request, questions, documents, read_guide(config.hint_file))

    @property
    def inputs(self) -> dict[str, str]:
        """What a run records of the request."""
        return {_REQUEST: digest_of_turns(self.request)}

    def encode(self, chat: Chat) -> tuple[Material, list[UserRow]]:
        """The Proposer's prompts, and the questions or passages that they were made from."""
        if self.guide:
            return self._for_the_guide(chat), self.questions
        if self.config.documents_as_hints:
            material = material_for_documents(chat, self.request, self.documents, self.config)
            return material, [UserRow(n, each.source, each.titled_text) for n, each in enumerate(material.passages)]
        if self.documents:
            prompts = _GroundedPrompts(chat, self.request)
            if not (passages := list(_passages(self.documents, prompts.fits))):
                raise UserError(f"--documents: {self.config.documents} has front matter, and no text.")
            longest = prompts.longest(each.text for each in passages)
            return Material(_PassageSources(prompts, passages), longest), passages
        sources = [_question_source(chat, self.request, each) for each in self.questions]
        sources = sources or [Source(_proposer_prompt(chat, self.request, "--challenger_prompt_file"))]
        return Material(sources, max(len(source.prompt) for source in sources)), self.questions

    def _for_the_guide(self, chat: Chat) -> Material:
        name = self.config.hint_file
        check_guide_fits(chat, self.guide, name, 1 if self.questions else self.config.challenger_max_tokens)
        if not self.questions:
            return material_for_guide(chat, self.request, self.guide)
        if len({each.text for each in self.questions}) < 2:
            raise UserError("--questions has one question, which the self-test would take. Add more, or leave it out.")
        if hinted := next((each for each in self.questions if each.hint), None):
            raise UserError(f"{hinted.origin} has a hint, but {name} is the hint for every question. Leave one out.")
        for each in self.questions:  # Refuses one that is too long.
            encode_prompt(
                chat, Row({}, each.origin), with_guide([Turn("user", each.text)], self.guide, chat.system_prompt)
            )
        return Material([Source((), each.text, self.guide, each.number) for each in self.questions], guide=self.guide)


def read_questions(name: str, recorded_digest: str | None = None) -> list[UserRow]:
    """Those in the file of `--questions`, if one is named."""
    if not name:
        return []
    path = as_path(name)
    questions = as_a_table(path, _QUESTION_KEYS, _question, recorded_digest) or [
        _question(number, row) for number, row in enumerate(read_rows(path, _QUESTION_KEYS, prose="questions"))
    ]
    if not questions:
        raise UserError(f"--questions: {name} is empty: it has no rows and no text.")
    return questions


def content_digests(config: RolloutConfig, rows: Sequence[UserRow], guide: str) -> dict[str, str]:
    """What stands for the files among a stage's flags, so that they may move, but not change unnoticed."""
    contents = digest_of_list((each.text, each.hint) for each in rows)[:32]
    digests = {"questions": contents, "documents": contents, "hint_file": digest(guide)[:32]}
    return {name: each for name, each in digests.items() if getattr(config, name)}


def request_in(config: RolloutConfig) -> Turns:
    """The turns that ask for a proposal: those of `--challenger_prompt_file`, or else ours."""
    if config.challenger_prompt_file:
        return load_request(config.challenger_prompt_file)
    if config.gives_hints:
        return GUIDE_REQUEST if config.hint_file else SENTENCE_REQUEST
    return HINT_REQUEST if config.questions else GROUNDED_REQUEST if config.documents else DEFAULT_REQUEST


def describe_material(config: RolloutConfig, rows: Sequence[UserRow], wanted: int) -> str:
    """What a round does with the user's files, when its pool has `wanted` proposals."""
    count = len(rows)
    next_rows = f"Each round's pool takes the next {wanted:,} (--num_questions), in a shuffled order."
    if config.documents:
        use = next_rows if count > wanted else f"A pool's {counted(wanted, 'proposal')} take them in turn."
        return f"--documents has {counted(count, 'passage')}, from {counted(rows[-1].number + 1, 'document')}. {use}"
    use = next_rows if count > wanted else "Each round's pool takes each of them once."
    lacking = sum(not each.hint for each in rows)
    hints = f"The Proposer writes {counted(lacking, 'hint')}." if lacking else "All have a hint, so GRPO is left out."
    return f"--questions has {counted(count, 'row')}. {use} {hints}"


class _GroundedPrompts:
    """The Proposer's prompt for a text. No token is shorter than a byte, so most texts fit without being tokenised."""

    def __init__(self, chat: Chat, request: Turns) -> None:
        self._chat, self._request = chat, request
        self._slots = max(1, sum(turn.content.count(DOCUMENT_SLOT) for turn in request))
        self._around_text = len(chat.prompt("."))
        self._around_request = len(_proposer_prompt(chat, filled(request, DOCUMENT_SLOT, "."), "--documents"))

    def encode(self, text: str) -> Tokens:
        return self._chat.render_as_given(filled(self._request, DOCUMENT_SLOT, text))

    def fits(self, text: str) -> bool:
        """Whether the text alone is within `--max_prompt_tokens`, and its prompt within the model's context."""
        if len(text) > MOST_CHARACTERS_PER_TOKEN * self._chat.prompt_limit:
            return False
        context = self._chat.context_length
        fits_alone = self._around_text + _most_tokens(text) <= self._chat.prompt_limit or self._chat.fits(text)
        return fits_alone and (self._at_most(text) < context or len(self.encode(text)) < context)

    def longest(self, texts: Iterable[str]) -> int:
        return max(
            (len(self.encode(text)) for text in texts if self._at_most(text) > self._chat.prompt_limit), default=0
        )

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


def _read_documents(name: str, recorded_digest: str | None) -> list[Document]:
    if not name:
        return []
    path = as_path(name)
    documents = as_a_table(path, ["text"], lambda _, row: Document.from_row(row), recorded_digest)
    if not (documents := documents or read_documents(path)):
        raise UserError(f"--documents: {name} is empty: it has no rows and no text.")
    return documents


def _passages(documents: Sequence[Document], fits: Callable[[str], bool]) -> Iterator[UserRow]:
    """Each with its title. A row that fits is the user's own passage, and is taken as it is."""
    for number, document in enumerate(documents):
        if document.kind == "row" and fits(document.text):
            yield UserRow(number, document.source, document.text)
        else:
            for passage in cut_into_passages(document, fits):
                yield UserRow(number, passage.source, passage.titled_text, passage=passage)


def _question(number: int, row: Row) -> UserRow:
    *earlier, last = read_prompt(row, "question")
    if earlier:
        raise row.error("a question must be one message. Leave out its earlier turns, and see --system_prompt.")
    if not last.content.strip():
        raise row.error("the field 'question' is empty.")
    return UserRow(number, row.origin, last.content, row.text("hint").strip() if row.has("hint") else "")


def _question_source(chat: Chat, request: Turns, question: UserRow) -> Source:
    message = Turn("user", Proposal(question.text, question.hint).hinted_question)
    encode_prompt(chat, Row({}, question.origin), [message])  # Refuses a question that is too long.
    turns = filled(request, QUESTION_SLOT, question.text)
    prompt = () if question.hint else _proposer_prompt(chat, turns, question.origin)
    return Source(prompt, question.text, question.hint, question.number)


def _proposer_prompt(chat: Chat, turns: Turns, origin: str) -> Tokens:
    prompt = chat.render_as_given(turns)
    if len(prompt) >= chat.context_length:
        raise UserError(
            f"{origin}: the Proposer's request has {len(prompt)} tokens, and the model's context is "
            f"{chat.context_length}. Give a shorter one."
        )
    return prompt
