"""GRPO and DPO against the same steps written on torch and PEFT."""

import collections
import dataclasses
import math
import re

import jax
import numpy as np
import peft
import pytest
import torch

from gzero_jax.engine.training.objective import Objective
from gzero_jax.engine.training.step import add_gradient
from gzero_jax.errors import UserError
from gzero_jax.model.lora import fresh_factors
from gzero_jax.policy import Example, OptimizerStep, Role, SequenceGroup, sample_all
from gzero_jax.policy.losses import DpoLoss, GrpoLoss
from gzero_jax.pretrained.architecture import HEAD
from gzero_jax.scheduling.packing import pack
from tests import engines, tiny

pytestmark = pytest.mark.integration

BETA, DECAY, RATES = 2.0, 1.0, (1e-3, 7e-4, 3e-4)


def factors(peer, read=lambda parameter: parameter):
    """In the order of an adapter's leaves."""
    found = collections.defaultdict(list)
    for path, parameter in peer.named_parameters():
        if lora := re.search(r"(\w+)\.lora_([AB])", path):
            found[lora.groups()].append(read(parameter).detach().numpy().copy())
    return [found[key][0] if key[0] == HEAD else np.stack(found[key]) for key in sorted(found)]


def grpo_steps(policy, peer):
    rollouts = engines.rollouts(policy)
    sampled = [tiny.torch_logprobs(peer, r.group.prompt, r.group.answers[0]).detach() for r in rollouts]

    def loss():
        ratios = [
            (tiny.torch_logprobs(peer, r.group.prompt, r.group.answers[0]) - s).exp()
            for r, s in zip(rollouts, sampled, strict=True)
        ]
        return -sum(ratio.sum() * r.advantage for ratio, r in zip(ratios, rollouts, strict=True))

    return lambda rate: engines.grpo_update(policy, rollouts, rate), loss


def dpo_steps(policy, peer, nll_weight=0, weight_decay=0):
    pairs = [*engines.mixed_pairs(), SequenceGroup(engines.tokens(30), (engines.tokens(110), engines.tokens(70)))]
    preferences = engines.preferences(policy, pairs)

    def means():
        return torch.stack(
            [torch.stack([tiny.torch_logprobs(peer, p.prompt, a).mean() for a in p.answers]) for p in pairs]
        )

    reference = means().detach()

    def loss():
        chosen, rejected = (means() - reference).T
        return -torch.nn.functional.logsigmoid(BETA * (chosen - rejected)).mean() - nll_weight * means()[:, 0].mean()

    return lambda rate: policy.update(
        Role.SOLVER, preferences, DpoLoss(BETA, nll_weight), OptimizerStep(rate, weight_decay)
    ), loss


def regularised_dpo_steps(policy, peer):
    return dpo_steps(policy, peer, nll_weight=0.3, weight_decay=DECAY)


# Under the last plan, a pair's answers are packed apart, and packs pass through the MLP in chunks.
PLANS = {
    "saved": {},
    "recomputed": {"saved_lengths": ()},
    "split": {"pack_lengths": (192,), "saved_lengths": (), "hardware": {"attention_block": 64, "shortest_pack": 64}},
}


@pytest.mark.parametrize(
    ("steps", "plan"),
    [
        pytest.param(steps, plan, marks=() if row == column else pytest.mark.slow)
        for row, steps in enumerate([dpo_steps, grpo_steps, regularised_dpo_steps])
        for column, plan in enumerate(PLANS)
    ],
)
def test_losses_gradients_and_three_updates_match_peft(steps, plan, random_model, random_adapter):
    policy = engines.load(random_model, adapter=random_adapter)
    assert policy.plan.saved_lengths == (256,)
    assert_trains_as_peft(policy, plan, steps, random_model, random_adapter)


def assert_trains_as_peft(policy, plan, steps, model, adapter):
    policy.take_plan(engines.changed(policy.plan, **PLANS[plan]))
    peer = peft.PeftModel.from_pretrained(tiny.load_torch(model), adapter, is_trainable=True)
    groups = [{"params": [p for name, p in peer.named_parameters() if f"lora_{letter}" in name]} for letter in "AB"]
    groups[1]["weight_decay"] = DECAY if steps is regularised_dpo_steps else 0
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, weight_decay=0)
    start = factors(peer)
    our_step, their_loss = steps(policy, peer)

    for step, rate in enumerate(RATES):
        update, loss = our_step(rate), their_loss()
        optimizer.zero_grad()
        loss.backward()
        assert update.loss == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
        if step == 0:
            gradients = jax.tree.leaves(engines.first_gradient(policy))
            for ours, theirs in zip(gradients, factors(peer, lambda parameter: parameter.grad), strict=True):
                assert engines.relative_error(ours, theirs) < 1e-4
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()

    for ours, theirs, before in zip(jax.tree.leaves(policy.adapters[Role.SOLVER]), factors(peer), start, strict=True):
        assert engines.relative_error(ours - before, theirs - before) < 2e-3


