"""Monitors a run. Each round's metrics are kept in `watch/`, with the samples that later rounds are compared on."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from gzero_jax.config import RoundsConfig
from gzero_jax.io.digest import digest
from gzero_jax.io.progress import say
from gzero_jax.method.context import RoundContext
from gzero_jax.method.objectives.dpo import encode_pairs, pairs_needed
from gzero_jax.method.records import Pair, PoolEntry
from gzero_jax.method.trainer import Metrics
from gzero_jax.monitor.metrics import (
    ProbeSamples,
    kl_divergence,
    learning_metrics,
    length_ratio,
    probe_requests,
    probe_solver,
    proposer_metrics,
    solver_metrics,
)
from gzero_jax.monitor.probes import PROBES
from gzero_jax.monitor.warnings import cut_off_warning, diagnose, learning_warnings, proposer_warnings, solver_warnings
from gzero_jax.policy import Policy, Request, Sample
from gzero_jax.runs.collapse import collapses_in, describe_collapse, describe_noise
from gzero_jax.runs.describe import placebo_warning, why_undone
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.runner import StageRunner
from gzero_jax.runs.stages import PAIRS, POOL, SOLVER, WATCH, Record
from gzero_jax.text import thinking


class Monitor:
    def __init__(
        self,
        folder: RunFolder,
        runner: StageRunner,
        context: RoundContext,
        config: RoundsConfig,
        weights: Mapping[str, str],
    ) -> None:
        """`weights` tell the base model from others."""
        self._folder = folder
        self._runner = runner
        self._chat = context.chat
        self._material = context.material
        self._is_strict = config.stop_on_warning
        self._prompts = list(filter(context.chat.fits, PROBES[: config.watch_prompts]))
        self._requests = probe_requests(context, self._prompts)
        asked = [request.digest() for request in self._requests]
        self._key = digest((dict(weights), asked, *context.material.hints))[:32]
        self._records: dict[int, Record] = {}
        folder.stop_file.remove()

    def missing_requests(self, number: int) -> Sequence[Request]:
        """What `observe` would have to sample."""
        return [] if self._kept_record(number) else self._requests

    def observe(self, number: int) -> None:
        """Measures a round, unless it has been measured with the same probes."""
        record = self._kept_record(number)
        if not record:
            with self._probing(number) as (samples, metrics):
                record = self._record(number, samples, metrics)
                self._folder.watch_file(number).write_json(record)
        self._records[number] = record

    def reason_to_stop(self, number: int) -> str:
        """Why the run should end after a round, if it should. The last sound Solver then becomes its result."""
        folder = self._folder
        counts = folder.records(number)[PAIRS.name]
        if counts["pairs"] and not self._is_strict:
            return ""
        self.observe(number)
        if folder.stage(number + 1, POOL).record():  # The user has already chosen to go on.
            return ""
        if not counts["pairs"]:
            reason = f"Round {number} has no pairs: {diagnose(counts)}"
        elif self._records[number]["warnings"]:
            reason = f"Round {number} has a warning, and --stop_on_warning is set. Without it, the run goes on."
        else:
            return ""
        records = {each: folder.records(each)[SOLVER.name] for each in range(1, number + 1)}
        trained = [each for each, record in records.items() if record["steps"] and not why_undone(record)]
        collapses = collapses_in(folder)
        sound = [each for each in trained if each not in collapses]
        if good := [each for each in sound if self._records[each]["solver_is_sound"] or not self._is_strict]:
            reason += f" The result is round {good[-1]}, the last that trained the Solver and left it sound."
        else:
            reason += " No round trained the Solver and left it sound, so prefer the base model."
        folder.stop_file.write_json({"round": number, "result": max(good, default=1), "reason": reason})
        return reason

    def _kept_record(self, number: int) -> Record | None:
        record = self._folder.watch_record(number)
        return record if record and record["key"] == self._key else None

    def _record(self, number: int, samples: ProbeSamples, metrics: Metrics) -> Record:
        warnings: list[str] = []
        if number and self._requests:
            last = self._records[number - 1]["figures"]
            base, floor = self._records[0], self._folder.filter_config(number).chosen_min_chars
            collapse = describe_collapse(samples.answers, base["answers"], floor)
            if collapse := collapse or describe_noise(metrics, base["figures"]):
                warnings.append(f"the Solver has collapsed: {collapse}.")
            if self._material.hints:
                warnings += learning_warnings(metrics, base["figures"], bool(self._material.guide))
            else:
                warnings += solver_warnings(metrics, last, base["figures"], floor)
        solver_is_sound = not warnings
        notices = []
        if number:
            pool = self._folder.whole_pool(number)
            metrics |= self._proposer_metrics(number, pool)
            warnings += proposer_warnings(metrics)
            notices = list(self._notices(number))
        return {
            "key": self._key,
            "figures": metrics,
            "warnings": warnings,
            "notices": notices,
            "solver_is_sound": solver_is_sound,
            "prompts": self._prompts,
            "answers": samples.answers,
            "draws": [draw.as_json() for draw in samples.draws],
        }

    def _proposer_metrics(self, number: int, pool: Sequence[PoolEntry]) -> Metrics:
        config = self._folder.config
        # The user's own come again in every round, and those on one sentence are alike. Neither is a collapse.
        if config.rollouts.questions or config.rollouts.gives_hints:
            return {}
        earlier = [question for each in range(1, number) for question in self._questions(each)]
        return proposer_metrics([entry.question for entry in pool], earlier, config.grpo.bleu_distance_threshold)

    def _notices(self, number: int) -> Iterator[str]:
        """What is amiss with the hints, or with the answers that DPO trained on, short of a collapse."""
        folder = self._folder
        if warning := placebo_warning(folder.records(number)[POOL.name]):
            yield warning
        pairs = [Pair.from_row(row) for row in (folder.round(number) / "dpo_data.jsonl").read_rows()]
        if self._chat.opens_thinking or any(thinking.OPEN in pair.chosen for pair in pairs):
            say("Note: this Solver thinks. Delta, the filter's lengths and DPO take in its thinking with its answer.")
        if folder.config.rounds.objective != "dpo":  # Distillation learns as much from the beginning of an answer.
            return
        examples = encode_pairs(pairs[: pairs_needed(folder.config.dpo)], self._chat)
        if warning := cut_off_warning([answer for each in examples for answer in each.answers], self._chat.stop_rule):
            yield warning

    def _probing(self, number: int) -> contextlib.AbstractContextManager[tuple[ProbeSamples, Metrics]]:
        def probe(policy: Policy) -> tuple[ProbeSamples, Metrics]:
            samples = probe_solver(policy, self._chat, self._requests)
            metrics = solver_metrics(samples)
            if hints := self._material.hints:
                metrics |= learning_metrics(samples, self._chat, hints)
            if number:
                earlier = sorted({0, number - 1})
                kl = {each: kl_divergence(policy, self._requests, self._samples(each)) for each in earlier}
                metrics |= {"kl_from_base": kl[0], "kl_from_last": kl[number - 1]}
                metrics["length_ratio"] = length_ratio(samples.answers, map(len, self._samples(0).answers))
            return samples, metrics

        if not self._requests:
            return contextlib.nullcontext((ProbeSamples([], []), {}))
        return self._runner.measuring(number, WATCH, probe)

    def _samples(self, number: int) -> ProbeSamples:
        record = self._records[number]
        return ProbeSamples(record["answers"], list(map(Sample.from_json, record["draws"])))

    def _questions(self, number: int) -> list[str]:
        return [entry.question for entry in self._folder.whole_pool(number)]
