"""Few shapes: what is packed into them, and that new lengths compile nothing."""

import jax
import numpy as np
import pytest

from gzero_jax.config import EngineConfig, LoraConfig
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.policy import Role, SequenceGroup, sample_all
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.scheduling.packing import pack
from tests import engines

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("mesh", ["1,1,1", pytest.param("2,2,2", marks=pytest.mark.slow)])
def test_new_lengths_and_later_steps_compile_nothing(mesh, random_model, random_adapter, caplog):
    policy = engines.load(random_model, adapter=random_adapter, mesh=mesh)

    def work(length):
        prompt = engines.tokens(length)
        samples = sample_all(policy, [engines.request(prompt, length + 5 * item, item) for item in range(5)])
        policy.reset_optimizer()
        engines.grpo_update(policy, [engines.rollout(prompt, sample, 1.0) for sample in samples], 1e-5 * length)
        if length > 10:
            pairs = [SequenceGroup(prompt, (samples[0].token_ids, samples[1].token_ids))]
            engines.dpo_update(policy, engines.preferences(policy, pairs), length / 7, 1e-6 * length)

    def compiled_by(action):
        caplog.clear()
        with jax.log_compiles():
            action()
        return [record.getMessage()[:60] for record in caplog.records if record.getMessage().startswith("Compiling")]

    work(10)
    policy.score(Role.SOLVER, engines.mixed_pairs())
    assert compiled_by(lambda: [work(length) for length in (11, 37, 70)]) == []
    assert compiled_by(lambda: jax.jit(lambda x: x + 1)(0))


@pytest.mark.parametrize("longest", [5, 512, 513, 1025, 18432])
def test_there_are_at_most_three_training_shapes(longest, random_model):
    architecture = PretrainedModel.open(str(random_model)).architecture
    lengths = ExecutionPlan.for_devices(
        EngineConfig(), LoraConfig(), architecture, engines.limits(longest), jax.devices()
    ).pack_lengths
    assert len(lengths) <= 3
    assert lengths[-1] >= longest


@pytest.mark.parametrize("repeats", [None, 16])
@pytest.mark.parametrize("seed", range(10))
def test_each_packed_token_sees_exactly_its_prompt_and_its_own_past(seed, repeats):
    rng = np.random.default_rng(seed)
    groups = [
        SequenceGroup(
            tuple(rng.choice(2, rng.choice([1, 2, 9, 30]), p=[0.9, 0.1]).tolist()),  # Prompts that branch anywhere.
            tuple(engines.tokens(int(n), seed=index) for n in rng.integers(1, 45, rng.integers(1, 3))),
        )
        for index in range(rng.integers(1, 40))
    ]
    seen = []
    for batch in pack(groups, dict(zip((32, 64, 96), rng.integers(1, 4, 3).tolist(), strict=True)), repeats):
        tokens, positions, visible_until, targets, unfolding = batch.packed
        assert batch.answer_tokens == sum(len(groups[p.group].answers[p.answer]) for p in batch.spans)
        for index, number, shard, span in batch.spans:
            prompt, answer = groups[index].prompt, groups[index].answers[number]
            visible = np.flatnonzero(visible_until[shard, : span.stop] >= span.stop)
            assert tuple(tokens[shard, visible]) == (*prompt, *answer[:-1])
            assert positions[shard, visible].tolist() == list(range(len(visible)))
            assert tuple(targets[shard, span]) == answer
            for at in visible if unfolding else ():
                past = unfolding.in_pack_BU[shard, : unfolding.in_sequences_BT[shard, at] + 1][
                    -1 - positions[shard, at] :
                ]
                assert past.tolist() == visible[visible <= at].tolist()
            for at in visible:
                assert np.flatnonzero(visible_until[shard, : at + 1] > at).tolist() == visible[visible <= at].tolist()
            seen.append((index, number))
    assert sorted(seen) == [(i, n) for i, group in enumerate(groups) for n in range(len(group.answers))]


def test_rollouts_share_their_prompt_within_a_row():
    (batch,) = pack([SequenceGroup(engines.tokens(200), (engines.tokens(10, seed),)) for seed in range(5)], {256: 1})
    assert len(batch.spans) == 5


def test_both_halves_of_delta_share_their_question_and_all_share_the_chat_header():
    header, answer, hint, footer = (engines.tokens(length) for length in (28, 10, 5, 3))
    questions = [(first, *engines.tokens(69)) for first in range(6)]
    groups = [SequenceGroup(header + q + more + footer, (answer,)) for q in questions for more in ((), hint)]
    # Two triples take 28 + 2 × (70 + 12 + 17) = 226 tokens. Unshared, two halves would fill the row.
    assert [len(batch.spans) for batch in pack(groups, {226: 1})] == [4, 4, 4]
