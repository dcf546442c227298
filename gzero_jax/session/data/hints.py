"""The material of a run whose hints are the user's: a guide for every question, or each question's own passage."""

import dataclasses
from collections.abc import Iterator, Sequence

from gzero_jax.config import RolloutConfig
from gzero_jax.errors import UserError
from gzero_jax.io.documents import Document
from gzero_jax.io.files import as_path, read_text
from gzero_jax.io.progress import counted
from gzero_jax.method.material import Material, Source
from gzero_jax.method.proposals import DOCUMENT_SLOT, filled
from gzero_jax.method.questions import questions_for_guide, questions_for_sentence, with_examples, with_subject
from gzero_jax.policy import Tokens
from gzero_jax.session.data.rows import MOST_CHARACTERS_PER_TOKEN
from gzero_jax.text import thinking
from gzero_jax.text.chat import Chat
from gzero_jax.text.hints import with_guide, with_passage
from gzero_jax.text.passages import Passage, cut_into_passages, sentences
from gzero_jax.text.turns import Turn, Turns

_NO_QUESTION = (Turn("user", "?"),)


def read_guide(name: str) -> str:
    """The text of `--hint_file`, if one is named."""
    guide = read_text(as_path(name)).strip() if name else ""
    if name and (not guide or "\0" in guide):
        raise UserError(f"--hint_file: {name} holds no text. Write the guide into it, as plain text or Markdown.")
    return guide


def check_guide_fits(chat: Chat, guide: str, name: str, question_tokens: int) -> None:
    """Refuses a guide that leaves no room for a question of so many tokens."""
    context = chat.context_length
    is_huge = len(guide) > MOST_CHARACTERS_PER_TOKEN * context
    tokens = context if is_huge else len(chat.render(with_guide(_NO_QUESTION, guide, chat.system_prompt)))
    size = f"{len(guide):,} characters" if is_huge else f"{tokens:,} tokens"
    if tokens + question_tokens >= context:
        raise UserError(
            f"--hint_file: {name} has {size}, which leave no room for a question and its answer in the model's "
            f"context of {context:,} tokens. Shorten it, or take a model with a longer context."
        )
    if tokens + question_tokens > chat.max_prompt_tokens:
        raise UserError(
            f"--hint_file: {name} has {size}, which leave no room for a question within "
            f"--max_prompt_tokens={chat.max_prompt_tokens}. Raise the flag."
        )


def material_for_guide(chat: Chat, request: Turns, guide: str) -> Material:
    """The Proposer writes all of the questions."""
    requests = (with_examples(request, number) for number in range(questions_for_guide(guide)))
    sources = [Source(_proposer_prompt(chat, each, guide, "--hint_file"), hint=guide) for each in requests]
    return Material(sources, max(len(each.prompt) for each in sources), guide=guide)


def material_for_documents(
    chat: Chat, request: Turns, documents: Sequence[Document], config: RolloutConfig
) -> Material:
    """Every sentence gets questions, in proportion to its length."""

    def leaves_room(text: str) -> bool:
        with_question = len(chat.render(with_passage(_NO_QUESTION, text))) + config.challenger_max_tokens
        return with_question <= min(chat.prompt_limit, chat.context_length - config.solver_max_tokens)

    cut = [(row, each) for row, document in enumerate(documents) for each in cut_into_passages(document, leaves_room)]
    if not cut:
        raise UserError(f"--documents: {config.documents} has front matter, and no text.")
    sources = [source for row, passage in cut for source in _sources_for(chat, request, row, passage)]
    return Material(sources, max(len(each.prompt) for each in sources), passages=[passage for _, passage in cut])


def describe_hints(material: Material, num_questions: int) -> str:
    """What a round does with the guide or the passages."""
    count = num_questions or len(material.sources)
    if material.has_questions:
        return f"The guide is the hint for {counted(min(count, len(material.sources)), 'question')} of --questions."
    what = f"on {counted(len(material.passages), 'passage')}" if material.passages else "for the guide"
    return f"The Proposer writes {counted(count, 'question')} {what}."


def _sources_for(chat: Chat, request: Turns, row: int, passage: Passage) -> Iterator[Source]:
    for sentence in sentences(passage.text):
        prompt = _proposer_prompt(chat, request, with_subject(passage.title, sentence), passage.source)
        plain = Source(prompt, hint=passage.titled_text, row=row, passage=passage)
        # Without its passage, "When was it built?" needs a subject. But people do not always begin with one.
        both = plain, dataclasses.replace(plain, prompt_prefix=with_subject(passage.title, ""))
        yield from (both[number % 2] for number in range(questions_for_sentence(sentence)))


def _proposer_prompt(chat: Chat, request: Turns, text: str, origin: str) -> Tokens:
    prompt = chat.render_as_given(filled(request, DOCUMENT_SLOT, text), thinking.EMPTY if chat.can_think else None)
    if len(prompt) >= chat.context_length:
        raise UserError(
            f"{origin}: with the Proposer's request, it has {len(prompt):,} tokens, and the model's context is "
            f"{chat.context_length:,}. Shorten it, or take a model with a longer context."
        )
    return prompt
