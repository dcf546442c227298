"""Top log-probabilities and the distillation loss: against torch and PEFT, on a mesh, and for the accelerators."""

import dataclasses
import logging
import re

import jax
import numpy as np
import pytest
import torch

from gzero_jax.check.measurements import random_adapter as adapter_for
from gzero_jax.config import Config
from gzero_jax.engine.sampling.sample_token import top_tokens
from gzero_jax.engine.start import plan_execution, start_policy
from gzero_jax.io.progress import Progress
from gzero_jax.policy import TOP_TOKENS, Example, OptimizerStep, Role, SequenceGroup, TokenLimits
from gzero_jax.policy.losses import DistillLoss
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.session.limits import run_limits
from tests import engines, tiny
from tests.engine import test_collectives, test_lowering, test_memory
from tests.engine.test_training import assert_trains_as_peft, dpo_steps, grpo_steps

pytestmark = pytest.mark.integration
slow = pytest.mark.slow

HINT = engines.tokens(40, seed=9)
# Each has a question, an answer, a weight, and whether it is only read. The first spans several chunks of the head.
LESSONS = [
    (engines.tokens(150), engines.tokens(570, seed=1), 1.0, False),
    (engines.tokens(20), engines.tokens(70, seed=2), 0.5, False),
    (engines.tokens(20), engines.tokens(1, seed=3), 2.0, False),
    (engines.tokens(7), engines.tokens(130, seed=4), 0.25, True),
]


def load(model, adapter, mesh="1,2,2", fully_sharded=False):
    policy = engines.load(model, adapter=adapter, mesh=mesh, micro_batch_tokens=768, distills=True)
    policy.take_plan(dataclasses.replace(policy.plan, fully_sharded=fully_sharded))
    return policy


def examples_of(policy, lessons=LESSONS, hint=HINT):
    teachers = policy.top_logprobs(Role.SOLVER, [SequenceGroup(hint + q, (a,)) for q, a, *_ in lessons])
    return [
        Example(SequenceGroup(q, (a,)), teacher=None if is_read else teacher, weight=weight)
        for (q, a, weight, is_read), (teacher,) in zip(lessons, teachers, strict=True)
    ]


def distil(policy, examples, rate=0.0):
    return policy.update(Role.SOLVER, examples, DistillLoss(), OptimizerStep(rate))


def torch_distribution(model, prompt, answer):
    return model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1].double().log_softmax(-1)


def distillation_steps(policy, peer):
    examples = examples_of(policy)
    teachers = [torch_distribution(peer, HINT + q, a).detach() for q, a, *_ in LESSONS]

    def with_tail(logprobs, ids):
        tail = logprobs.scatter(-1, ids, -torch.inf).logsumexp(-1, keepdim=True)
        return torch.cat([logprobs.gather(-1, ids), tail], -1)

    def one_loss(lesson, teacher):
        question, answer, weight, is_read = lesson
        student, ids = torch_distribution(peer, question, answer), teacher.topk(TOP_TOKENS).indices
        if is_read:
            return weight * torch.nn.functional.nll_loss(student, torch.tensor(answer))
        both = with_tail(student, ids), with_tail(teacher, ids)
        return weight * torch.nn.functional.kl_div(*both, reduction="batchmean", log_target=True)

    return lambda rate: distil(policy, examples, rate), lambda: sum(map(one_loss, LESSONS, teachers)) / len(LESSONS)


@pytest.mark.parametrize(
    ("mesh", "fully_sharded"),
    [
        ("1,2,2", False),
        pytest.param("1,1,1", False, marks=slow),
        pytest.param("2,1,4", True, marks=slow),
        pytest.param("2,2,2", False, marks=slow),
    ],
)
def test_loss_gradient_and_three_updates_match_peft(mesh, fully_sharded, random_model, random_adapter):
    policy = load(random_model, random_adapter, mesh, fully_sharded)
    assert_trains_as_peft(policy, "saved", distillation_steps, random_model, random_adapter)


@slow
@pytest.mark.parametrize(("steps", "plan"), [(grpo_steps, "saved"), (dpo_steps, "split")])
def test_the_other_losses_match_peft_in_a_run_that_distils(steps, plan, random_model, random_adapter):
    assert_trains_as_peft(load(random_model, random_adapter, "1,1,1"), plan, steps, random_model, random_adapter)


def test_a_student_that_agrees_with_its_teacher_is_left_alone(random_model, random_adapter):
    policy = load(random_model, random_adapter)
    agreeing, taught = (distil(policy, examples_of(policy, LESSONS[:3], hint)) for hint in ((), HINT))
    assert abs(agreeing.loss) < 1e-5 * taught.loss and agreeing.gradient_norm < 1e-3 * taught.gradient_norm


