"""Opening a model, or a run's trained Solver: its config, tokenizer and adapter.

Every check that needs no weights happens here.
"""

import dataclasses
import functools
import importlib.util
import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from gzero_jax.config import Config, EngineConfig
from gzero_jax.dependencies import require
from gzero_jax.errors import UserError
from gzero_jax.io.files import as_path, exists
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.policy import TokenLimits
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.runs.collapse import choose_round
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import SOLVER
from gzero_jax.session.exports import AS_TRAINED, how_it_was_trained
from gzero_jax.session.fit import refuse_if_too_large
from gzero_jax.text.chat import Chat
from gzero_jax.text.templates import with_thinking
from gzero_jax.upgrade.prompts import former_chat

if TYPE_CHECKING:
    from gzero_jax.engine.mesh.plan import ExecutionPlan


@dataclass(frozen=True)
class ModelSource:
    """The model that the flags name, with no weights loaded."""

    config: Config
    """The flags, with those that an export brought along."""
    pretrained: PretrainedModel
    adapter: PeftAdapter | None
    """`--adapter`, which the Solver starts from; or that of a trained Solver."""
    chat: Chat
    opened_at: float
    """The time by `time.monotonic`, from which a run counts its start-up."""

    @property
    def weights(self) -> dict[str, str]:
        """The fingerprints of the weights. They key what a run folder keeps, since it has checked the rest."""
        fingerprint = self.adapter.fingerprint if self.adapter else ""
        quantize = self.config.engine.quantize
        rounding = {} if quantize == "none" else {"--quantize": quantize}
        return {"model or revision": self.pretrained.revision, "--adapter": fingerprint} | rounding

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        """The digests of all that tells this model from another. Run folders store them."""
        adapter = {"set of weights in --adapter": self.adapter.digest()} if self.adapter else {}
        return self.weights | self.pretrained.digests | adapter

    @property
    def arithmetic(self) -> dict[str, str]:
        """The dtype, once it is decided, and the backend unless that is JAX."""
        engine = self.config.engine
        chosen = {} if engine.dtype == "auto" else {"--dtype": engine.dtype}
        return chosen | ({"--backend": "numpy"} if engine.backend == "numpy" else {})

    @property
    def identity_as_computed(self) -> dict[str, str]:
        """It keys the results of a model outside a run."""
        return self.identity | self.arithmetic

    def as_json(self) -> dict[str, Any]:
        """What a run records of it."""
        return self.pretrained.as_json() | {"revision": self.pretrained.revision} | self.chat.as_json()

    def with_dtype(self, dtype: str) -> "ModelSource":
        """The model with the dtype that it will compute in, where `--dtype` left that open."""
        return self if self.arithmetic else dataclasses.replace(self, config=self.config.with_flags(dtype=dtype))

    def after_round(self, run: RunFolder, number: int) -> "ModelSource":
        """The model with the Solver that a round of the run left. Round 0 is the model that the run began with."""
        if not number:
            return self
        from gzero_jax.engine.checkpoints import read_solver

        return dataclasses.replace(self, adapter=read_solver(run.stage(number, SOLVER).checkpoint.path))

    def answer_limits(self, max_tokens: int, sequences: float = math.inf) -> TokenLimits:
        """The limits for answering prompts. Their lengths follow the flags, so the next file compiles nothing."""
        longest = min(self.chat.max_prompt_tokens + max_tokens, self.chat.context_length)
        return TokenLimits(sampled=longest, sequences=sequences)

    def plan_execution(self, limits: TokenLimits, hosts: Hosts) -> "ExecutionPlan":
        """Starts JAX, and plans for this model with room for its adapter, whose rank may be above `--lora_rank`."""
        from gzero_jax.engine.start import plan_execution

        rank = max(self.config.lora.lora_rank, self.adapter.rank if self.adapter else 0)
        config = self.config.with_flags(lora_rank=rank)
        plan = plan_execution(config.engine, config.lora, self.pretrained.architecture, limits, hosts)
        refuse_if_too_large(config, self.pretrained, plan)
        return plan


