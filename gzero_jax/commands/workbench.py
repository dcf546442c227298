"""What the commands that use a model share. Every check that needs no weights comes before they load."""

import contextlib
import importlib.util
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gzero_jax.analysis.cost.prices import hourly_price
from gzero_jax.commands.limits import answer_limits
from gzero_jax.config import Config
from gzero_jax.dependencies import require
from gzero_jax.errors import Stopped, UserError
from gzero_jax.files import as_path
from gzero_jax.hosts import Hosts
from gzero_jax.policy import Limits, Policy, Role, Tokens
from gzero_jax.pretrained.model import Pretrained
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.progress import Progress
from gzero_jax.rows import Row
from gzero_jax.runs.budget import Budget
from gzero_jax.runs.changes import Outdated
from gzero_jax.runs.folder import RunFolder, Stage
from gzero_jax.runs.journal import RunJournal
from gzero_jax.runs.lease import lease
from gzero_jax.runs.ledger import Entry
from gzero_jax.runs.saving import SavingPolicy
from gzero_jax.runs.summary import summarise_rounds
from gzero_jax.text.chat import Chat
from gzero_jax.text.formats import Turn

if TYPE_CHECKING:
    from gzero_jax.engine.layout import Layout
    from gzero_jax.engine.policy import JaxPolicy

# No tokenizer's text comes near this average. Past it, a text is refused without being tokenised.
_MOST_CHARACTERS_PER_TOKEN = 64


