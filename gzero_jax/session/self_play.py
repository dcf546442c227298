"""What `run` and `sweep` open: a training session, with the Proposer's prompt and the evaluator."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.io.digest import digest
from gzero_jax.io.hosts import Hosts
from gzero_jax.method.context import RoundContext
from gzero_jax.method.proposals import REQUEST_OF_0_4
from gzero_jax.policy import Tokens
from gzero_jax.runs.folder import RunFolder
from gzero_jax.session.inputs import load_request
from gzero_jax.session.limits import run_limits
from gzero_jax.session.model import open_model
from gzero_jax.session.training import TrainingSession, open_training
from gzero_jax.text.turns import Turns

if TYPE_CHECKING:
    from gzero_jax.evals.evaluator import Evaluator

_REQUEST = "request for the Proposer"


@dataclass(frozen=True)
class SelfPlaySession:
    training: TrainingSession
    proposer_prompt: Tokens
    evaluator: "Evaluator | None"

    def round_context(self, number: int) -> RoundContext:
        training = self.training
        return RoundContext(
            policy=training.runner.policy,
            chat=training.model.chat,
            config=training.folder.config,
            proposer_prompt=self.proposer_prompt,
            round=number,
            earlier_pool=training.folder.whole_pool,
        )


@contextlib.contextmanager
def open_self_play(config: Config, hosts: Hosts, rounds: int) -> Iterator[SelfPlaySession]:
    folder = RunFolder.for_training(config, hosts)
    turns = _request_for(folder)
    model = open_model(config, folder.pinned_commit(), trains=True)
    prompt = model.chat.render(turns)
    context_length = model.chat.context_length
    if len(prompt) >= context_length:
        raise UserError(
            f"The Proposer's request has {len(prompt)} tokens, and the model's context is {context_length}. "
            "Give a shorter --challenger_prompt_file."
        )
    plan = model.plan_execution(run_limits(config, context_length, len(prompt)), hosts)
    evaluator = None
    if config.eval.eval_tasks:
        from gzero_jax.session.evaluation import prepare_evaluator  # The graders are slow to import.

        evaluator = prepare_evaluator(model, hosts, model.weights)
    inputs = {"command": "run", _REQUEST: _digest_of(turns)}
    with open_training(model, folder, plan, inputs, rounds) as training:
        yield SelfPlaySession(training, prompt, evaluator)


def _request_for(folder: RunFolder) -> Turns:
    """The request for a proposal. A run that began with an earlier release's default goes on with that."""
    file_name = folder.config.proposals.challenger_prompt_file
    began_earlier = folder.recorded_inputs().get(_REQUEST) == _digest_of(REQUEST_OF_0_4)
    return REQUEST_OF_0_4 if began_earlier and not file_name else load_request(file_name)


def _digest_of(request: Turns) -> str:
    return digest([tuple(turn) for turn in request])
