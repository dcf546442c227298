"""`run`: the rounds."""

from gzero_jax.commands import Result
from gzero_jax.commands.workbench import Workbench, digest
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.method.play import Table
from gzero_jax.method.proposals import load_request
from gzero_jax.method.round import play_round
from gzero_jax.policy import Limits
from gzero_jax.progress import say
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.summary import describe_round, summarise_rounds


def execute(config: Config) -> Result:
    folder = RunFolder.open(config)
    turns = load_request(config.proposals.challenger_prompt_file)
    bench = Workbench(config, folder)
    request = bench.chat.render(turns)
    if len(request) >= bench.chat.context:
        raise UserError(
            f"The Proposer's request has {len(request)} tokens, and the model's context is {bench.chat.context}. "
            "Give a shorter --challenger_prompt_file."
        )
    if config.eval.eval_tasks:
        say("Note: this version does not evaluate, so --eval_tasks has no effect.")

    inputs = {"command": "run", "request for the Proposer": digest([tuple(turn) for turn in turns])}
    policy, journal = bench.begin_run(folder, run_limits(config, len(request), bench.chat.context), inputs)
    for number in range(1, config.rounds.num_rounds + 1):
        journal.round = number
        play_round(policy, Table(policy, bench.chat, config, request, number), journal)
        rounds = summarise_rounds(folder)
        (say if config.printing.json else _print_now)(describe_round(rounds[number - 1]))
    return Result({"run_folder": str(folder.path), "rounds": rounds}, f"The run is in {folder.path}")


def run_limits(config: Config, request: int, context: int) -> Limits:
    proposal = min(request + config.proposals.challenger_max_tokens, context)
    answer = min(config.answers.solver_max_tokens, context)
    answered = min(config.model.max_prompt_tokens + answer, context)
    return Limits(sequence=max(proposal, answered), exchange=max(proposal, answered + answer))


def _print_now(text: str) -> None:
    print(text, flush=True)
