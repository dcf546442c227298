"""One round of G-Zero."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from gzero_jax.method.context import RoundContext
from gzero_jax.method.objectives.dpo import DpoTrainer, encode_pairs
from gzero_jax.method.pool.build import build_pairs, build_pool
from gzero_jax.method.proposer.grpo import GrpoTrainer
from gzero_jax.method.trainer import Trainer

_T = TypeVar("_T")


class Runner(Protocol):
    """Carries out the stages of a round, each under its name in the run folder."""

    def train(self, stage: str, trainer: Trainer) -> None: ...

    def compute(self, stage: str, function: Callable[..., _T], *arguments: Any) -> _T: ...


def run_round(context: RoundContext, runner: Runner, before_dpo: Callable[[], None] = lambda: None) -> None:
    """Plays a round. The Solver stays as it is until `before_dpo` has been called."""
    config = context.config

    # Phase 1: the Proposer learns to write questions with hints that move the Solver.
    if config.grpo.run_phase1 and context.material.needs_proposer:
        runner.train("challenger", GrpoTrainer(context))

    # Phase 2: it fills a pool, and the entries inside the δ window become preference pairs.
    pool = runner.compute("pool", build_pool, context)
    pairs = runner.compute("pairs", build_pairs, context, pool.entries).pairs

    # Phase 3: the Solver learns to give its hinted answers without the hint.
    before_dpo()
    runner.train("solver", DpoTrainer(context.policy, encode_pairs(pairs, context.chat), config.dpo, context.validate))
