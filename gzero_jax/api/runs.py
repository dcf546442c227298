"""Reading a run folder from Python."""

import os
from typing import Any, Literal, cast

from gzero_jax.api.calls import PathLike, call, config_from, flags_for, from_python
from gzero_jax.api.results import RoundResult
from gzero_jax.errors import UserError
from gzero_jax.io.hosts import Hosts
from gzero_jax.runs.opening import existing_run
from gzero_jax.runs.stages import GRPO, PAIRS, POOL, SOLVER, Stage
from gzero_jax.runs.summary import finished_rounds

_TRAINING = {"proposer": GRPO, GRPO.name: GRPO, SOLVER.name: SOLVER}


class Run(os.PathLike[str]):
    """A run's records, as lists of dictionaries that `pandas.DataFrame` takes. It also stands for its folder.

    Each call reads the folder anew and changes nothing, so the run may still be going on.
    """

    def __init__(self, folder: PathLike) -> None:
        """Opens the run in a folder, local or in a bucket."""
        with from_python():
            self._folder = existing_run(config_from(flags_for(folder, {})), Hosts())

    def __fspath__(self) -> str:
        return str(self._folder.path)

    def __repr__(self) -> str:
        return f"Run({os.fspath(self)!r})"

    def flags(self) -> dict[str, Any]:
        """Every flag of the latest command that trained in it."""
        with from_python():
            return self._folder.recorded_config().flags()

    def status(self) -> dict[str, Any]:
        """What `gzero status --json` prints."""
        return call("status", flags_for(self, {}))

    def rounds(self) -> list[RoundResult]:
        """A summary of each finished round: its stages, its probes and its evaluation."""
        with from_python():
            return cast(list[RoundResult], finished_rounds(self._folder))

    def metrics(self, stage: Literal["proposer", "challenger", "solver"] = "solver") -> list[dict[str, Any]]:
        """A row for each step of the Proposer or of the Solver in all rounds, with its `round`."""
        if stage not in _TRAINING:
            raise UserError(f"The stages that have metrics are proposer and solver, not {stage!r}.")
        with from_python():
            files = {number: self._folder.stage(number, _TRAINING[stage]).metrics for number in self._folder.rounds()}
            return [{"round": number, **row.fields} for number, file in files.items() for row in file.read_rows()]

    def pool(self, round: int | None = None) -> list[dict[str, Any]]:
        """A round's questions with their hints, answers and δ. By default it is the last round that has them."""
        return self._rows(POOL, "raw_pool.jsonl", round)

    def pairs(self, round: int | None = None) -> list[dict[str, Any]]:
        """A round's preference pairs. By default it is the last round that has them."""
        return self._rows(PAIRS, "dpo_data.jsonl", round)

    def _rows(self, stage: Stage, file_name: str, number: int | None) -> list[dict[str, Any]]:
        with from_python():
            finished = self._folder.rounds_with(stage)
            number = max(finished, default=1) if number is None else number
            if number not in finished:
                raise UserError(f"Round {number} of {self._folder.path} has no finished stage `{stage.name}`.")
            return [dict(row.fields) for row in (self._folder.round(number) / file_name).read_rows()]
