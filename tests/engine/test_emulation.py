"""An accelerator's own code path, on CPU devices: bfloat16, its mesh, and its kernels, interpreted."""

import json
import logging
import random
import re

import jax
import numpy as np
import pytest

from gzero_jax.check.measurements import random_adapter
from gzero_jax.config import LORA_TARGETS, Config
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.engine.start import plan_execution
from gzero_jax.flags.parse import parse
from gzero_jax.hardware.accelerators import Slice
from gzero_jax.io.progress import Progress
from gzero_jax.policy import Role, SequenceGroup, sample_all
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.scheduling.scheduler import Scheduler
from gzero_jax.session.fit import plan_for
from gzero_jax.session.limits import run_limits
from gzero_jax.text.chat import Chat
from tests import engines, shapes
from tests.commands import cli
from tests.dialogues import REQUEST, proposal

pytestmark = [pytest.mark.integration, pytest.mark.optimised]

# Each data shard has four slots, and pages for fewer than four of the longest sequences.
_ONE_SHARD = ["--decode_slots=4", "--cache_tokens=512"]
CHIPS = {
    "v5litepod-4": _ONE_SHARD,
    "v4-8": ["--mesh=1,2,2", "--decode_slots=8", "--cache_tokens=1024"],
    "h100-1": _ONE_SHARD,
}
# A v4 has the kernels of a v5e, and `test_lowering.py` covers its two cores.
EACH_CHIP = ["v5litepod-4", "h100-1", pytest.param("v4-8", marks=pytest.mark.slow)]
KERNELS = {"v5litepod-4": ["splash", "ragged"], "v4-8": ["splash", "ragged"], "h100-1": ["cudnn", "triton"]}


def flags_for(chip):
    """A run with these adapts every matrix, as `load` does, so that they share their programs."""
    targets = f"--lora_targets={','.join(LORA_TARGETS)}"
    return [f"--emulate={chip}", "--dtype=auto", "--max_prompt_tokens=160", targets, *CHIPS[chip]]


def load(model_name, *flags):
    """With the sizes of a run with these flags, and a random adapter for each role."""
    config, model = parse([*cli.SIZES, "--eval_tasks=", *flags])[0], PretrainedModel.open(str(model_name))
    limits = run_limits(config, model.architecture.context_length)
    plan = plan_execution(config.engine, config.lora, model.architecture, limits)
    policy = JaxPolicy(model, plan, engines.NEVER, Progress())
    return with_adapters(policy, config.lora.lora_alpha / config.lora.lora_rank)


def with_adapters(policy, scale):
    factors = random_adapter(policy.architecture, 4).factors
    for role, sign in zip(Role, (-3, 3), strict=True):
        policy.set_adapter(role, {name: (a, sign * b) for name, (a, b) in factors.items()}, scale)
    return policy


def against_float32(policy, exact, pairs):
    """The mean error of the log-probabilities, and the cosine of the DPO gradients."""
    scores, gradients = [], []
    for each in (policy, exact):
        preferences = engines.preferences(each, pairs)
        engines.dpo_update(each, preferences, 2.0, 0.0)
        scores.append(np.concatenate([answer for preference in preferences for answer in preference.ref_logprobs]))
        gradients.append(np.concatenate([x.ravel() for x in jax.tree.leaves(engines.first_gradient(each))]))
    ours, theirs = (gradient.astype(np.float64) / np.linalg.norm(gradient) for gradient in gradients)
    return np.abs(scores[0] - scores[1]).mean(), ours @ theirs


def assert_is_a_whole_round(outcome, folder, kernels):
    (summary,) = outcome.data["rounds"]
    assert summary["challenger"]["steps"] and summary["solver"]["steps"]
    engine = json.loads((folder / "run.json").read_text())["engine"]
    assert (engine["dtype"], engine["emulated"], list(engine["kernels"].values())) == (
        "bfloat16",
        True,
        [*kernels, "xla"],
    )


@pytest.fixture(scope="module")
def exact(talker):
    return with_adapters(engines.load(talker), 1.5)


@pytest.mark.parametrize(
    "chip", ["v5litepod-4", *(pytest.param(chip, marks=pytest.mark.slow) for chip in ("h100-1", "v4-8"))]
)
def test_a_round_compiles_only_at_its_start_and_its_timings_are_not_the_chips(chip, talker, tmp_path, caplog):
    small = "--num_questions=4", "--solver_max_tokens=8", "--pct_high=100", "--dpo_max_steps=1"
    jax.clear_caches()  # The tests below use the same programs, and may have run first.
    with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        outcome = cli.run(talker, tmp_path / "run", *flags_for(chip), *small, "--watch_prompts=0", "--json")
    large = re.compile(r"Finished XLA compilation of jit\((prefill|decode|score|add_gradient)\)")
    threads = [record.threadName for record in caplog.records if large.match(record.getMessage())]
    assert len(threads) >= 4 and all(name.startswith("compiling") for name in threads)
    assert_is_a_whole_round(outcome, tmp_path / "run", KERNELS[chip])
    assert "(interpreted)" in outcome.err and ("reference stands in" in outcome.err) == (chip == "h100-1")

    priced = cli.gzero("cost", *cli.stored_in(tmp_path / "run"), "--json").data
    fitted = [option["name"] for option in priced["options"] if "this run" in option["name"]]
    assert fitted == ["cpu (emulating) (this run)"]


@pytest.mark.parametrize("chip", EACH_CHIP)
def test_scores_and_gradients_are_near_those_of_float32(chip, talker, exact):
    error, cosine = against_float32(load(talker, *flags_for(chip)), exact, engines.mixed_pairs())
    print(f"\n{chip}: mean error {error:.4f}, cosine {cosine:.5f}")
    assert 1e-4 < error < 0.05 and cosine > 0.99


