import dataclasses
from collections import Counter, deque

import jax
import numpy as np
import pytest
import torch
from scipy import stats

from gzero_jax.check.measurements import random_adapter as adapter_for
from gzero_jax.engine.sampling import decoding, replica
from gzero_jax.engine.sampling.sample_token import sample_token
from gzero_jax.fallback.policy import NumpyPolicy
from gzero_jax.io.progress import Progress
from gzero_jax.policy import Role, SequenceGroup, StopRule, sample_all
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from tests import engines, tiny

pytestmark = pytest.mark.integration


def mixed_requests():
    """Prompts that end before, on and after a page's edge, some of them repeated."""
    lengths = [(1, 9), (64, 70), (65, 5), (65, 80), (130, 40), (130, 3), (130, 100), (20, 1), (200, 56), (20, 33)]
    return [
        engines.request(engines.tokens(p), limit, item, (1.0, 0.7, 0)[item % 3])
        for item, (p, limit) in enumerate(lengths)
    ]


def assert_same(samples, expected):
    assert [sample.token_ids for sample in samples] == [sample.token_ids for sample in expected]
    for sample, other in zip(samples, expected, strict=True):
        np.testing.assert_allclose(sample.logprobs, other.logprobs, atol=1e-4)


@pytest.fixture(scope="module")
def alone(random_model):
    policy = engines.load(random_model)
    return [sample_all(policy, [request])[0] for request in mixed_requests()]


@pytest.mark.parametrize(
    "flags",
    [{}, {"decode_slots": 6}, {"decode_slots": 6, "cache_tokens": 320}, {"mesh": "1,8,1"}, {"mesh": "2,1,4"}],
    ids=str,
)
def test_a_sample_depends_on_neither_batch_nor_cache_nor_mesh(flags, random_model, alone):
    """tests/families/test_independence.py has a mesh with all three axes."""
    assert_same(sample_all(engines.load(random_model, **flags), mixed_requests()[::-1])[::-1], alone)


def test_a_full_cache_preempts_and_the_sample_goes_on_unchanged(random_model):
    requests = [engines.request(engines.tokens(10, seed=item), 200, item) for item in range(3)]
    cramped = engines.load(random_model, decode_slots=6, cache_tokens=320)
    assert_same(sample_all(cramped, requests), sample_all(engines.load(random_model), requests))
    assert cramped.sampler.progress.tokens["prefilled"] > 3 * 9


def test_each_part_of_the_key_changes_the_sample(random_model):
    first = engines.request(engines.tokens(5), 12)
    changes = [{}, {"seed": 1}, {"round": 2}, {"stage": "other"}, {"item": 1}]
    requests = [dataclasses.replace(first, key=first.key._replace(**change)) for change in changes]
    assert len({sample.token_ids for sample in sample_all(engines.load(random_model), requests)}) == 5


def test_a_shared_prompt_is_prefilled_once(random_model):
    policy = engines.load(random_model)
    sample_all(policy, [engines.request(engines.tokens(150), 5 + item, item) for item in range(12)])
    assert policy.sampler.progress.tokens["prefilled"] == 149