@pytest.mark.parametrize("backend", ["jax", "numpy"])
def test_top_logprobs_are_those_of_torch(backend, random_model, random_adapter):
    policy = (
        load(random_model, random_adapter) if backend == "jax" else engines.load(random_model, backend, random_adapter)
    )
    peer = tiny.with_random_lora(tiny.load_torch(random_model))
    group = SequenceGroup(HINT, (engines.tokens(300), engines.tokens(1)))
    ((tops,), (scores,)) = policy.top_logprobs(Role.SOLVER, [group]), policy.score(Role.SOLVER, [group])
    for answer, top, own in zip(group.answers, tops, scores, strict=True):
        expected = torch_distribution(peer, HINT, answer).detach()
        np.testing.assert_array_equal(top.own, own)
        np.testing.assert_allclose(top.logprobs, expected.topk(TOP_TOKENS).values, atol=1e-4)
        np.testing.assert_allclose(top.logprobs, np.take_along_axis(expected.numpy(), top.token_ids, -1), atol=1e-4)


@pytest.mark.parametrize("vocabulary", [151936, 50257])
def test_top_tokens_are_exact_whether_they_are_spread_or_share_a_block(vocabulary):
    logits = np.random.default_rng(0).standard_normal((2, vocabulary), np.float32)
    logits[1, -30:] += 10
    found = jax.jit(jax.vmap(lambda each: top_tokens(each, TOP_TOKENS)))(logits)
    np.testing.assert_array_equal(found, np.argsort(-logits, stable=True)[:, :TOP_TOKENS])


@pytest.fixture
def distilling(monkeypatch):
    """Has the other tests' helpers plan for a run that distils."""
    for module in (test_collectives, test_lowering, test_memory):
        monkeypatch.setattr(module, "run_limits", lambda *given: run_limits(*given) | TokenLimits(distills=True))


@pytest.mark.parametrize(
    "accelerator", ["v5litepod-8", *(pytest.param(name, marks=slow) for name in ("v4-8", "v5p-8", "v6e-8"))]
)
@pytest.mark.parametrize("name", ["score", "train"])
def test_it_lowers_and_holds_no_full_logits(name, accelerator, distilling):
    plan = test_lowering.plan_on(accelerator)
    text = test_lowering.assert_has_its_kernels(plan, name)
    assert f"x10240x{TOP_TOKENS}xf32>" in text and "x10240x151936x" not in text


@slow
@pytest.mark.parametrize("name", ["score", "train"])
def test_the_vocabulary_is_not_gathered(name, tmp_path, distilling):
    found = test_collectives.collectives(tmp_path, name, mesh="1,2,4")
    chunk, vocabulary = 512, test_collectives.QWEN3_8B.vocab_size
    assert chunk * TOP_TOKENS in {each.size for each in found}
    assert not [each for each in found if each.dtype == "f32" and each.size >= chunk * vocabulary // 4]


@slow
@pytest.mark.parametrize(("name", "length"), [("score", 2048), ("train", 2048), ("train", 10240)])
def test_the_memory_estimate_covers_it(name, length, distilling):
    test_memory.assert_is_near_the_compiler(test_memory.QWEN3_8B, "v5litepod-4", name, length, False, 2 * 2**30)


@slow
@pytest.mark.optimised
@pytest.mark.parametrize("chip", ["v5litepod-4", "h100-1"])
def test_an_emulated_chip_compiles_only_at_its_start_and_is_near_float32(chip, talker, caplog):
    config, model = Config().with_flags(emulate=chip, micro_batch_tokens=1024), PretrainedModel.open(str(talker))
    adapter = adapter_for(model.architecture, 4)
    limits = TokenLimits(scored=768, group=768, trains=True, distills=True)
    plan = plan_execution(
        dataclasses.replace(config.engine, compilation_cache=""), config.lora, model.architecture, limits
    )
    with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        policy = start_policy(model, plan, engines.NEVER, Progress(), {Role.SOLVER: adapter}, [Role.SOLVER])
        loss = distil(policy, examples_of(policy)).loss
    large = re.compile(r"Finished XLA compilation of jit\((score|add_gradient)\)")
    threads = [record.threadName for record in caplog.records if large.match(record.getMessage())]
    assert len(threads) == 2 and all(name.startswith("compiling") for name in threads)

    exact = load(talker, None, "1,1,1")
    exact.set_adapter(Role.SOLVER, adapter.factors, adapter.scale)
    assert loss == pytest.approx(distil(exact, examples_of(exact)).loss, rel=0.02)
    ours, theirs = (np.concatenate(jax.tree.leaves(engines.first_gradient(each)), None) for each in (policy, exact))
    assert engines.relative_error(ours, theirs) < 0.1