def test_a_frozen_first_factor_stays_and_the_second_moves_as_before(random_model, random_adapter):
    free, frozen = (engines.load(random_model, adapter=random_adapter) for _ in range(2))
    before = frozen.adapters[Role.SOLVER]
    for policy, step in ((free, OptimizerStep(1e-3)), (frozen, OptimizerStep(1e-3, freeze_a=True))):
        policy.update(Role.SOLVER, engines.preferences(policy, engines.mixed_pairs()), DpoLoss(BETA), step)
    for name, lora in frozen.adapters[Role.SOLVER].items():
        moved = free.adapters[Role.SOLVER][name]
        assert np.array_equal(lora.a, before[name].a) and not np.array_equal(lora.a, moved.a)
        assert np.array_equal(lora.b, moved.b) and not np.array_equal(lora.b, before[name].b)


def test_the_first_dpo_loss_is_ln_2(random_model, random_adapter):
    policy = engines.load(random_model, adapter=random_adapter)
    update = engines.dpo_update(policy, engines.preferences(policy, engines.mixed_pairs()), BETA, 1e-5)
    assert update.loss == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("temperature", [0.7, 1.0])
def test_the_first_grpo_ratio_is_1_at_any_temperature(temperature, random_model, random_adapter):
    policy, prompt = engines.load(random_model, adapter=random_adapter), engines.tokens(70)
    samples = sample_all(policy, [engines.request(prompt, 40, item, temperature) for item in range(4)])
    update = engines.grpo_update(policy, [engines.rollout(prompt, sample, 1.0) for sample in samples], 1e-5)
    for sample, (trained,) in zip(samples, update.logprobs, strict=True):
        np.testing.assert_allclose(np.exp(trained - sample.logprobs), 1, atol=1e-4)


def test_a_fresh_adapter_is_the_base_with_a_uniform_first_factor(random_model):
    architecture = engines.load(random_model).decoder.architecture
    fresh = fresh_factors(architecture, 32, np.random.default_rng(0))
    assert sorted(fresh) == sorted(tiny.MATRICES)
    for a, b in fresh.values():
        assert not b.any()
        assert np.abs(a).max() * math.sqrt(a.shape[-1]) == pytest.approx(1, abs=0.01)


def test_an_update_at_the_papers_rate_survives_bfloat16_in_sampler_and_trainer(random_model):
    policy = engines.load(random_model, dtype="bfloat16")
    policy.set_adapter(Role.SOLVER, fresh_factors(policy.architecture, 32, np.random.default_rng(0)), 1.0)
    requests = [engines.request(engines.tokens(9, seed), 1, temperature=0, item=seed) for seed in range(48)]
    before = sample_all(policy, requests)
    rollouts = [engines.rollout(request.prompt, sample, 1.0) for request, sample in zip(requests, before, strict=True)]
    groups = [rollout.group for rollout in rollouts]
    scored_before = np.ravel(policy.score(Role.SOLVER, groups))
    for _ in range(20):
        engines.grpo_update(policy, rollouts, 1e-5)

    by_trainer = np.mean(np.ravel(policy.score(Role.SOLVER, groups)) - scored_before)
    by_sampler = np.mean(
        [new.logprobs - old.logprobs for new, old in zip(sample_all(policy, requests), before, strict=True)]
    )
    assert by_trainer > 0.02
    assert by_sampler == pytest.approx(by_trainer, rel=0.1)


def test_a_gradient_that_is_not_finite_is_not_applied(random_model, random_adapter):
    policy = engines.load(random_model, adapter=random_adapter)
    before = policy.adapters[Role.SOLVER]
    with pytest.raises(UserError, match="not finite"):
        engines.grpo_update(policy, [dataclasses.replace(engines.rollouts(policy)[0], advantage=math.inf)], 1e-3)
    assert policy.adapters[Role.SOLVER] is before


def test_training_never_holds_the_logits_or_the_attention_scores_of_a_row(tmp_path):
    length, vocab = 8192, 32768
    policy = engines.load(tiny.save_model(tmp_path, "llama", vocab_size=vocab), longest=length)
    policy.set_adapter(Role.SOLVER, fresh_factors(policy.architecture, 4, np.random.default_rng(0)), 1.0)
    group = SequenceGroup((1,), ((1,) * length,))
    (batch,) = pack([group], {length: 1})
    adapter = policy.adapters[Role.SOLVER]
    arguments = (
        policy.plan.mesh_context,
        False,
        policy.decoder,
        adapter,
        adapter,
        batch.packed,
        Objective.of(GrpoLoss(), [Example(group, (np.zeros(length),))], (1, length), batch.spans, {}),
    )
    scratch = add_gradient.trace(*arguments).lower().compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4 * length * length // 2 < 4 * length * vocab