@pytest.mark.parametrize(
    ("chip", "kernel"),
    [
        ("v5litepod-4", "auto"),
        ("h100-1", "auto"),
        pytest.param("v4-8", "mosaic", marks=pytest.mark.slow),
        pytest.param("v4-8", "auto", marks=pytest.mark.slow),
    ],
)
def test_two_adapters_a_shared_prompt_and_a_preemption_in_one_batch(chip, kernel, talker, exact, monkeypatch):
    policy, prefilled_answers = load(talker, *flags_for(chip), f"--paged_attention={kernel}"), []
    admit = Scheduler.admit

    def watching(self):
        admission = admit(self)
        prefilled_answers.extend(len(sequence.answer) for sequences in admission.prefills for sequence in sequences)
        return admission

    monkeypatch.setattr(Scheduler, "admit", watching)
    roles = [role for role in Role for _ in range(2 * policy.plan.mesh_context.data_shards)]
    requests = [engines.request(engines.tokens(80), 52, item, role=role) for item, role in enumerate(roles)]
    samples = sample_all(policy, requests)

    assert prefilled_answers.count(0) < len(requests), "no prompt was shared"
    assert any(prefilled_answers), "nothing was preempted"
    for request, sample in zip(requests, samples, strict=True):
        group = SequenceGroup(request.prompt, (sample.token_ids,))
        errors = {role: np.abs(exact.score(role, [group])[0][0] - sample.logprobs).mean() for role in Role}
        assert errors.pop(request.role) < 0.05 < min(errors.values())


@pytest.mark.parametrize("chip", EACH_CHIP)
def test_each_kernel_checks_drafts_on_the_pages_of_their_sequence(chip, talker, exact):
    policy, chat = load(talker, *flags_for(chip)), Chat(PretrainedModel.open(str(talker)), "auto")
    # The prompt holds a proposal, whose tags the drafts for the next one are taken from.
    prompt = chat.prompt(REQUEST) + chat.answer_ids(f"{proposal(random.Random(1))}<|im_end|>") + chat.prompt(REQUEST)
    (sample,) = sample_all(policy, [engines.request(prompt, 40, temperature=0)])
    assert sample.accepted_drafts
    ((scored,),) = exact.score(Role.SOLVER, [SequenceGroup(prompt, (sample.token_ids,))])
    assert np.abs(scored - sample.logprobs).mean() < 0.05


@pytest.mark.parametrize("name", ["v5litepod-8", "v4-16"])
def test_the_plan_is_the_one_that_is_planned_for_the_slice(name, monkeypatch):
    monkeypatch.setattr("gzero_jax.engine.start.choose_kernels", lambda plan, *_: plan)  # The flags name them.
    flags = {"packed_attention": "splash", "paged_attention": "mosaic", "cache_tokens": 70_000}
    config, model = (
        Config().with_flags(**flags, compilation_cache=""),
        Architecture.from_config(shapes.MODELS["smollm2_135m"]),
    )
    planned = plan_for(config, model, Slice.named(name))
    emulated = plan_execution(
        config.with_flags(emulate=name).engine, config.lora, model, run_limits(config, model.context_length)
    )
    assert (
        emulated.mesh_context.mesh.shape == planned.mesh_context.mesh.shape
        and emulated.memory.page == planned.memory.page
    )
    for field in ("batch_sizes", "pages", "pages_per_sequence", "pack_shapes", "saved_lengths"):
        assert getattr(emulated, field) == getattr(planned, field)
    # One process stands for all of the hosts, so no device may be left to another replica.
    assert emulated.replica_context.mesh.size == 8


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--emulate=v5litepod-3"], "--emulate: there is no v5litepod-3"),
        (["--emulate=h100-3"], "h200 with -1"),
        (["--emulate=h100-1", "--backend=numpy"], "--backend=numpy"),
        (["--emulate=v5litepod-16"], "JAX_NUM_CPU_DEVICES=16"),
        (["--emulate=h100-1", "--dtype=auto", "--packed_attention=splash"], "does not run on NVIDIA H100"),
        (["--emulate=v5litepod-4", "--paged_attention=mosaic"], "in float32"),
    ],
)
def test_what_cannot_be_emulated_is_refused(flags, cause, talker, tmp_path):
    assert cli.run(talker, tmp_path, *flags).is_refusal(cause)


@pytest.mark.slow
def test_a_real_model_on_a_v5e_stays_near_float32(real_model):
    """The notebook's test plays its whole rounds there."""
    sizes = "--emulate=v5litepod-4", "--dtype=auto", "--micro_batch_tokens=512", "--max_prompt_tokens=192"
    chat, pairs = Chat(PretrainedModel.open(real_model), "auto"), []
    for subject in ("tides", "seasons", "rainbows"):
        chosen = f"Dear reader, {subject} follow from where the Sun, the Earth and the Moon stand to each other."
        rejected = f"Nobody knows what causes {subject}, although people have asked for thousands of years."
        answers = chat.answer_ids(chosen), chat.answer_ids(rejected)
        pairs.append(SequenceGroup(chat.prompt(f"What causes {subject}?"), answers))
    exact = with_adapters(engines.load(real_model, longest=512), 1.5)
    error, cosine = against_float32(load(real_model, *sizes), exact, pairs)
    print(f"\n{len(pairs)} pairs: mean error {error:.4f}, cosine {cosine:.5f}")
    assert error < 0.05 and cosine >= 0.99
