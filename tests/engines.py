"""Policies and inputs for the engine's tests."""

import dataclasses
import math

import jax
import numpy as np

from gzero_jax.config import Config
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.fallback.policy import NumpyPolicy
from gzero_jax.io.progress import Progress
from gzero_jax.policy import Example, OptimizerStep, Request, RngKey, Role, SequenceGroup, StopRule, TokenLimits
from gzero_jax.policy.losses import DpoLoss, GrpoLoss
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from tests import tiny

NEVER = StopRule(frozenset())
MESHES = ["2,2,2", "1,8,1", "2,1,4"]


def load(folder, backend="jax", adapter=None, stop=NEVER, longest=256, mesh="1,1,1", distills=False, **flags):
    """`adapter` is a PEFT folder for the Solver."""
    model = PretrainedModel.open(str(folder))
    solver = adapter and PeftAdapter.open(adapter, model)
    if backend == "numpy":
        return NumpyPolicy(model, solver, stop, Progress(), flags.get("quantize", "none"))
    config = Config().with_flags(
        **{"dtype": "float32", "mesh": mesh, "decode_slots": 2, "micro_batch_tokens": 256} | flags
    )
    devices = jax.devices()[: math.prod(map(int, mesh.split(",")))]
    policy = JaxPolicy(
        model,
        ExecutionPlan.for_devices(config.engine, config.lora, model.architecture, limits(longest, distills), devices),
        stop,
        Progress(),
    )
    if solver:
        policy.set_adapter(Role.SOLVER, solver.factors, solver.scale)
    return policy


def changed(plan, hardware=None, **fields):
    """The plan with other fields, and with these fields of its hardware."""
    hardware = dataclasses.replace(plan.mesh_context.hardware, **hardware or {})
    contexts = {
        name: dataclasses.replace(getattr(plan, name), hardware=hardware)
        for name in ("mesh_context", "replica_context", "memory")
    }
    return dataclasses.replace(plan, **contexts, **fields)


def limits(longest, distills=False):
    return TokenLimits(longest, longest, longest, distills=distills)


def tokens(count, seed=0):
    return tuple(np.random.default_rng([seed, count]).integers(3, tiny.VOCAB, count).tolist())


def request(prompt, max_tokens, item=0, temperature=1.0, role=Role.SOLVER):
    return Request(role, prompt, max_tokens, temperature, RngKey(0, 1, "test", item))


def mixed_pairs():
    """Enough for several rows. Two pairs share a prompt, and one prompt and one answer are a single token."""
    lengths = [(20, 70, 9), (20, 3, 40), (1, 30, 31), (90, 1, 100), (45, 60, 80), (7, 12, 5)]
    return [SequenceGroup(tokens(p), (tokens(c, seed=1), tokens(r, seed=2))) for p, c, r in lengths]


def preferences(policy, pairs):
    return list(map(Example, pairs, policy.score(Role.SOLVER, pairs)))


def rollouts(policy):
    """Fixed tokens after one prompt, as if `policy` had sampled them."""
    prompt, answers = tokens(70), [tokens(length, seed=3) for length in (2, 50, 90, 33, 120, 7)]
    (logprobs,) = zip(*policy.score(Role.SOLVER, [SequenceGroup(prompt, (answer,)) for answer in answers]), strict=True)
    advantages = 0.5, -0.2, 0.1, -0.7, 0.05, 0.25
    return [
        Example(SequenceGroup(prompt, (a,)), (p,), adv) for a, p, adv in zip(answers, logprobs, advantages, strict=True)
    ]


def rollout(prompt, sample, advantage=1.0):
    return Example(SequenceGroup(prompt, (sample.token_ids,)), (sample.logprobs,), advantage)


def grpo_update(policy, examples, learning_rate):
    return policy.update(Role.SOLVER, examples, GrpoLoss(), OptimizerStep(learning_rate))


def dpo_update(policy, examples, beta, learning_rate):
    return policy.update(Role.SOLVER, examples, DpoLoss(beta), OptimizerStep(learning_rate))


def first_gradient(policy):
    """After one step, Adam's first moment is a tenth of the gradient."""
    return jax.tree.map(lambda moment: np.asarray(moment) * 10, policy.optimizer.mu)


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)
