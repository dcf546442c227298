"""What the commands that use a model share. Every check that needs no weights comes before they load."""

import hashlib
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.files import Row
from gzero_jax.policy import Exchange, Limits, Policy, Role, Tokens, TrainablePolicy
from gzero_jax.pretrained.model import Pretrained
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.progress import Progress
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.journal import RunJournal
from gzero_jax.text.chat import Chat


class Workbench:
    def __init__(self, config: Config, folder: RunFolder | None = None) -> None:
        """`folder` is given by the commands that train."""
        if folder and config.engine.backend == "numpy":
            raise UserError("--backend=numpy samples and scores, but cannot train. Use --backend=jax.")
        if config.engine.backend == "numpy" and config.engine.dtype == "bfloat16":
            raise UserError("--backend=numpy computes in float32. Leave --dtype out.")
        if config.engine.backend == "jax" and not importlib.util.find_spec("jax"):
            raise UserError("JAX is not installed. Install it, or use --backend=numpy to sample and score.")
        self.config = config
        self.model = Pretrained.open(config.model.model_name, folder.pinned_commit() if folder else None)
        adapter = config.model.adapter
        self.adapter = PeftAdapter.open(Path(adapter).expanduser(), self.model.architecture) if adapter else None
        self.chat = Chat(self.model, config.model.renderer_name)
        self.progress = Progress()

    def prompt(self, row: Row, message: str) -> Tokens:
        """A user's prompt, which is refused if it is too long, and never cut."""
        prompt, limit = self.chat.prompt(message), self.config.model.max_prompt_tokens
        if len(prompt) > limit:
            raise row.error(f"the prompt has {len(prompt)} tokens, over --max_prompt_tokens={limit}. Raise the flag.")
        if len(prompt) >= self.chat.context:
            raise row.error(f"the prompt has {len(prompt)} tokens, and the model's context is {self.chat.context}.")
        return prompt

    def answer(self, row: Row, key: str, prompt: Tokens, sampled: Tokens | None = None) -> Tokens:
        """The answer in a row's field, which has to fit the model's context after `prompt`."""
        answer = self.chat.answer_ids(row.text(key), sampled)
        if not answer:
            raise row.error(f"the field {key!r} is empty, so it has no log-probability.")
        if len(prompt) + len(answer) > self.chat.context:
            raise row.error(
                f"the prompt and {key!r} have {len(prompt) + len(answer)} tokens, "
                f"and the model's context is {self.chat.context}."
            )
        return answer

    def policy(self, limits: Limits) -> Policy:
        if self.config.engine.backend == "numpy":
            from gzero_jax.fallback.policy import NumpyPolicy

            return NumpyPolicy(self.model, self.adapter, self.chat.stop_rule, self.progress)
        from gzero_jax.engine.start import choose_layout, start_policy

        layout = choose_layout(self.config.engine, self.model.architecture, limits)
        return start_policy(self.config, self.model, layout, self.chat.stop_rule, self.progress, self.adapter)

    def begin_run(
        self, folder: RunFolder, limits: Limits, inputs: Mapping[str, str]
    ) -> tuple[TrainablePolicy, RunJournal]:
        """`inputs` identify what the run is made from, besides flags, the model and the adapter."""
        from gzero_jax.engine.checkpoints import Checkpoints
        from gzero_jax.engine.start import choose_layout, start_policy

        model, adapter = self.model, self.adapter
        layout = choose_layout(self.config.engine, model.architecture, limits)
        inputs = {**inputs, "model or revision": model.revision, "--adapter": adapter.fingerprint if adapter else ""}
        folder.check_inputs(inputs)
        policy = start_policy(self.config, model, layout, self.chat.stop_rule, self.progress, adapter, trained=Role)
        folder.begin({"name": model.name, "commit": model.commit, "revision": model.revision}, inputs)
        return policy, RunJournal(folder, Checkpoints(policy), self.progress)


def limits_for(exchanges: Sequence[Exchange]) -> Limits:
    return Limits(
        sequence=max(len(exchange.prompt) + max(map(len, exchange.answers)) for exchange in exchanges),
        exchange=max(len(exchange.prompt) + sum(map(len, exchange.answers)) for exchange in exchanges),
    )


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
