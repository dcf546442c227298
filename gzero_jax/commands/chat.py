"""`chat`: a conversation in the terminal."""

import contextlib
import dataclasses
import io
import shutil
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from gzero_jax.commands import Result
from gzero_jax.commands.sample import request_for, sampling_limits
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.io.columns import Columns
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress, say
from gzero_jax.io.rows import Row
from gzero_jax.policy import Policy, Request, Role, Tokens
from gzero_jax.session.data.rows import encode_prompt
from gzero_jax.session.inference import BASE_ROLE, load_policy
from gzero_jax.session.model import ModelSource, open_model_or_run
from gzero_jax.text.thinking import without_thinking
from gzero_jax.text.tokenizer import as_valid
from gzero_jax.text.turns import Turn, as_messages

_SPEAKERS = {Role.SOLVER: "trained", BASE_ROLE: "base"}


def execute(config: Config, hosts: Hosts) -> Result:
    model = open_model_or_run(config, hosts)
    if config.io.show_base and not model.adapter:
        raise UserError("--show_base needs a trained model: a run's folder in --model_name, or an --adapter.")
    policy = load_policy(model, hosts, sampling_limits(model, sequences=2), Progress(is_quiet=True))
    say("Type a message. /clear forgets the conversation, Ctrl-C cuts an answer short, and /exit or Ctrl-D ends.")
    # Each speaker has its own history, or the base model would copy the Solver's manner.
    histories: dict[Role, list[Turn]] = {role: [] for role in list(_SPEAKERS)[: 1 + config.io.show_base]}
    for number, message in enumerate(_messages()):
        if message == "/clear":
            histories = {role: [] for role in histories}
            continue
        if refusal := _why_unanswerable(model, message):
            say(refusal)
            continue
        try:
            prompts = {role: _prompt_for(model, [*turns, Turn("user", message)]) for role, turns in histories.items()}
            for role, answer in _stream_answers(model, policy, prompts, number).items():
                histories[role] += [Turn("user", message), Turn("assistant", answer)]
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            say("\nThat answer was cut short, and is forgotten.")
    return Result({"messages": as_messages(histories[Role.SOLVER])}, "")


def _messages() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # Else one bad byte would lose the lines around it too.
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` its line editing.)
    with contextlib.suppress(EOFError):
        while (message := input("\n> " * (is_typed and sys.stdout.isatty())).strip()) != "/exit":
            if message:
                yield message


def _why_unanswerable(model: ModelSource, message: str) -> str:
    if as_valid(message) != message:
        return f"That message was not sent: it is not {sys.stdin.encoding} text."
    try:
        encode_prompt(model.chat, Row({}, "That message was not sent"), [Turn("user", message)])
    except UserError as error:
        return str(error)
    return ""


def _prompt_for(model: ModelSource, turns: Sequence[Turn]) -> Tokens:
    """The prompt for as many of the latest turns as fit. The last one does."""
    first = 0
    while len(prompt := model.chat.render(turns[first:])) > model.chat.prompt_limit:
        first += 2
    if first:
        say(f"Note: the model no longer sees the first {first} turns, to stay within --max_prompt_tokens.")
    return prompt


def _stream_answers(model: ModelSource, policy: Policy, prompts: Mapping[Role, Tokens], number: int) -> dict[Role, str]:
    """Prints the answers as they come, and returns them as later turns are to see them."""
    config, chat = model.config, model.chat
    roles = list(prompts)
    stream = sys.stderr if config.io.json else sys.stdout
    columns = Columns([_SPEAKERS[role] for role in roles], shutil.get_terminal_size().columns, stream)

    def streamed(role: Role) -> Request:
        return dataclasses.replace(
            request_for(model, role, prompts[role], number),
            on_tokens=lambda so_far: columns.update(roles.index(role), chat.settled_text(so_far)),
        )

    answers, was_cut_off = {}, False
    for request, sample in policy.sample(deque(map(streamed, roles)), roles):
        text = chat.answer_text(sample.token_ids)
        columns.update(roles.index(request.role), text, has_ended=True)
        answers[request.role] = without_thinking(text, chat.opens_thinking) or ""
        was_cut_off |= sample.finish_reason == "length"
    if was_cut_off:
        say("Note: an answer was cut off. See --solver_max_tokens.")
    return answers
