"""The watch over a run. Each round's figures are kept in `watch/`, with the draws that later rounds are compared on."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gzero_jax.digest import digest
from gzero_jax.files import remove, write_json
from gzero_jax.method.play import Table
from gzero_jax.method.trends import diagnose, proposer_warnings, solver_warnings
from gzero_jax.method.watch import Probing, divergence, probe_requests, probe_solver, proposer_figures
from gzero_jax.policy import Sample
from gzero_jax.runs.folder import RunFolder, Stage
from gzero_jax.runs.journal import RunJournal

Record = dict[str, Any]


class Watch:
    def __init__(self, folder: RunFolder, journal: RunJournal, table: Table, weights: Mapping[str, str]) -> None:
        """Probes the base model, so no training may have been restored yet. `weights` tell it from others."""
        self._folder, self._journal, self._table, self._hosts = folder, journal, table, folder.hosts
        self._requests = probe_requests(table)
        self._key = digest((dict(weights), [request.digest() for request in self._requests]))[:32]
        self._records: dict[int, Record] = {}
        self._hosts.write(remove, folder.stop_notice)
        self.observe(0)

    def observe(self, number: int) -> Record:
        record = self._hosts.read(self._folder.watched, number)
        if not record or record["key"] != self._key:
            record = self._measure(number)
            self._hosts.write(write_json, self._folder.watch(number), record)
        self._records[number] = record
        return record

    def reason_to_stop(self, number: int) -> str:
        """If there is one, the last Solver without a warning becomes the run's result."""
        folder, counts = self._folder, self._marker(number, "pairs")
        if self._hosts.read(folder.finished, Stage(number + 1, "pool")):  # The user has already chosen to go on.
            return ""
        if not counts["pairs"]:
            reason = f"Round {number} has no pairs: {diagnose(counts)}"
        elif self._records[number]["warnings"] and folder.config.watch.stop_on_warning:
            reason = f"Round {number} has a warning, and --stop_on_warning is set. Without it, the run goes on."
        else:
            return ""
        trained = [each for each in range(1, number + 1) if self._marker(each, "solver")["steps"]]
        if good := [each for each in trained if self._records[each]["solver_is_sound"]]:
            reason += f" The result is round {good[-1]}, the last that trained the Solver without a warning about it."
        else:
            reason += " No round trained the Solver without a warning, so prefer the base model."
        self._hosts.write(
            write_json, folder.stop_notice, {"round": number, "result": max(good, default=1), "reason": reason}
        )
        return reason

    def _measure(self, number: int) -> Record:
        figures, warnings, probing = dict[str, float](), list[str](), Probing([], [])
        if self._requests:
            with self._journal.solver("watch") as policy:
                table = dataclasses.replace(self._table, policy=policy)
                probing, figures = probe_solver(table)
                if number:
                    kl = {each: divergence(table, _as_probing(self._records[each])) for each in sorted({0, number - 1})}
                    figures |= {"kl_from_base": kl[0], "kl_from_last": kl[number - 1]}
            if number:
                last, base = (self._records[each]["figures"] for each in (number - 1, 0))
                floor = self._marker(number, "pairs").get("floor", table.config.filter.chosen_min_chars)
                warnings += solver_warnings(figures, last, base, floor)
        solver_is_sound = not warnings
        if number:
            *pools, pool = ([row.question for row in self._journal.read_pool(each)] for each in range(1, number + 1))
            threshold = self._table.config.grpo.bleu_distance_threshold
            figures |= proposer_figures(pool, [question for each in pools for question in each], threshold)
            warnings += proposer_warnings(figures)
        samples = {"answers": probing.answers, "draws": [draw.as_json() for draw in probing.draws]}
        return {
            "key": self._key,
            "figures": figures,
            "warnings": warnings,
            "solver_is_sound": solver_is_sound,
        } | samples

    def _marker(self, number: int, stage: str) -> Record:
        return self._hosts.read(self._folder.finished, Stage(number, stage)) or {}


def _as_probing(record: Record) -> Probing:
    return Probing(record["answers"], list(map(Sample.from_json, record["draws"])))
