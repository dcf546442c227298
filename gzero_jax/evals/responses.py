"""A task's responses: given in a file, or sampled and kept."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from gzero_jax.errors import UserError
from gzero_jax.evals.response_cache import Response, ResponseCache
from gzero_jax.evals.summary import PROMPTED
from gzero_jax.evals.task import Problem, Responses, Sampling, Task
from gzero_jax.io.digest import digest
from gzero_jax.io.rows import Row, read_rows
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.policy import Request, RngKey, Role, Sample
from gzero_jax.text.chat import Chat
from gzero_jax.text.conversations import PROMPT_KEYS, final_reply, read_prompt
from gzero_jax.text.turns import Turn, Turns

Solver = Callable[[Sequence[Request]], AbstractContextManager[list[Sample]]]
"""Samples the requests, and keeps the samples saved until the block ends. It is called only for missing ones."""

_RESPONSE_KEYS = ("response", "output", "text", "completion")
_KEYS = (*PROMPT_KEYS, *_RESPONSE_KEYS, "finish_reason", "preference", "model_chars", "baseline_chars")


def given_responses(task: Task, path: Path) -> tuple[Responses, int]:
    """A file's responses, matched by prompt, and the number of its rows whose prompt the task does not have."""
    found: dict[Turns, list[Row]] = {_stripped(problem.turns): [] for problem in task.problems}
    by_last_turn: dict[Turn, set[Turns]] = {}
    for problem in (*task.problems, *task.left_out):
        by_last_turn.setdefault(_stripped(problem.turns)[-1], set()).add(_stripped(problem.turns))
    unknown = 0
    for row in read_rows(path, _KEYS):
        prompt = _problem_of(row, by_last_turn)
        if prompt not in found:
            unknown += prompt is None
        elif found[prompt] and not task.benchmark.takes_many_responses:
            raise row.error(f"this prompt was answered before, and {task.name} takes one response to each.")
        else:
            found[prompt].append(_with_response(row))
    if not any(found.values()):
        raise UserError(f"{path} answers none of the {len(found)} prompts of {task.name}; {unknown} are unknown.")
    return [found[_stripped(problem.turns)] for problem in task.problems], unknown


def _stripped(turns: Turns) -> Turns:
    return tuple(Turn(role, content.strip()) for role, content in turns)


def _problem_of(row: Row, by_last_turn: Mapping[Turn, set[Turns]]) -> Turns | None:
    """The conversation that a row answers. Its last turn is enough to tell, where no other problem ends so."""
    turns = _stripped(read_prompt(row))
    candidates = by_last_turn.get(turns[-1], set())
    if turns in candidates:
        return turns
    if len(candidates) > 1:
        raise row.error(
            "several problems end with this prompt. Give the row their system prompt and earlier turns too."
        )
    return next(iter(candidates), None)


def _with_response(row: Row) -> Row:
    """The row with its answer under `response`."""
    if "token_ids" in row.fields and "text" in row.fields:
        key = "text"  # `sample` wrote it. A `response` or an `output` beside it came with the data set.
    else:
        key = next((key for key in _RESPONSE_KEYS if key in row.fields), "")
    response = row.text(key) if key else final_reply(row)
    return row if response is None else row.with_fields(response=response)


def prompted_name(task: Task) -> str:
    """The name of the prompted base's responses, which puts their files in a folder of their own."""
    return f"{PROMPTED}/{task.name}"


class _Wanted(NamedTuple):
    """A response that a task needs."""

    task: str
    prompt: Any
    key: str
    """Its key in the task's files."""
    request: Request

    @property
    def part(self) -> str:
        return f"{self.task}/seed_{self.request.key.seed}"


_Kept = dict[str, dict[str, Mapping[str, Any]]]
"""Rows, by task and key."""


