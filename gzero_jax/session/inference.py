"""Loading a model's weights to sample and score with it."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import Progress
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.policy import Backend, Role, TokenLimits
from gzero_jax.runs.resume.policy import ResumablePolicy
from gzero_jax.session.model import ModelSource

BASE_ROLE = Role.PROPOSER
"""`load_policy` gives this role no adapter, so it is the base model, and can share a batch with the Solver."""


def load_policy(model: ModelSource, hosts: Hosts, limits: TokenLimits, progress: Progress | None = None) -> Backend:
    """Loads the weights on `--backend`, with the model's adapter as the Solver."""
    config, stop_rule = model.config, model.chat.stop_rule
    progress = progress or Progress()
    if config.engine.backend == "numpy":
        from gzero_jax.fallback.policy import NumpyPolicy

        return NumpyPolicy(model.pretrained, model.adapter, stop_rule, progress, config.engine.quantize)
    from gzero_jax.engine.start import start_policy

    plan = model.plan_execution(limits, hosts)
    if hosts.count > 1:
        hosts.check_same(model.identity)
    adapters = {Role.SOLVER: model.adapter} if model.adapter else {}
    return start_policy(model.pretrained, plan, stop_rule, progress, adapters, (), hosts, config.profile_folder)


def raise_limits(policy: Backend, model: ModelSource, hosts: Hosts, limits: TokenLimits) -> bool:
    """Makes a loaded policy take longer work. False if its weights have to be loaded anew for that."""
    if model.config.engine.backend == "numpy":
        return True
    from gzero_jax.engine.policy import JaxPolicy

    assert isinstance(policy, JaxPolicy)
    return policy.take_plan(model.plan_execution(limits, hosts))


def is_on_an_accelerator(policy: Backend) -> bool:
    plan = getattr(policy, "plan", None)  # NumPy's has none.
    return plan is not None and plan.mesh_context.hardware.platform != "cpu"


def give_memory_back() -> None:
    """Frees the policies that are no longer in use, which lie in reference cycles."""
    if "gzero_jax.engine.policy" in sys.modules:
        from gzero_jax.engine.mesh.hardware import release_freed_memory

        gc.collect()
        release_freed_memory()


@contextlib.contextmanager
def resumable_solver(
    model: ModelSource, label: str, max_tokens: int, unfinished: SharedPath
) -> Iterator[ResumablePolicy]:
    """Loads the Solver, and saves its samples until the block ends."""
    progress = Progress()
    progress.stage = label
    limits = model.answer_limits(max_tokens)
    policy = ResumablePolicy(load_policy(model, unfinished.hosts, limits, progress), progress, model.config.run)
    with policy.saving_to(unfinished, {}):
        yield policy
