"""`--wandb_project`: each step's metrics, each round's results and a table of its pairs, in Weights & Biases."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

from gzero_jax.dependencies import require_extra
from gzero_jax.errors import UserError, first_line
from gzero_jax.method.trainer import Metrics
from gzero_jax.runs.events import numbers_in
from gzero_jax.runs.folder import RunFolder, StageFolder
from gzero_jax.runs.stages import GRPO, SOLVER
from gzero_jax.runs.summary import base_summary, summarise_rounds
from gzero_jax.runs.tracking.callback import Callback

_COLUMNS = ("prompt", "chosen", "rejected", "delta", "family")
_MOST_PAIRS = 1000


class WeightsAndBiases(Callback):
    """Only the main host logs, but all make the reads. A run that resumes goes on under the same id."""

    def __init__(self, folder: RunFolder, starts_anew: bool) -> None:
        """A run `starts_anew` where work is redone, because logged points cannot be taken back."""
        self._folder = folder
        self._file = folder.path / "wandb.json"
        kept = None if starts_anew else self._file.read_object("Delete it to log to a new run.")
        self._state = kept or {"id": uuid.uuid4().hex[:12], "rounds": []}
        self._run: Any = None

    @contextlib.contextmanager
    def connected(self) -> Iterator[None]:
        if self._folder.path.hosts.is_main:
            self._run = self._start()
        self._file.write_json(self._state)
        status = 1
        try:
            yield
            status = 0
        finally:
            if self._run:
                self._run.finish(status)

    def on_step(self, stage: StageFolder, metrics: Metrics) -> None:
        name = stage.stage.name
        earlier = sum(
            (self._folder.stage(n, stage.stage).record() or {}).get("steps", 0) for n in range(1, stage.round)
        )
        logged = {f"{name}/{key.rpartition('/')[2]}": value for key, value in metrics.items()}
        if self._run:
            self._run.log(logged | {f"{name}/step": earlier + logged[f"{name}/step"]})

    def on_round_end(self, number: int) -> None:
        if number in self._state["rounds"]:
            return
        summary = summarise_rounds(self._folder)[number - 1] if number else base_summary(self._folder)
        pairs = (self._folder.round(number) / "dpo_data.jsonl").read_rows()[:_MOST_PAIRS]
        if self._run:
            import wandb

            table = wandb.Table(list(_COLUMNS), [[pair.fields.get(key) for key in _COLUMNS] for pair in pairs])
            figures = dict(numbers_in(summary, "rounds/")) | {"rounds/round": number}
            self._run.log(figures | ({"pairs": table} if pairs else {}))
        self._state["rounds"].append(number)
        self._file.write_json(self._state)

    def _start(self) -> Any:
        require_extra("wandb", "--wandb_project", "wandb")
        import wandb

        config = self._folder.config
        # It is to leave our output alone. Its monitor of the machine would ask a cloud's metadata address.
        settings = wandb.Settings(console="off", quiet=True, x_disable_stats=True, x_disable_machine_info=True)
        try:
            run = wandb.init(
                project=config.run.wandb_project,
                name=config.run.tag,
                id=self._state["id"],
                resume="allow",
                reinit="create_new",
                config=config.flags(),
                settings=settings,
            )
        except wandb.Error as error:
            raise UserError(
                f"--wandb_project: {first_line(error)} Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        for group, axis in ((GRPO.name, "step"), (SOLVER.name, "step"), ("rounds", "round")):
            run.define_metric(f"{group}/*", step_metric=f"{group}/{axis}")
        return run
