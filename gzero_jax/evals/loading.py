"""From flags to tasks, with their data read and checked."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

from gzero_jax.config import BENCHMARKS, EvalConfig, JudgeConfig
from gzero_jax.errors import UserError
from gzero_jax.evals.benchmarks import benchmark_named
from gzero_jax.evals.benchmarks.final_answer import ANSWER_KEYS, BY_FINAL_ANSWER, DATA_SET_KEYS, by_final_answer
from gzero_jax.evals.benchmarks.open_ended import by_grader, by_judge
from gzero_jax.evals.sources import find_file, from_hub, stem_of
from gzero_jax.evals.summary import SELF_TEST
from gzero_jax.evals.task import Benchmark, Problem, Task
from gzero_jax.io.digest import digest
from gzero_jax.io.files import as_path, exists
from gzero_jax.io.rows import Row, read_rows
from gzero_jax.plugin import Plugin
from gzero_jax.text.conversations import PROMPT_KEYS, read_prompt
from gzero_jax.text.overlap import seen_among, user_text

_TAKEN_NAMES = (*BENCHMARKS, "average", "summary", SELF_TEST)


def benchmark_for(name: str) -> Benchmark:
    """The record of an entry of `--eval_tasks`: a benchmark's name, or a user's file, taken to have answers."""
    return benchmark_named(name) if name in BENCHMARKS else BY_FINAL_ANSWER


def task_names(config: EvalConfig, typed: Collection[str]) -> list[str]:
    """The tasks to run. One file in `--eval_data` is the data of the task named, or else of the one it looks like."""
    names = list(dict.fromkeys(config.eval_tasks))
    data = as_path(config.eval_data)
    if not config.eval_data or not exists(data) or data.is_dir() or len(set(names).intersection(BENCHMARKS)) < 2:
        return names
    # A run's own flag file lists every flag, so only a typed list shows that all of these are wanted.
    if "eval_tasks" in typed:
        raise UserError("--eval_data is one file, and --eval_tasks names several benchmarks. Give their folder.")
    return [_task_of(data), *(name for name in names if name not in BENCHMARKS)]


def load_tasks(
    names: Sequence[str], config: EvalConfig, judge: JudgeConfig, plugin: Plugin, questions: Sequence[str] = ()
) -> list[Task]:
    """`questions` are those that the user trains on."""
    tasks = [_with_seen(_subset(_load(name, config, judge, plugin), config.eval_limit), questions) for name in names]
    if len({task.name for task in tasks}) < len(tasks):
        raise UserError("Two files in --eval_tasks have the same name. Rename one.")
    for task in tasks:
        for problem in task.problems:
            task.benchmark.check(problem)
    return tasks


def _load(name: str, config: EvalConfig, judge: JudgeConfig, plugin: Plugin) -> Task:
    benchmark = benchmark_for(name)
    source = benchmark.source
    file: Path | None
    if source:
        file = find_file(name, source, as_path(config.eval_data)) if config.eval_data else None
        rows = list(read_rows(file or from_hub(name, source), (*PROMPT_KEYS, *source.columns)))
    else:
        file = as_path(name)
        name = stem_of(file)
        if name in _TAKEN_NAMES:
            raise UserError(
                f"--eval_tasks: your own test cannot be named {name}. For a benchmark's data, use --eval_data."
            )
        rows = list(read_rows(file, (*PROMPT_KEYS, *ANSWER_KEYS, *DATA_SET_KEYS, "hint")))
    if not rows:
        raise UserError(f"{file or name} has no rows.")
    problems = [Problem(number, read_prompt(row), row) for number, row in enumerate(rows)]
    if not source:
        # A data set's own column does not override a grader or a rubric that the user wrote for it.
        keys = ANSWER_KEYS if plugin.grade or judge.judge_rubric else (*ANSWER_KEYS, *DATA_SET_KEYS)
        has_answers = any(row.has(key) for row in rows for key in keys)
        benchmark = by_final_answer(config.eval_match) if has_answers else _without_answers(rows[0], judge, plugin)
    return benchmark.prepare(Task(name, benchmark, problems, benchmark.sampling(config)), file)


def _without_answers(first: Row, judge: JudgeConfig, plugin: Plugin) -> Benchmark:
    if plugin.grade:
        return by_grader(plugin.grade, plugin.grader_digest)
    if judge.is_set:
        return by_judge(judge.judge_rubric)
    raise first.error(
        "the field 'answer' is missing. Add the answers; or to grade prompts alone, define `grade` in a --plugin, "
        "or name a judge in --judge_url or --judge_model."
    )


def _task_of(file: Path) -> str:
    """The benchmark that a file is the data of, or else the file's path, as a user's own test."""
    sources = {name: source for name in BENCHMARKS if (source := benchmark_named(name).source)}
    columns = [column for source in sources.values() for column in source.columns]
    first = next(read_rows(file, (*PROMPT_KEYS, *columns)), Row({}, ""))
    by_rows = [name for name, source in sources.items() if source.recognises and source.recognises(first)]
    by_name = [
        name for name, each in sources.items() if not each.recognises and stem_of(file).lower() in each.local_names
    ]
    return next(iter(by_rows + by_name), str(file))


def _with_seen(task: Task, questions: Sequence[str]) -> Task:
    seen = set(seen_among((user_text(each.turns) for each in task.problems), questions))
    return dataclasses.replace(task, seen=frozenset(p.number for p in task.problems if user_text(p.turns) in seen))


def _subset(task: Task, limit: int) -> Task:
    """The first `limit` problems by a hash of the prompt: the same for every seed, and part of every larger subset."""
    shuffled = sorted(task.problems, key=lambda problem: digest(problem.prompt))
    limit = limit or len(shuffled)
    taken = sorted(shuffled[:limit], key=lambda problem: problem.number)
    return dataclasses.replace(task, problems=taken, left_out=shuffled[limit:])
