"""Opening a model: its config, tokenizer and adapter. Every check that needs no weights happens here."""

import importlib.util
import time
from dataclasses import dataclass

from gzero_jax.config import Config, EngineConfig
from gzero_jax.errors import UserError
from gzero_jax.io.files import as_path
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.session.dependencies import require
from gzero_jax.text.chat import Chat


@dataclass(frozen=True)
class ModelSource:
    """The model that the flags name, with no weights loaded."""

    config: Config
    pretrained: PretrainedModel
    adapter: PeftAdapter | None
    """`--adapter`, which the Solver starts from."""
    chat: Chat
    opened_at: float
    """The time by `time.monotonic`, from which a run counts its start-up."""

    @property
    def identity(self) -> dict[str, str]:
        """What tells these weights from others. Run folders store it."""
        fingerprint = self.adapter.fingerprint if self.adapter else ""
        return {"model or revision": self.pretrained.revision, "--adapter": fingerprint}


def open_model(config: Config, commit: str | None = None, trains: bool = False) -> ModelSource:
    """Opens `--model_name`, at a hub `commit` if one is given."""
    _check_backend(config.engine, trains)
    opened_at = time.monotonic()
    pretrained = PretrainedModel.open(config.model.model_name, commit)
    adapter_folder = config.model.adapter
    adapter = PeftAdapter.open(as_path(adapter_folder), pretrained.architecture) if adapter_folder else None
    return ModelSource(config, pretrained, adapter, Chat(pretrained, config.model.renderer_name), opened_at)


def _check_backend(config: EngineConfig, trains: bool) -> None:
    if config.backend == "numpy":
        if trains:
            raise UserError("--backend=numpy samples and scores, but cannot train. Use --backend=jax.")
        if config.dtype == "bfloat16":
            raise UserError("--backend=numpy computes in float32. Leave --dtype out.")
        require("transformers")
    else:
        if not importlib.util.find_spec("jax"):
            raise UserError("JAX is not installed. Install it, or use --backend=numpy to sample and score.")
        require("transformers", "jax", "flax")
