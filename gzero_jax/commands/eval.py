"""`eval`: benchmarks for given responses, for a run's round, or for any model."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.evals.benchmarks.alpaca import is_judged
from gzero_jax.evals.evaluator import Evaluator, Grader
from gzero_jax.evals.loading import load_tasks, task_names
from gzero_jax.evals.responses import given_responses
from gzero_jax.evals.summary import Evaluation, describe_evaluation, summarise
from gzero_jax.evals.task import Task
from gzero_jax.flags.unread import note_unread
from gzero_jax.io.digest import digest
from gzero_jax.io.files import as_path
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.plugin import Plugin
from gzero_jax.policy import Request, Sample, sample_all
from gzero_jax.runs.collapse import choose_round
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.lock import lock_folder
from gzero_jax.runs.opening import RECORDED_FLAGS, existing_run, folder_at
from gzero_jax.runs.stages import EVAL, POOL, SOLVER
from gzero_jax.runs.summary import summarise_rounds
from gzero_jax.session.data.hints import read_guide
from gzero_jax.session.data.material import read_questions
from gzero_jax.session.evaluation import (
    load_and_encode_tasks,
    note_unused_graders,
    prepare_evaluators,
    prepare_judge,
    with_hints,
)
from gzero_jax.session.inference import resumable_solver
from gzero_jax.session.model import ModelSource, open_model
from gzero_jax.upgrade.inputs import questions_not_kept

_WHICH_MODEL = ("model_name", "adapter", "renderer_name", "system_prompt", "tag", "round")
_SAMPLING = ("eval_max_tokens", "aime_samples", "aime_temperature", "eval_cache")


def execute(config: Config, hosts: Hosts) -> Result:
    if config.io.responses:
        return _grade_responses(config, hosts)
    return _evaluate_run(config, hosts) if means_a_run(config, hosts) else _evaluate_model(config, hosts)


def means_a_run(config: Config, hosts: Hosts) -> bool:
    """Whether the flags mean a run. A named model wins over a run that merely lies under the default tag."""
    names_a_model = "model_name" in config.given or bool(config.model.adapter)
    names_a_run = "tag" in config.given
    # A flag file may name the model and the tag of a run that is yet to come.
    if config.io.round or "tag" in config.typed or (names_a_run and not names_a_model):
        return True
    return (names_a_run or not names_a_model) and bool(folder_at(config, hosts).manifest())


def _grade_responses(config: Config, hosts: Hosts) -> Result:
    note_unread(config, (*_WHICH_MODEL, *_SAMPLING), "--responses are given")
    names = task_names(config.eval, config.typed)
    if len(names) != 1:
        raise UserError("--responses are graded on one task. Name it in --eval_tasks.")
    plugin = Plugin.load(config.rollouts.plugin, config.functions, hosts)
    (task,) = load_tasks(names, config.eval, config.judge, plugin, _questions_in(config.rollouts.questions))
    note_unused_graders(config, plugin, [task])
    if task.benchmark.needs_base:
        raise UserError(f"A judge compares {task.name} with a base model, which --responses lack. Give a --plugin.")
    responses, unknown = given_responses(task, as_path(config.io.responses))
    is_judged_already = task.benchmark.needs_judge and all(is_judged(row) for rows in responses for row in rows)
    judge = prepare_judge(config, hosts) if task.benchmark.takes_a_judge and not is_judged_already else None
    folder = _output_folder(config, hosts, "responses") if judge or config.io.output else None
    with lock_folder(folder) if folder else contextlib.nullcontext():
        graded = Grader(judge, config.evaluation_seed).grade(task, responses, folder, unknown)
        evaluation = summarise({task.name: graded})
        if folder:
            (folder / "summary.json").write_json(evaluation.summary)
    return _result(config.io.responses, evaluation, folder)


def _evaluate_model(config: Config, hosts: Hosts) -> Result:
    """Where a task is judged against the base model, that is the model without its adapter."""
    plugin = Plugin.load(config.rollouts.plugin, config.functions, hosts)
    model = open_model(config)
    tasks = load_and_encode_tasks(model.config, model.chat, plugin, _questions_in(config.rollouts.questions))
    tasks = _with_hints(tasks, model)
    model = _with_a_dtype(model, hosts)
    evaluator = _evaluator(model, plugin, tasks)
    against_the_base = [task.name for task in evaluator.tasks if task.benchmark.needs_base]
    if against_the_base and not model.adapter:
        raise UserError(
            f"A judge compares {against_the_base[0]} with the base model, and this is only that. "
            "Name a run in --tag, or an --adapter; or define `grade` in a --plugin."
        )
    folder = _output_folder(config, hosts, digest(model.identity_as_computed)[:12])

    def evaluate(model: ModelSource, evaluator: Evaluator, folder: SharedPath, base: Evaluation | None) -> Evaluation:
        @contextlib.contextmanager
        def solver(requests: Sequence[Request]) -> Iterator[list[Sample]]:
            with resumable_solver(model, EVAL.title, config.eval.eval_max_tokens, _unfinished(folder, model)) as policy:
                yield sample_all(policy, requests)

        (folder / "summary.json").remove()  # It may be another model's, and nothing is to be added to it.
        return evaluator.evaluate(folder, solver, base)

    with lock_folder(folder):
        base = None
        if against_the_base or (model.adapter and any(task.prompted for task in tasks)):
            plain = dataclasses.replace(model, adapter=None)
            base = evaluate(plain, _evaluator(plain, plugin, tasks), folder / "base", None)
        return _result(model.pretrained.name, evaluate(model, evaluator, folder, base), folder)


def _evaluate_run(config: Config, hosts: Hosts) -> Result:
    run = existing_run(config, hosts)
    note_unread(config, RECORDED_FLAGS, "a run is evaluated with its own")
    chosen = choose_round(run, config.io.round)
    model = open_model(run.config, run)
    run.check_inputs(model.identity)
    plugin = Plugin.load(config.rollouts.plugin, config.functions, hosts)
    questions = [*_questions_of(run), *_questions_in(config.rollouts.questions)]
    tasks = load_and_encode_tasks(model.config, model.chat, plugin, questions)
    tasks = _with_hints(tasks, model, run)
    model = _with_a_dtype(model.with_dtype(run.dtype()), hosts)
    evaluator = _evaluator(model, plugin, tasks, [run])

    @contextlib.contextmanager
    def solver_of(number: int, requests: Sequence[Request]) -> Iterator[list[Sample]]:
        is_as_the_run = model.arithmetic == {"--dtype": run.dtype()}
        unfinished = run.stage(number, EVAL).unfinished if is_as_the_run else _unfinished(run.evaluation(number), model)
        with resumable_solver(
            model.after_round(run, number), EVAL.title, config.eval.eval_max_tokens, unfinished
        ) as policy:
            samples = sample_all(policy, requests)
            run.ledger.record(policy.ledger_entry(number, EVAL.name))
            yield samples

    with lock_folder(run.path):
        run.ledger.entries()  # Damage there must not show only after the sampling.
        run.add_inputs(model.identity)
        base = evaluator.evaluate(run.evaluation(0), functools.partial(solver_of, 0))
        solver = functools.partial(solver_of, chosen)
        evaluation = evaluator.evaluate(run.evaluation(chosen), solver, base, run.trained_prompts(chosen))
        for number in sorted({*run.rounds_with(SOLVER)} - {chosen}):
            evaluator.regrade(run.evaluation(number), base, run.trained_prompts(number))
        summarise_rounds(run)
    if config.io.output:
        SharedPath(as_path(config.io.output) / "summary.json", hosts).write_json(evaluation.summary)
    return _result(f"Round {chosen} of {run.path}", evaluation, run.evaluation(chosen))


def _with_hints(tasks: Sequence[Task], model: ModelSource, run: RunFolder | None = None) -> list[Task]:
    """A run that learned a guide or documents has them in its pool, so their files need not be here."""
    if run and (recorded := run.recorded_config().rollouts).gives_hints:
        hints = list(dict.fromkeys(entry.hint for entry in run.stream_pool(1)))
        guide, passages = ("".join(hints), []) if recorded.hint_file else ("", hints)
    else:
        guide, passages = read_guide(model.config.rollouts.hint_file), []
    return [with_hints(task, model.chat, guide, passages) for task in tasks]


def _with_a_dtype(model: ModelSource, hosts: Hosts) -> ModelSource:
    """The model with the dtype that `auto` means on these devices."""
    if model.arithmetic:
        return model
    from gzero_jax.engine.start import start_devices

    return model.with_dtype(start_devices(model.config.engine, hosts).auto_dtype)


def _unfinished(folder: SharedPath, model: ModelSource) -> SharedPath:
    return folder / "unfinished" / digest(model.identity_as_computed)[:12]


def _evaluator(model: ModelSource, plugin: Plugin, tasks: Sequence[Task], runs: Sequence[RunFolder] = ()) -> Evaluator:
    if not tasks:
        raise UserError("No task is left. Name some in --eval_tasks; alpaca needs --judge_url or --judge_model.")
    note_unused_graders(model.config, plugin, tasks)
    return prepare_evaluators(model, plugin.hosts, tasks, runs)[0]


def _questions_in(file_name: str) -> list[str]:
    return [each.text for each in read_questions(file_name)]


def _questions_of(run: RunFolder) -> list[str]:
    """Those that a run was given, in `--questions` or as the prompts of `dpo`'s pairs."""
    if run.questions_file.exists():
        return [row.text("prompt") for row in run.questions_file.read_rows()]
    recorded = run.recorded_config()
    pools = map(run.stream_pool, run.rounds_with(POOL) if recorded.rollouts.questions else [])
    return questions_not_kept(run.manifest()["inputs"]["command"], recorded.io.input, itertools.chain(*pools))


def _output_folder(config: Config, hosts: Hosts, name: str) -> SharedPath:
    path = as_path(config.io.output) if config.io.output else as_path(config.run.storage_path) / "evals" / name
    folder = SharedPath(path, hosts)
    (folder / "summary.json").check_writable()
    return folder


def _result(title: str, evaluation: Evaluation, folder: SharedPath | None) -> Result:
    kept = f"\nThe responses and verdicts are in {folder}" if folder else ""
    return Result(evaluation.summary, f"{title}\n{describe_evaluation(evaluation.summary)}{kept}")
