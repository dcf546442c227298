"""The phases of a round, outside of a run folder."""

from gzero_jax.config import Config
from gzero_jax.engine.start import start_policy, starting_adapters
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress, say
from gzero_jax.method.context import RoundContext
from gzero_jax.method.trainer import Trainer
from gzero_jax.plugin import Plugin
from gzero_jax.policy import Role
from gzero_jax.runs.describe import describe_metrics
from gzero_jax.session.data.material import UserFiles
from gzero_jax.session.limits import run_limits
from gzero_jax.session.model import open_model


def load_context(config: Config) -> RoundContext:
    plugin = Plugin.load(config.rollouts.plugin, config.functions, Hosts())
    model = open_model(config, trains=True)
    material, _ = UserFiles.read(config.rollouts).encode(model.chat)
    plan = model.plan_execution(run_limits(config, model.chat.context_length, material.longest_prompt), Hosts())
    adapters = starting_adapters(config.lora, config.model.seed, model.pretrained.architecture)
    policy = start_policy(model.pretrained, plan, model.chat.stop_rule, Progress(), adapters, list(Role))
    return RoundContext(
        policy,
        model.chat,
        config.rollouts,
        material,
        config.model.seed,
        round=1,
        reward=plugin.reward,
        keep=plugin.keep,
    )


def train(trainer: Trainer) -> None:
    trainer.prepare()
    for index in range(trainer.num_steps):
        say(f"step {index}: {describe_metrics(trainer.step(index))}")