class ResponseSampler:
    """Samples the responses that a folder lacks. A kept one needs the same weights, dtype and request."""

    def __init__(
        self,
        tasks: Sequence[Task],
        chat: Chat,
        seed: int,
        identity: Mapping[str, str],
        cache: ResponseCache | None = None,
        alias: Mapping[str, str] | None = None,
    ) -> None:
        """`identity` names what the model started from and how it computes. Its folder implies its round.

        Responses that were kept under the identity `alias` count too.
        """
        self._chat = chat
        self._seed = seed
        self._identity = identity
        self._cache = cache
        self._wanted_by_problem = {
            task.name: [self._wanted_for(task.name, task.sampling, each) for each in task.problems] for task in tasks
        }
        self._tasks = list(self._wanted_by_problem)
        self._wanted_by_problem |= {
            name: [self._wanted_for(name, task.sampling, each) for each in task.prompted]
            for task in tasks
            if task.prompted and (name := prompted_name(task))
        }
        self._current_keys = {_key(alias, each.request): each.key for each in self._wanted(self._tasks) if alias}

    def missing(self, folder: SharedPath, is_base: bool) -> list[Request]:
        """What `responses` would have to sample."""
        kept = self._kept(folder, is_base)
        return [each.request for each in self._wanted(kept) if each.key not in kept[each.task]]

    def responses(self, folder: SharedPath, solver: Solver, is_base: bool = False) -> dict[str, Responses]:
        """The responses of the model that `folder` is for. Those of the base model are shared through the cache."""
        kept = self._kept(folder, is_base)
        if missing := [each for each in self._wanted(kept) if each.key not in kept[each.task]]:
            # All tasks share one queue, and so wait for one long tail.
            with solver([each.request for each in missing]) as samples:
                for each, sample in zip(missing, samples, strict=True):
                    text = self._chat.answer_text(sample.token_ids)
                    kept[each.task][each.key] = self._row(
                        each, Response(text, sample.finish_reason, len(sample.token_ids))
                    )
                self._store(folder, kept)  # Leaving the block removes the saved samples.
        else:
            self._store(folder, kept)
        if is_base and self._cache:
            self._share(self._cache, kept)
        return {task: self._as_responses(task, rows) for task, rows in kept.items()}

    def current(self, folder: SharedPath) -> dict[str, Responses]:
        """The responses to those tasks on which a Solver was last evaluated with just these requests."""
        kept = {task: self._read_kept(folder, task, "responses") for task in self._tasks}
        wanted = {task: {each.key for each in self._wanted([task])} for task in kept}
        return {task: self._as_responses(task, rows) for task, rows in kept.items() if rows.keys() == wanted[task]}

    def _as_responses(self, task: str, rows: Mapping[str, Mapping[str, Any]]) -> Responses:
        mark = self._chat.thinking_mark
        return [[Row({**rows[each.key], **mark}, task) for each in wanted] for wanted in self._wanted_by_problem[task]]

    def _wanted(self, tasks: Iterable[str]) -> Iterator[_Wanted]:
        return (each for task in tasks for wanted in self._wanted_by_problem[task] for each in wanted)

    def _kept(self, folder: SharedPath, is_base: bool) -> _Kept:
        tasks = self._wanted_by_problem if is_base else self._tasks
        kept = {task: self._read_kept(folder, task, "earlier_responses", "responses") for task in tasks}
        if is_base and self._cache:
            read = functools.cache(self._cache.read)
            for each in self._wanted(kept):
                if each.key not in kept[each.task] and (response := read(each.part).get(each.request.digest())):
                    kept[each.task][each.key] = self._row(each, response)
        return kept

    def _share(self, cache: ResponseCache, kept: _Kept) -> None:
        for part, wanted in itertools.groupby(self._wanted(kept), lambda each: each.part):
            shared = cache.read(part)
            # A row under an alias may be of another dtype than its run's, so other runs are not given it.
            own = [each for each in wanted if kept[each.task][each.key]["key"] == each.key]
            rows = {each.request.digest(): Row(kept[each.task][each.key], each.task) for each in own}
            cache.add(part, {request: Response.from_row(row) for request, row in rows.items() if request not in shared})

    def _row(self, wanted: _Wanted, response: Response) -> dict[str, Any]:
        return {
            "prompt": wanted.prompt,
            "response": response.response,
            "finish_reason": response.finish_reason,
            "prompt_tokens": len(wanted.request.prompt),
            "tokens": response.tokens,
            "key": wanted.key,
            **self._chat.thinking_mark,
        }

    def _wanted_for(self, task: str, sampling: Sampling, problem: Problem) -> list[_Wanted]:
        max_tokens, samples, temperature = sampling
        max_tokens = min(max_tokens, self._chat.context_length - len(problem.token_ids))
        seed = self._seed if temperature else 0
        # No key holds the round, so all rounds draw the same random numbers, and differ by less chance.
        keys = (RngKey(seed, 0, f"eval/{task}/{sample}", problem.number) for sample in range(samples))
        requests = (Request(Role.SOLVER, problem.token_ids, max_tokens, temperature, key) for key in keys)
        return [_Wanted(task, problem.recorded_prompt, _key(self._identity, each), each) for each in requests]

    def _store(self, folder: SharedPath, kept: _Kept) -> None:
        for task, rows in kept.items():
            current = [each.key for wanted in self._wanted_by_problem[task] for each in wanted]
            if earlier := [rows[key] for key in sorted(rows.keys() - set(current))]:
                (folder / f"{task}_earlier_responses.jsonl").write_rows(earlier)
            (folder / f"{task}_responses.jsonl").write_rows([rows[key] for key in current])

    def _read_kept(self, folder: SharedPath, task: str, *kinds: str) -> dict[str, Mapping[str, Any]]:
        files = (folder / f"{task}_{kind}.jsonl" for kind in kinds)
        rows = {row.text("key"): row.fields for file in files for row in file.read_rows()}
        return {self._current_keys.get(key, key): row for key, row in rows.items()}


def _key(identity: Mapping[str, str], request: Request) -> str:
    return digest((dict(identity), request.digest()))[:32]