@pytest.mark.parametrize("flags", [{"decode_slots": 6}, {"decode_slots": 12, "mesh": "2,1,4"}], ids=str)
def test_a_shared_prefix_is_prefilled_once_and_changes_no_sample(flags, random_model):
    prompts = [engines.tokens(180, item // 20) + engines.tokens(3 + item % 7, 9 + item) for item in range(40)]
    requests = [engines.request(prompt, 3 + item % 11, item) for item, prompt in enumerate(prompts)]
    policy = engines.load(random_model, **flags)
    together = sample_all(policy, requests)
    # A prompt that is admitted with the first of its kind shares only whole pages: 128 of the 180 tokens.
    assert policy.sampler.progress.tokens["prefilled"] < 0.45 * sum(map(len, prompts))
    assert_same(together, [sample_all(policy, [request])[0] for request in requests])


def test_fewer_calls_wait_on_the_devices_than_deadlock_several_cpu_devices(random_model, monkeypatch):
    policy, events = engines.load(random_model, decode_slots=64), []
    for module, name in ((decoding, "prefill"), (replica, "copy_page"), (jax, "block_until_ready")):
        spied = getattr(module, name)
        mark = " " if module is jax else "x"
        monkeypatch.setattr(module, name, lambda *given, spied=spied, mark=mark: events.append(mark) or spied(*given))
    sample_all(policy, [engines.request(engines.tokens(70), 1, item) for item in range(64)])
    assert events.count("x") == 64 and max(map(len, "".join(events).split())) < 31


def test_two_roles_decode_side_by_side_and_requests_may_follow(random_model, random_adapter):
    policy = engines.load(random_model, adapter=random_adapter)
    base, adapted = (
        [engines.request(engines.tokens(70), 10 + 9 * item, item, role=role) for item in range(3)] for role in Role
    )
    queue, together = deque(base), {}
    for request, sample in policy.sample(queue, set(Role)):
        together[request] = sample
        if request.role is Role.PROPOSER:
            queue.append(adapted[request.key.item])
    assert_same([together[request] for request in base], sample_all(policy, base))
    assert_same([together[request] for request in adapted], sample_all(policy, adapted))
    assert together[base[2]].token_ids != together[adapted[2]].token_ids


@pytest.mark.parametrize("skips_unused", [True, False])
def test_adapters_of_other_ranks_and_matrices_share_a_batch(skips_unused, random_model):
    policy = engines.load(random_model, decode_slots=6)
    policy.take_plan(engines.changed(policy.plan, hardware={"skips_unused_lora": skips_unused}))
    narrow, wide = (adapter_for(policy.architecture, rank).factors for rank in (2, 5))
    adapters = {Role.PROPOSER: {name: narrow[name] for name in ("v_proj", "down_proj")}, Role.SOLVER: wide}
    for role, factors in adapters.items():
        policy.set_adapter(role, factors, 8.0)
    # The Solver's answer is the longer one, so the batch goes from both adapters to one.
    requests = [engines.request(engines.tokens(70), 9 + 40 * item, item, role=role) for item, role in enumerate(Role)]
    for request, sample in zip(requests, sample_all(policy, requests), strict=True):
        group = SequenceGroup(request.prompt, (sample.token_ids,))
        own, base = (
            NumpyPolicy(PretrainedModel.open(str(random_model)), adapter, engines.NEVER, Progress()).score(
                Role.SOLVER, [group]
            )[0][0]
            for adapter in (PeftAdapter(adapters[request.role], 8.0, ""), None)
        )
        assert np.abs(sample.logprobs - own).max() < 1e-4 < 1e-2 < np.abs(sample.logprobs - base).max()


@pytest.mark.parametrize("solver_is_the_base", [True, False])
def test_an_adapter_that_no_row_takes_is_never_multiplied(solver_is_the_base, random_model):
    policy, requests = engines.load(random_model), [engines.request(engines.tokens(70), 9)]
    factors = adapter_for(policy.architecture, 4).factors
    policy.set_adapter(Role.PROPOSER, factors, 1.0)
    policy.set_adapter(Role.SOLVER, {name: (a, b * (not solver_is_the_base)) for name, (a, b) in factors.items()}, 1.0)
    expected = sample_all(policy, requests)
    policy.set_adapter(Role.PROPOSER, {name: (a, b * np.nan) for name, (a, b) in factors.items()}, 1.0)
    assert_same(sample_all(policy, requests), expected)


def test_a_prompt_that_spans_chunks_of_prefill_gives_the_same_sample(random_model, alone):
    policy = engines.load(random_model, decode_slots=6)
    hardware = {"prefill_chunk": 48, "attention_block": 16}
    policy.take_plan(engines.changed(policy.plan, hardware=hardware))
    assert_same(sample_all(policy, mixed_requests()), alone)


@pytest.mark.parametrize("backend", ["jax", "numpy"])
def test_every_end_token_and_a_stop_text_end_a_sample_at_once(backend, random_model):
    requests = [engines.request(engines.tokens(5), 40, item) for item in range(4)]
    endless = [sample.token_ids for sample in sample_all(engines.load(random_model, backend), requests)]
    # One end token falls in the first dispatch and one in the second, and no other sample holds either.
    once = [token for token, count in Counter(sum(endless, ())).items() if count == 1]
    end_tokens = frozenset(next(t for t in tokens if t in once) for tokens in (endless[0][3:], endless[1][33:]))
    rule = StopRule(end_tokens, lambda answer: tuple(answer[-2:]) == endless[2][6:8])
    ends = [next((n for n in range(1, 41) if rule(tokens[:n])), None) for tokens in endless]
    assert len({tokens[end - 1] for tokens, end in zip(endless, ends, strict=True) if end}) >= 3

    samples = sample_all(engines.load(random_model, backend, stop=rule), requests)
    assert [sample.token_ids for sample in samples] == [tokens[:end] for tokens, end in zip(endless, ends, strict=True)]
    assert [sample.finish_reason for sample in samples] == ["stop" if end else "length" for end in ends]


def fits(drawn, logits, temperature):
    """The p-value of a chi-square test, with the rare tokens pooled."""
    expected = torch.softmax(torch.as_tensor(logits).double() / temperature, -1).numpy() * len(drawn)
    bins = np.where(expected < 5, len(expected), np.arange(len(expected)))
    used = np.unique(bins)
    return stats.chisquare(
        np.bincount(bins[drawn], minlength=used[-1] + 1)[used], np.bincount(bins, expected)[used]
    ).pvalue


@pytest.mark.parametrize("backend", [pytest.param("jax", marks=pytest.mark.slow), "numpy"])
def test_sampled_tokens_follow_the_model_at_the_set_temperature(backend, random_model):
    prompt, policy = engines.tokens(3), engines.load(random_model, backend, decode_slots=6)
    samples = sample_all(policy, [engines.request(prompt, 1, item, 0.7) for item in range(1500)])
    drawn = np.array([sample.token_ids[0] for sample in samples])
    logits = tiny.load_torch(random_model)(torch.tensor([prompt])).logits[0, -1].detach()
    assert fits(drawn, logits, 0.7) > 1e-3
    assert fits(drawn, logits, 1.0) < 1e-6


@pytest.mark.parametrize("temperature", [0.3, 1.0, 1.6])
def test_the_two_level_draw_is_exact(temperature):
    logits = np.random.default_rng(0).normal(0, 1.5, 700).astype(np.float32) - np.arange(700, dtype=np.float32) / 300
    keys = jax.random.split(jax.random.key(0), 30_000)
    drawn, logprobs = jax.jit(jax.vmap(sample_token, (None, None, 0)))(logits, temperature, keys)
    assert fits(np.asarray(drawn), logits, temperature) > 1e-3
    np.testing.assert_allclose(logprobs, torch.tensor(logits).log_softmax(-1).numpy()[np.asarray(drawn)], atol=1e-5)


def test_each_position_gets_fresh_random_numbers(random_model):
    (sample,) = sample_all(engines.load(random_model), [engines.request(engines.tokens(3), 100, temperature=1e4)])
    assert len(set(sample.token_ids)) > 75


@pytest.mark.optimised
@pytest.mark.parametrize("length", [pytest.param(16384, marks=pytest.mark.slow), 8192])
def test_the_longest_answer_is_sampled_and_agrees_with_the_scorer(length, tmp_path):
    folder = tiny.save_model(tmp_path, "llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    policy, prompt = engines.load(folder, longest=length + 128), engines.tokens(100)
    (sample,) = sample_all(policy, [engines.request(prompt, length)])
    assert len(sample.token_ids) == length
    np.testing.assert_allclose(
        policy.score(Role.SOLVER, [SequenceGroup(prompt, (sample.token_ids,))])[0][0], sample.logprobs, atol=1e-4
    )
