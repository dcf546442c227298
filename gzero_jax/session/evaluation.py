"""Setting up evaluation. The data, the prompts' lengths and the judge are checked before any weights are loaded."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.evals.evaluator import Evaluator, Grader
from gzero_jax.evals.judges.judge import Judge
from gzero_jax.evals.judges.local import LocalJudge
from gzero_jax.evals.kept import PROBLEMS, Resamples
from gzero_jax.evals.loading import benchmark_for, load_tasks, task_names
from gzero_jax.evals.response_cache import ResponseCache
from gzero_jax.evals.responses import ResponseSampler
from gzero_jax.evals.task import Task
from gzero_jax.flags.unread import note_unread
from gzero_jax.io.digest import digest
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress, say
from gzero_jax.plugin import Plugin
from gzero_jax.policy import Tokens
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import VALIDATION
from gzero_jax.session.data.rows import encode_prompt
from gzero_jax.session.inference import load_policy
from gzero_jax.session.limits import limits_for
from gzero_jax.session.model import ModelSource, open_model
from gzero_jax.text.overlap import seen_among, user_text


class EncodedTasks(NamedTuple):
    tasks: list[Task]
    prompts: dict[str, list[Tokens]]
    """By the task's name."""


class RunTests(NamedTuple):
    evaluators: Sequence[Evaluator]
    """One for each run, unless there is no task."""
    validation: Evaluator | None
    contents: Mapping[str, str]
    """What stands for `--validation_tasks` among a stage's flags."""


def prepare_run_tests(
    model: ModelSource, plugin: Plugin, runs: Sequence[RunFolder], dtype: str, questions: Sequence[str]
) -> RunTests:
    """`--eval_tasks` and `--validation_tasks`, for runs that compute in `dtype` and train on the user's `questions`."""
    hosts = plugin.hosts
    tests, held_out = load_tests_and_validation(model, plugin, questions)
    note_unused_graders(model.config, plugin, [*tests.tasks, *held_out.tasks])
    evaluators = prepare_evaluators(with_dtype(model, dtype), hosts, tests, runs)
    if not held_out.tasks:
        return RunTests(evaluators, None, {})
    # An earlier Solver cannot be sampled again in the midst of DPO, so these responses outlast a change of dtype.
    sampler = ResponseSampler(held_out.tasks, held_out.prompts, model.chat, 0, model.weights, {})
    validation = Evaluator(held_out.tasks, sampler, Grader(_judge_for(model.config, hosts, held_out), 0))
    former, now = _validation_digests(validation, runs[0])
    if now == former:  # The run goes on deciding by all of the prompts, as it began.
        validation = dataclasses.replace(
            validation, tasks=[dataclasses.replace(task, seen=frozenset()) for task in validation.tasks]
        )
    check_held_out(validation.tasks)
    return RunTests(evaluators, validation, {"validation_tasks": now})


def check_held_out(tasks: Sequence[Task]) -> None:
    for task in tasks:
        if len(task.seen) == len(task.problems):
            raise UserError(f"--validation_tasks: all prompts of {task.name} are in --questions. Hold some out.")


def _validation_digests(evaluator: Evaluator, run: RunFolder) -> tuple[str, str]:
    """The digest of the prompts alone, which 0.5.0 took, and one with their answers and the rule that compares those.

    A run of 0.5.0 keeps the first, while the answers are those that their base was graded by.
    """
    tasks, match = evaluator.tasks, run.config.eval.eval_match
    former = digest([(task.name, [each.turns for each in task.problems], tuple(task.sampling)) for task in tasks])[:32]
    problems = {task.name: evaluator.test_of(task)[PROBLEMS] for task in tasks}
    graded = Resamples.read(run.round(0) / VALIDATION.name).tests
    is_unchanged = match == "auto" and all(test[PROBLEMS] == problems.get(name) for name, test in graded.items())
    if run.manifest().get("contents", {}).get("validation_tasks") == former and is_unchanged:
        return former, former
    return former, digest((former, problems, match))[:32]


