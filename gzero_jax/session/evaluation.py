"""Setting up evaluation. The data, the prompts' lengths and the judge are checked before any weights are loaded."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.evals.benchmarks.final_answer import answer_fields
from gzero_jax.evals.evaluator import Evaluator, Grader
from gzero_jax.evals.judges.judge import Judge
from gzero_jax.evals.judges.local import LocalJudge
from gzero_jax.evals.kept import PROBLEMS, Resamples
from gzero_jax.evals.loading import benchmark_for, load_tasks, task_names
from gzero_jax.evals.response_cache import ResponseCache
from gzero_jax.evals.responses import ResponseSampler
from gzero_jax.evals.task import Problem, Task
from gzero_jax.flags.unread import note_unread
from gzero_jax.io.digest import digest
from gzero_jax.io.files import as_path
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress, say
from gzero_jax.method.material import Material
from gzero_jax.plugin import Plugin
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import VALIDATION
from gzero_jax.session.data.rows import encode_prompt
from gzero_jax.session.inference import load_policy
from gzero_jax.session.limits import limits_for
from gzero_jax.session.model import ModelSource, open_model
from gzero_jax.text.chat import Chat
from gzero_jax.text.hints import with_guide, with_passage
from gzero_jax.text.overlap import seen_among, user_text
from gzero_jax.text.retrieval import Index
from gzero_jax.text.turns import Turn
from gzero_jax.upgrade.records import former_identity, validates_on_all_prompts


class RunTests(NamedTuple):
    evaluators: Sequence[Evaluator]
    """One for each run, unless there is no task."""
    validation: Evaluator | None
    contents: Mapping[str, str]
    """What stands for `--validation_tasks` among a stage's flags."""


def prepare_run_tests(
    model: ModelSource,
    plugin: Plugin,
    runs: Sequence[RunFolder],
    dtype: str,
    questions: Sequence[str],
    material: Material,
) -> RunTests:
    """`--eval_tasks` and `--validation_tasks`, for runs that compute in `dtype` and train on the user's `questions`."""
    config, hosts = model.config, plugin.hosts
    tests, held_out = load_tests_and_validation(model, plugin, questions)
    passages = [each.titled_text for each in material.passages]
    tests = [with_hints(task, model.chat, material.guide, passages) for task in tests]
    note_unused_graders(config, plugin, [*tests, *held_out])
    evaluators = prepare_evaluators(model.with_dtype(dtype), hosts, tests, runs) if tests else []
    if not held_out:
        return RunTests(evaluators, None, {})
    # An earlier Solver cannot be sampled again in the midst of DPO, so these responses outlast a change of dtype.
    sampler = ResponseSampler(held_out, model.chat, 0, model.weights)
    validation = Evaluator(held_out, sampler, Grader(_judge_for(config, hosts, held_out), 0))

    asked = [(task.name, [each.turns for each in task.problems], tuple(task.sampling)) for task in held_out]
    prompts, match = digest(asked)[:32], config.eval.eval_match
    problems = {task.name: validation.test_of(task)[PROBLEMS] for task in held_out}
    graded = {name: test[PROBLEMS] for name, test in Resamples.read(runs[0].round(0) / VALIDATION.name).tests.items()}
    recorded = runs[0].manifest().get("contents", {}).get("validation_tasks")
    if validates_on_all_prompts(recorded, prompts, match, graded, problems):
        whole = [dataclasses.replace(task, seen=frozenset()) for task in held_out]
        return RunTests(evaluators, dataclasses.replace(validation, tasks=whole), {"validation_tasks": prompts})
    check_held_out(held_out)
    return RunTests(evaluators, validation, {"validation_tasks": digest((prompts, problems, match))[:32]})


def check_held_out(tasks: Sequence[Task]) -> None:
    for task in tasks:
        if len(task.seen) == len(task.problems):
            raise UserError(f"--validation_tasks: all prompts of {task.name} are in --questions. Hold some out.")


def prepare_evaluators(
    model: ModelSource, hosts: Hosts, tasks: Sequence[Task], runs: Sequence[RunFolder] = ()
) -> list[Evaluator]:
    """An evaluator for each run, or one for a model outside any. The model's dtype has to be decided."""
    config = model.config
    judge, cache = _judge_for(config, hosts, tasks), _response_cache(model, hosts, is_a_run=bool(runs))

    def evaluator(seed: int, identity: Mapping[str, str], alias: Mapping[str, str] | None = None) -> Evaluator:
        return Evaluator(tasks, ResponseSampler(tasks, model.chat, seed, identity, cache, alias), Grader(judge, seed))

    if not runs:
        return [evaluator(config.evaluation_seed, model.identity_as_computed)]
    weights, arithmetic = model.weights, model.arithmetic
    return [
        evaluator(run.config.evaluation_seed, weights | arithmetic, former_identity(weights, arithmetic, run.dtype()))
        for run in runs
    ]


def _response_cache(model: ModelSource, hosts: Hosts, is_a_run: bool) -> ResponseCache | None:
    config, identity = model.config, model.identity_as_computed
    if config.eval.named_cache:
        return ResponseCache.open(config.eval.named_cache, identity, hosts)
    # Another run's batches may have rounded a near-tie otherwise, so a deterministic one samples its own.
    if config.eval.eval_cache and is_a_run and not config.run.deterministic:
        with contextlib.suppress(UserError):  # A run needs to write only in its own folder.
            return ResponseCache.open(str(as_path(config.run.storage_path) / ".evaluations"), identity, hosts)
    return None