def open_model(config: Config, run: RunFolder | None = None, trains: bool = False) -> ModelSource:
    """Opens `--model_name`. For a `run`, that is at the hub commit and with the chat template that it began with."""
    _check_backend(config.engine, trains)
    opened_at = time.monotonic()
    if _is_run_folder(config.model.model_name):
        raise UserError(
            f"--model_name={config.model.model_name} is a run, which only sample, score and chat take as a model. "
            "Name it in --storage_path and --tag; or to train on from it, export it and give that in --adapter."
        )
    pretrained = PretrainedModel.open(config.model.model_name, run.pinned_commit() if run else None)
    if trains:
        _check_lora_targets(config, pretrained.architecture)
    adapter_folder = config.model.adapter
    adapter = PeftAdapter.open(as_path(adapter_folder), pretrained) if adapter_folder else None
    is_decided = adapter or "adapter" in config.given or (run and run.manifest())
    if not is_decided and exists(pretrained.weights_folder / "adapter_config.json"):
        raise UserError(  # transformers would apply it, but it may have been merged into these weights already.
            f"{pretrained.name} holds an adapter beside its weights. To apply it, name its folder in --adapter; "
            "to leave it out, give --adapter= with no value."
        )
    config, chat = _open_chat(config, pretrained, run, trains)
    if chat.system_prompt and len(chat.prompt("")) >= min(chat.max_prompt_tokens, chat.context_length):
        raise UserError(
            f"--system_prompt leaves no room for a question within --max_prompt_tokens="
            f"{config.model.max_prompt_tokens} and the model's context. Raise the flag, or shorten it."
        )
    return ModelSource(config, pretrained, adapter, chat, opened_at)


def open_model_or_run(config: Config, hosts: Hosts) -> ModelSource:
    """Opens `--model_name`, which may be a run's folder."""
    name = config.model.model_name
    if not _is_run_folder(name):
        if config.io.round and "round" in config.typed:
            raise UserError(f"--round chooses among a run's rounds, and --model_name={name} is no run's folder.")
        return open_model(config)
    if config.model.adapter and "adapter" in config.typed:
        raise UserError(f"--model_name={name} is a run, which brings its own adapter. Leave --adapter out.")
    run = RunFolder(SharedPath(as_path(name), hosts), config)
    # Only the command line itself can ask for another way to use the Solver than it was trained for.
    recorded = run.recorded_config().flags("model_name", "lora", *(set(AS_TRAINED) - config.typed))
    run = dataclasses.replace(run, config=config.with_flags(**recorded))
    return open_trained(run, choose_round(run, config.io.round))


def open_trained(run: RunFolder, number: int) -> ModelSource:
    """The Solver as a round left it. The adapter that the run began with is in that, and need not be there."""
    base = open_model(run.config.with_flags(adapter=""), run)
    run.check_inputs({"model or revision": base.pretrained.revision} | base.pretrained.digests)
    return base.after_round(run, number)


def _is_run_folder(name: str) -> bool:
    return exists(as_path(name) / "run.json") and not exists(as_path(name) / "config.json")


def _open_chat(config: Config, base: PretrainedModel, run: RunFolder | None, trains: bool) -> tuple[Config, Chat]:
    """The chat, and the flags with those that an export brings along. A run that has work keeps its own."""
    has_work = run and run.recorded_inputs()
    began, kept = (run.manifest()["model"], run.recorded_config().flags(*AS_TRAINED)) if run and has_work else ({}, {})
    trained, defaults = how_it_was_trained(config.model.adapter, base), Config().flags(*AS_TRAINED)
    # A flag file may spell out every default, so only the command line itself can ask for one.
    unset = {name for name, value in config.flags(*AS_TRAINED).items() if value == defaults[name] != kept.get(name)}
    brought = {
        name: value for name, value in trained.flags.items() if name in unset - config.typed and value != defaults[name]
    }
    if brought:
        say(f"Note: taking the {', '.join(f'--{name}' for name in brought)} that {trained.name} was trained with.")
    config = config.with_flags(**brought)
    own = config.model
    has_no_system_prompt = not (own.system_prompt or kept.get("system_prompt"))
    if chat := former_chat(base, own, began, has_no_system_prompt and (trains or "system_prompt" not in config.typed)):
        return config, chat
    template = began.get("chat_template", trained.template)
    chat = Chat(base, own.renderer_name, own.system_prompt, template, own.max_prompt_tokens)
    is_free_to_choose = own.renderer_name == "auto" and "renderer_name" not in config.typed and not has_work
    if trains and config.rollouts.gives_hints and is_free_to_choose and "enable_thinking" in chat.own_template:
        # The answers that teach a hint are short, and would end before the thinking does.
        say("Note: thinking is turned off. To keep it, give --renderer_name=auto and a high --solver_max_tokens.")
        template = with_thinking(chat.own_template, False)
        chat = Chat(base, own.renderer_name, own.system_prompt, template, own.max_prompt_tokens)
    return config, chat


def _check_lora_targets(config: Config, architecture: Architecture) -> None:
    targets = config.lora.lora_targets
    lacking = [name for name in targets if name not in architecture.matrices]
    own = f"LoRA can change {', '.join(architecture.matrices)}"
    is_typed = "lora_targets" in config.typed
    if not architecture.matrices_for(targets) or (is_typed and len(lacking) == len(targets)):
        raise UserError(f"--lora_targets names no matrix of this model. In it, {own}.")
    if len(lacking) == len(targets):
        say("Note: this model's MLPs are all routed experts, which LoRA leaves alone. It trains attention instead.")
    elif lacking and is_typed:
        say(f"Note: --lora_targets={','.join(lacking)} changes nothing in this model, where {own}.")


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