def with_dtype(model: ModelSource, dtype: str) -> ModelSource:
    """The model with the dtype that it will compute in, where `--dtype` left that open."""
    engine = model.config.engine
    if engine.dtype != "auto" or engine.backend == "numpy":
        return model
    return dataclasses.replace(model, config=model.config.with_flags(dtype=dtype))


def prepare_evaluators(
    model: ModelSource, hosts: Hosts, encoded: EncodedTasks, runs: Sequence[RunFolder] = ()
) -> list[Evaluator]:
    """An evaluator for each run, or one for a model outside any; unless there is no task. See `with_dtype`."""
    config, (tasks, prompts) = model.config, encoded
    if not tasks:
        return []
    judge, cache_name = _judge_for(config, hosts, encoded), config.eval.eval_cache
    cache = ResponseCache.open(cache_name, model.identity_as_computed, hosts) if cache_name else None
    arithmetic = {name: value for name, value in model.identity_as_computed.items() if name not in model.identity}

    def evaluator(seed: int, weights: Mapping[str, str], takes_former_keys: bool) -> Evaluator:
        sampler = ResponseSampler(tasks, prompts, model.chat, seed, weights, arithmetic, cache, takes_former_keys)
        return Evaluator(tasks, sampler, Grader(judge, seed))

    if not runs:
        return [evaluator(config.evaluation_seed, model.identity, False)]
    return [
        evaluator(run.config.evaluation_seed, model.weights, dtype_of(run) in ("auto", *arithmetic.values()))
        for run in runs
    ]


def dtype_of(run: RunFolder) -> str:
    """The dtype that the run's latest command computed in. 0.4.0 kept only the flag, which may be `auto`."""
    if manifest := run.manifest():
        return manifest.get("engine", {}).get("dtype") or run.recorded_config().engine.dtype
    return "auto"


def _judge_for(config: Config, hosts: Hosts, encoded: EncodedTasks) -> Judge | None:
    return prepare_judge(config, hosts) if any(task.benchmark.takes_a_judge for task in encoded.tasks) else None


def load_and_encode_tasks(model: ModelSource, plugin: Plugin, questions: Sequence[str] = ()) -> EncodedTasks:
    """The tasks of `--eval_tasks` that can be graded. Prompts among the training `questions` stand apart."""
    config, system_prompt = model.config, model.chat.system_prompt
    names = []
    for name in task_names(config):
        benchmark = benchmark_for(name)
        if benchmark.needs_judge and not config.judge.is_set:
            say(f"Note: {benchmark.title} is left out, because neither --judge_url nor --judge_model is set.")
        else:
            names.append(name)
    tasks = load_tasks(names, config, plugin, questions)
    prompts = {
        task.name: [encode_prompt(model, each.row, task.turns(each, system_prompt)) for each in task.problems]
        for task in tasks
    }
    plugin.hosts.check_same({"their evaluation data": digest(prompts)})
    return EncodedTasks(tasks, prompts)


def _for_validation(model: ModelSource) -> ModelSource:
    """The model, with the flags that evaluate it on `--validation_tasks`."""
    tasks = model.config.rounds.validation_tasks
    config = model.config.with_flags(eval_tasks=tasks, eval_data="", eval_limit=0, eval_cache="")
    return dataclasses.replace(model, config=config)


def load_tests_and_validation(
    model: ModelSource, plugin: Plugin, questions: Sequence[str] = ()
) -> tuple[EncodedTasks, EncodedTasks]:
    """A run's `--eval_tasks` and `--validation_tasks`. It refuses prompts that are in both."""
    tests, validation = (load_and_encode_tasks(each, plugin, questions) for each in (model, _for_validation(model)))
    held_out = [user_text(problem.turns) for task in validation.tasks for problem in task.problems]
    for task in tests.tasks:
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