def _judge_for(config: Config, hosts: Hosts, tasks: Sequence[Task]) -> Judge | None:
    return prepare_judge(config, hosts) if any(task.benchmark.takes_a_judge for task in tasks) else None


def load_and_encode_tasks(config: Config, chat: Chat, plugin: Plugin, questions: Sequence[str] = ()) -> list[Task]:
    """The tasks of `--eval_tasks` that can be graded. Prompts among the training `questions` stand apart."""
    names = []
    for name in task_names(config.eval, config.typed):
        benchmark = benchmark_for(name)
        if benchmark.needs_judge and not config.judge.is_set:
            say(f"Note: {benchmark.title} is left out, because neither --judge_url nor --judge_model is set.")
        else:
            names.append(name)
    tasks = [_encoded(task, chat) for task in load_tasks(names, config.eval, config.judge, plugin, questions)]
    prompts = {task.name: [each.token_ids for each in task.problems] for task in tasks}
    plugin.hosts.check_same({"their evaluation data": digest(prompts)})
    return tasks


def _encoded(task: Task, chat: Chat) -> Task:
    problems = [
        each._replace(token_ids=encode_prompt(chat, each.row, task.turns(each, chat.system_prompt)))
        for each in task.problems
    ]
    return dataclasses.replace(task, problems=problems)


def with_hints(task: Task, chat: Chat, guide: str = "", passages: Sequence[str] = ()) -> Task:
    """A user's own test, with the prompts of the prompted base. They are laid out as the teacher's are.

    A problem's hint is the guide; or else its row's `hint`; or else the one of the passages that matches it best.
    """
    if task.benchmark.source or not (guide or passages or any(each.row.has("hint") for each in task.problems)):
        return task
    index = Index(passages)

    def hinted(problem: Problem) -> Problem:
        turns: Sequence[Turn] = problem.turns
        hint = guide or (problem.row.text("hint").strip() if problem.row.has("hint") else "")
        if passages:
            turns = with_passage(
                turns, hint or index.best_match(" ".join([problem.prompt, *answer_fields(problem.row)]))
            )
        elif hint:
            turns = with_guide(turns, hint, chat.system_prompt)
        return problem._replace(token_ids=encode_prompt(chat, problem.row, turns))

    try:
        return dataclasses.replace(task, prompted=list(map(hinted, task.problems)))
    except UserError as error:  # The test itself is sound.
        say(f"Note: {task.name} is not scored with its hints in the prompt. {error}")
        return task


def load_tests_and_validation(
    model: ModelSource, plugin: Plugin, questions: Sequence[str] = ()
) -> tuple[list[Task], list[Task]]:
    """A run's `--eval_tasks` and `--validation_tasks`. It refuses prompts that are in both."""
    config = model.config
    to_validate = config.with_flags(eval_tasks=config.rounds.validation_tasks, eval_data="", eval_limit=0)
    tests, validation = (load_and_encode_tasks(each, model.chat, plugin, questions) for each in (config, to_validate))
    held_out = [user_text(problem.turns) for task in validation for problem in task.problems]
    for task in tests:
        if shared := seen_among((user_text(problem.turns) for problem in task.problems), held_out):
            raise UserError(
                f"--validation_tasks share {len(shared)} prompts with the test {task.name}, such as "
                f"{shared[0][:60]!r}. Choosing rounds on them would flatter it. Take them out of one file."
            )
    return tests, validation


def note_unused_graders(config: Config, plugin: Plugin, tasks: Sequence[Task]) -> None:
    if plugin.grade and all(task.benchmark.graded_by != plugin.grader_digest for task in tasks):
        say("Note: the plugin's `grade` is not used, because --eval_tasks has no file of prompts without answers.")
    if not any(task.benchmark.may_ask_a_judge for task in tasks):
        note_unread(config, ["eval_match"], "it is for your own tests with answers")
    if not any(task.benchmark.takes_a_judge for task in tasks):
        note_unread(config, ("judge_url", "judge_model"), "no task is left for a judge")
    if not any(task.benchmark.needs_base for task in tasks) and any(not task.benchmark.source for task in tasks):
        note_unread(config, ["judge_rubric"], "your own tests have answers or a grader")


def prepare_judge(config: Config, hosts: Hosts) -> Judge | None:
    if config.judge.judge_url:
        from gzero_jax.evals.judges.endpoint import EndpointJudge  # Its HTTP client is slow to import.

        judge = EndpointJudge(config.judge, hosts, Progress())
        judge.check()
        return judge
    if not config.judge.judge_model:
        return None
    only_for_the_solver = {
        "adapter": "",
        "renderer_name": "auto",
        "system_prompt": "",
        "quantize": "none",
        "cache_tokens": 0,
        "profile": False,
    }
    try:
        model = open_model(config.with_flags(model_name=config.judge.judge_model, **only_for_the_solver))
        model.pretrained.tensors  # noqa: B018  (downloads and checks the weights)
    except UserError as error:
        raise type(error)(f"--judge_model: {str(error).removeprefix('--model_name: ')}") from None
    # A hub commit names a judge by itself. The prompt of one that can think ends with an empty thinking block.
    details = [*model.pretrained.digests.values(), *["without thinking"] * model.chat.can_think]
    name = model.pretrained.revision + (f"-{digest(details)[:12]}" if details else "")
    return LocalJudge(name, model.chat, lambda groups: load_policy(model, hosts, limits_for(groups)))