class Workbench:
    _trained: "JaxPolicy"

    def __init__(self, config: Config, hosts: Hosts, folder: RunFolder | None = None, trains: bool = False) -> None:
        if trains and config.engine.backend == "numpy":
            raise UserError("--backend=numpy samples and scores, but cannot train. Use --backend=jax.")
        if config.engine.backend == "numpy" and config.engine.dtype == "bfloat16":
            raise UserError("--backend=numpy computes in float32. Leave --dtype out.")
        if config.engine.backend == "jax" and not importlib.util.find_spec("jax"):
            raise UserError("JAX is not installed. Install it, or use --backend=numpy to sample and score.")
        require("transformers", *("jax", "flax") if config.engine.backend == "jax" else ())
        self.config, self.hosts, self._started = config, hosts, time.monotonic()
        self.model = Pretrained.open(config.model.model_name, folder.pinned_commit() if folder else None)
        adapter = config.model.adapter
        self.adapter = PeftAdapter.open(as_path(adapter), self.model.architecture) if adapter else None
        self.chat = Chat(self.model, config.model.renderer_name)
        self.progress = Progress()
        self._loaded: tuple[Limits, Policy] | None = None

    def identity(self) -> dict[str, str]:
        """What tells these weights from others."""
        return {"model or revision": self.model.revision, "--adapter": self.adapter.fingerprint if self.adapter else ""}

    def prompt(self, row: Row, message: str | Sequence[Turn]) -> Tokens:
        """A user's prompt, which is refused if it is too long, and never cut."""
        turns = [Turn("user", message)] if isinstance(message, str) else message
        limit = self.config.model.max_prompt_tokens
        if (characters := sum(len(turn.content) for turn in turns)) > _MOST_CHARACTERS_PER_TOKEN * limit:
            raise row.error(f"the prompt has {characters:,} characters, far over --max_prompt_tokens={limit}.")
        prompt = self.chat.render(turns)
        if len(prompt) > limit:
            raise row.error(f"the prompt has {len(prompt)} tokens, over --max_prompt_tokens={limit}. Raise the flag.")
        if len(prompt) >= self.chat.context:
            raise row.error(f"the prompt has {len(prompt)} tokens, and the model's context is {self.chat.context}.")
        return prompt

    def answer(self, row: Row, key: str, prompt: Tokens, sampled: Tokens | None = None) -> Tokens:
        """The answer in a row's field, which has to fit the model's context after `prompt`."""
        text, context = row.text(key), self.chat.context
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * context:
            raise row.error(f"the field {key!r} has {len(text):,} characters, and the model's context is {context}.")
        answer = self.chat.answer_ids(text, sampled)
        if not answer:
            raise row.error(f"the field {key!r} is empty, so it has no log-probability.")
        if (tokens := len(prompt) + len(answer)) > context:
            raise row.error(f"the prompt and {key!r} have {tokens} tokens, and the model's context is {context}.")
        return answer

    def layout(self, limits: Limits) -> "Layout":
        from gzero_jax.engine.start import choose_layout

        return choose_layout(self.config, self.model.architecture, limits, self.hosts)

    def policy(self, limits: Limits) -> Policy:
        """Loads the weights, unless they are loaded for limits that cover these."""
        if not (self._loaded and self._loaded[0].covers(limits)):
            self._loaded = None  # Two copies might not fit.
            self._loaded = limits, self.load(limits)
        return self._loaded[1]

    @contextlib.contextmanager
    def running(self, folder: RunFolder, layout: "Layout", inputs: Mapping[str, str]) -> Iterator[RunJournal]:
        """`inputs` identify what the run is made from, besides flags, the model and the adapter."""
        from gzero_jax.engine.checkpoints import Checkpoints
        from gzero_jax.engine.start import start_policy

        config, model, hosts = self.config, self.model, self.hosts
        dollars_per_hour = hourly_price(config, layout.machine)
        hosts.check_same(inputs := {**inputs, **self.identity()})
        with lease(folder.path, hosts):
            outdated = self._admit(folder, inputs)
            budget = Budget(folder, dollars_per_hour, self._started)
            if outdated.stages or not hosts.read(folder.finished, Stage(config.rounds.num_rounds, "solver")):
                budget.refuse_if_used_up()
            policy = start_policy(config, model, layout, self.chat.stop_rule, self.progress, self.adapter, Role, hosts)
            self._trained = policy
            self._begin(folder, inputs, outdated)
            saving = SavingPolicy(policy, hosts, self.progress, config.resume)
            start = Entry.start(layout.machine, time.monotonic() - self._started)
            try:
                yield RunJournal(folder, saving, Checkpoints(policy), self.progress, budget, start)
            except Stopped:
                raise Stopped(budget.reached()) from None

    def branch(self, journal: RunJournal, folder: RunFolder, inputs: Mapping[str, str]) -> RunJournal:
        """Inside `running`: a run of its own on the weights that are loaded, from fresh adapters."""
        from gzero_jax.engine.start import start_adapters

        inputs = {**inputs, **self.identity()}
        self._begin(folder, inputs, self._admit(folder, inputs))
        start_adapters(self._trained, folder.config, self.adapter, Role)
        return journal.branch(folder)

    @contextlib.contextmanager
    def answering(
        self, stage: str, max_tokens: int, unfinished: Path, checkpoint: Path | None = None
    ) -> Iterator[SavingPolicy]:
        """Loads the Solver, from a run's `checkpoint` if one is given, and saves its samples until the block ends."""
        adapter = None
        if checkpoint:
            from gzero_jax.engine.checkpoints import read_solver

            adapter = read_solver(checkpoint)
        policy = self.load(answer_limits(self.config, self.chat.context, max_tokens), adapter)
        saving, self.progress.stage = SavingPolicy(policy, self.hosts, self.progress, self.config.resume), stage
        with saving.saving_to(unfinished, {}):
            yield saving

    def load(self, limits: Limits, adapter: PeftAdapter | None = None) -> Policy:
        """A policy that only the caller holds. `adapter` takes the place of `--adapter`."""
        model, stop_rule, adapter = self.model, self.chat.stop_rule, adapter or self.adapter
        if self.config.engine.backend == "numpy":
            from gzero_jax.fallback.policy import NumpyPolicy

            return NumpyPolicy(model, adapter, stop_rule, self.progress)
        from gzero_jax.engine.start import start_policy

        layout = self.layout(limits)
        if self.hosts.count > 1:
            self.hosts.check_same(self.identity())
        return start_policy(self.config, model, layout, stop_rule, self.progress, adapter, (), self.hosts)

    def _admit(self, folder: RunFolder, inputs: Mapping[str, str]) -> Outdated:
        """Refuses what cannot go on. Changes nothing."""
        self.hosts.read(folder.check_inputs, inputs)
        self.hosts.read(folder.ledger.entries)  # Damage there must not show only when a stage has done its work.
        return self.hosts.read(Outdated.find, folder)

    def _begin(self, folder: RunFolder, inputs: Mapping[str, str], outdated: Outdated) -> None:
        model = self.model
        outdated.discard(folder)
        about = {"name": model.name, "commit": model.commit, "revision": model.revision}
        folder.begin(about | {"sizes": model.architecture.sizes._asdict()}, inputs, self._trained.layout.as_json())
        summarise_rounds(folder)
