"""Draft tokens change how many steps a sample takes, and nothing else."""

import dataclasses
import functools
from collections import Counter, deque
from unittest import mock

import jax
import numpy as np
import pytest

from gzero_jax.engine.sampling.ngram import propose
from gzero_jax.policy import Role, StopRule, sample_all
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.scheduling.config import SchedulerConfig
from gzero_jax.scheduling.drafts import with_drafts
from gzero_jax.text.chat import Chat
from tests import engines, tiny
from tests.engine.test_sampler import assert_same

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("history", "guesses"),
    [
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 1], [2]),
        ([7, 1, 2, 3, 9, 1, 5, 7, 1], [2, 3]),
        ([1, 2, 9, 1, 3, 8, 1], [3]),
        ([4, 5] * 4, [4, 5, 4, 5, 4, 5, 4, 5]),
    ],
)
def test_a_draft_follows_the_longest_match_and_then_the_latest(history, guesses):
    padded = np.full(16, 1, np.int32)  # What lies past the length is left over from rejected drafts.
    padded[: len(history) + 2] = [-1, -1, *history]
    proposed, worth = jax.jit(propose, static_argnums=2)(padded, len(history) + 2, 8)
    assert proposed[:worth].tolist() == guesses


@pytest.fixture(scope="module", autouse=True)
def _drafts_are_free():
    """In so small a model, reading the cache again would cost more than the step that a draft saves."""
    of = SchedulerConfig.of
    with mock.patch.object(SchedulerConfig, "of", lambda *given: of(*given)._replace(context_cost=0)):
        yield


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """A model of six tokens, on which a draft is often right and often wrong. Its Solver has an adapter."""
    model = tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3", vocab_size=6)
    return functools.partial(engines.load, model, adapter=tiny.save_random_lora(model, tmp_path_factory.mktemp("lora")))


def prompt_of(length):
    return tuple(token % 6 for token in engines.tokens(length))


def repetitive():
    roles = list(Role)
    return [
        engines.request(prompt_of(prompt), limit, item, (0, 0.3, 0.7)[item % 3], roles[item % 2])
        for item, (prompt, limit) in enumerate([(5, 250), (64, 190), (70, 131), (70, 7), (20, 200), (1, 255)])
    ]


@pytest.fixture(scope="module")
def plain(load):
    policy = load(draft_tokens=0)
    samples = sample_all(policy, repetitive())
    assert not any(sample.accepted_drafts for sample in samples)
    return samples


@pytest.mark.parametrize(
    "flags",
    [
        {"decode_slots": 16},
        {"decode_slots": 6, "cache_tokens": 384},
        pytest.param({"decode_slots": 16, "mesh": "2,2,2"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_drafts_give_the_samples_of_plain_decoding(flags, load, plain):
    samples = sample_all(load(**flags), repetitive())
    assert_same(samples, plain)
    assert sum(sample.accepted_drafts for sample in samples) > 100


def test_sequences_that_wait_for_anothers_drafts_give_the_same_samples(load, plain, monkeypatch):
    of, waited = SchedulerConfig.of, []

    def noting(sequences, config):
        schedule = with_drafts(sequences, config)
        waited.append(len(sequences[0]) - len(schedule.sequences[0]))
        return schedule

    monkeypatch.setattr(SchedulerConfig, "of", lambda *given: of(*given)._replace(slots_per_read=16, context_cost=1))
    monkeypatch.setattr("gzero_jax.scheduling.scheduler.with_drafts", noting)
    assert_same(sample_all(load(decode_slots=16), repetitive()), plain)
    assert any(waited)


def test_a_sample_takes_a_step_for_each_token_that_was_no_draft(load):
    policy = load(decode_slots=16)
    (sample,) = sample_all(policy, repetitive()[:1])
    assert policy.counters().decode_steps == len(sample.token_ids) - sample.accepted_drafts < 125


def test_a_stop_inside_an_accepted_draft_ends_the_sample(load, plain):
    requests, tokens = repetitive(), plain[0].token_ids
    policy = load(decode_slots=16, stop=StopRule(frozenset(), lambda answer: len(answer) == 77))
    assert [each.token_ids for each in sample_all(policy, requests)] == [each.token_ids[:77] for each in plain]
    # Each prompt ends with more of the greedy answer, whose earlier stop tokens the drafts then run through.
    requests = [
        engines.request(requests[0].prompt + tokens[:cut], 30, cut, 0, requests[0].role) for cut in range(100, 200, 4)
    ]
    stop = Counter(tokens[100:]).most_common(2)[1][0]
    policy = load(decode_slots=16, stop=StopRule(frozenset({stop})))
    samples = [sample_all(policy, [request])[0] for request in requests]
    for request, sample in zip(requests, samples, strict=True):
        cut = request.key.item
        assert sample.token_ids == tokens[cut : (*tokens, stop).index(stop, cut) + 1][:30]
    assert policy.counters().decode_steps == sum(len(each.token_ids) - each.accepted_drafts for each in samples)
    assert any(each.accepted_drafts and each.finish_reason == "stop" for each in samples)


def test_an_answer_is_aborted_at_the_token_that_makes_it_too_long(load, plain):
    rule = StopRule(frozenset(), fewest_chars=lambda _: 3)
    policy = load(decode_slots=16, stop=rule)
    samples = sample_all(policy, [dataclasses.replace(request, max_chars=300) for request in repetitive()])
    assert [sample.token_ids for sample in samples] == [sample.token_ids[:101] for sample in plain]
    assert [sample.finish_reason for sample in samples] == ["abort"] * 3 + ["length"] + ["abort"] * 2


@pytest.mark.parametrize("flags", [{"decode_slots": 16}, {"decode_slots": 6, "cache_tokens": 384}], ids=str)
def test_the_background_goes_on_from_call_to_call_and_samples_no_token_twice(flags, load, plain):
    policy, ended = load(**flags), {}
    queue = deque(dataclasses.replace(request, on_end=ended.__setitem__) for request in repetitive())
    calls = 0
    while queue:
        calls += 1
        queue.append(engines.request(prompt_of(9), 20))
        samples = policy.sample(queue, {Role.SOLVER})
        next(samples)
        samples.close()
    assert_same([ended[request] for request in repetitive()], plain)
    assert calls > 2
    assert policy.sampler.progress.tokens["sampled"] == 20 * calls + sum(len(each.token_ids) for each in plain)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.optimised
def test_the_real_model_gives_the_same_tokens_in_fewer_steps(temperature, real_model):
    chat = Chat(PretrainedModel.open(real_model), "auto")
    texts = "Write the word 'tea' twenty times.", "List five rivers. Begin each line with 'A long river is'."
    requests = [engines.request(chat.prompt(text), 80, item, temperature) for item, text in enumerate(texts)]
    plain, drafted = (
        sample_all(engines.load(real_model, decode_slots=16, draft_tokens=count), requests) for count in (0, 15)
    )
    assert_same(drafted, plain)
    assert sum(sample.accepted_drafts for sample in drafted) > 10
