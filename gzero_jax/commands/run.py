"""`run`: the rounds."""

from collections.abc import Callable

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.evals.summary import describe_evaluation
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.method.round import run_round
from gzero_jax.monitor.monitor import Monitor
from gzero_jax.runs.summary import describe_round, summarise_rounds
from gzero_jax.session.self_play import open_self_play


def execute(config: Config, hosts: Hosts) -> Result:
    report: Callable[[str], None] = say if config.printing.json else _print_now
    with open_self_play(config, hosts, config.rounds.num_rounds) as session:
        folder = session.training.folder
        runner = session.training.runner
        model = session.training.model
        evaluator = session.evaluator
        base = evaluator.evaluate(folder.evaluation(0), runner.solver) if evaluator else None
        if base:
            report(f"Base model\n{describe_evaluation(base.summary)}")
        monitor = Monitor(folder, runner, model.chat, model.weights)

        def run_and_measure(number: int) -> str:
            run_round(session.round_context(number), runner)
            monitor.observe(number)
            report(describe_round(summarise_rounds(folder)[number - 1]))
            if evaluator:
                evaluation = evaluator.evaluate(folder.evaluation(number), runner.solver, base)
                report(describe_evaluation(evaluation.summary))
            return monitor.reason_to_stop(number)

        stopped = runner.run_rounds(config.rounds.num_rounds, run_and_measure)
        if stopped:
            report(f"Stopped. {stopped}")
        data = {"run_folder": str(folder.path), "rounds": summarise_rounds(folder)}
    return Result(data | ({"stopped": stopped} if stopped else {}), f"The run is in {folder.path}")


def _print_now(text: str) -> None:
    print(text, flush=True)
