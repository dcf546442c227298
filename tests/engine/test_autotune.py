"""Kernels that are broken on purpose, at start-up."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import pytest

from gzero_jax.config import Config
from gzero_jax.engine.kernels import autotune
from gzero_jax.engine.mesh.emulation import emulated_hardware
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.errors import UserError
from gzero_jax.io.hosts import Hosts
from gzero_jax.method.proposals import Proposal
from gzero_jax.model.attention import gpu, tpu
from gzero_jax.model.attention.cache import HeadMajorCache
from gzero_jax.model.attention.plain import plain_packed_attention, plain_paged_attention
from gzero_jax.policy import Role, SequenceGroup
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text.chat import Chat
from tests import engines, shapes
from tests.commands import cli

pytestmark = pytest.mark.integration

SMALL = Architecture.from_config(
    shapes.MODELS["smollm2_135m"] | {"num_key_value_heads": 1, "num_attention_heads": 2, "head_dim": 16}
)


@jax.custom_vjp
def with_a_wrong_gradient(x):
    return x


with_a_wrong_gradient.defvjp(lambda x: (x, None), lambda _, dx: (dx * 0.8,))


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """As on a real GPU, with these functions for its kernels, and with timings that the test dictates."""

    def on_a_gpu(packed=plain_packed_attention, paged=plain_paged_attention, seconds=(1, 2, 1, 2), hosts=None, **flags):
        monkeypatch.setattr(gpu, "cudnn_attention", lambda *inputs, stand_in: packed(*inputs))
        monkeypatch.setattr(gpu, "triton_paged_attention", lambda *inputs, interpret: paged(*inputs))
        timings = iter(seconds)
        monkeypatch.setattr(autotune, "seconds_per_call", lambda *_: next(timings))
        config = Config().with_flags(**{"compilation_cache": str(tmp_path), "decode_slots": 8} | flags)
        hardware = dataclasses.replace(emulated_hardware("h100-1"), emulated=False, attention_block=32)
        plan = ExecutionPlan.for_devices(
            config.engine, config.lora, SMALL, engines.limits(256), jax.devices()[:1], hardware
        )
        plan = autotune.choose_kernels(plan, config.engine, hosts or Hosts())
        assert plan.replica_context.kernels == plan.mesh_context.kernels
        return plan.mesh_context.kernels, plan.kernels_left_out

    return on_a_gpu


def test_the_fastest_is_taken_and_remembered_until_its_code_changes(choose):
    assert choose(seconds=[1, 2, 2, 1]) == (("cudnn", "xla", "xla"), {})
    assert choose(seconds=[]) == (("cudnn", "xla", "xla"), {})
    kernels, left_out = choose(packed=lambda *inputs: 2 * plain_packed_attention(*inputs), seconds=[])
    assert kernels == ("xla", "xla", "xla") and "differs from the plain formula" in left_out["cudnn"]


def test_a_damaged_record_costs_only_a_new_trial(choose, tmp_path):
    choose()
    for record in tmp_path.glob("kernels/*"):
        record.write_text("[")
    assert choose(seconds=[2, 1, 2, 1]) == (("xla", "xla", "xla"), {})


@pytest.mark.parametrize(
    "packed",
    [
        lambda q, k, v, visible_until: plain_packed_attention(q, with_a_wrong_gradient(k), v, visible_until),
        lambda q, k, v, visible_until: plain_packed_attention(
            q, k, v, jnp.full_like(visible_until, len(visible_until))
        ),
        lambda *inputs: plain_packed_attention(*inputs).at[77].set(0),
        lambda *inputs: plain_packed_attention(*inputs).at[-1, 0, 0, 0].set(jnp.nan),
    ],
    ids=["a gradient", "only causal", "one token", "one NaN"],
)
def test_a_packed_kernel_that_is_subtly_wrong_is_left_out(choose, packed):
    kernels, left_out = choose(packed=packed, paged_attention="xla")
    assert kernels.packed_attention == "xla" and list(left_out) == ["cudnn"] and "differs" in left_out["cudnn"]


@pytest.mark.parametrize(
    "paged",
    [
        lambda q, cache, pages, lengths: plain_paged_attention(q, cache, pages, lengths + (lengths > 0)),
        lambda q, cache, pages, lengths: plain_paged_attention(q, cache, jnp.sort(pages, descending=True), lengths),
    ],
    ids=["one key too many", "pages in order"],
)
def test_a_paged_kernel_that_is_subtly_wrong_is_left_out(choose, paged):
    kernels, left_out = choose(paged=paged, packed_attention="xla")
    assert kernels.paged_attention == "xla" and "differs" in left_out["triton"]


def test_the_paged_trial_has_the_runs_slots_and_page_table_and_writes_to_the_cache(choose, monkeypatch):
    tables = set()

    def paged(q, cache, pages, lengths):
        tables.add(pages.shape)
        return plain_paged_attention(q, cache, pages, lengths)

    assert choose(paged=paged, packed_attention="xla", decode_slots=300)[0].paged_attention == "triton"
    assert tables == {(300, 8)}
    monkeypatch.setattr(HeadMajorCache, "write", lambda cache, *_: cache)
    with pytest.raises(UserError, match="No kernel for --paged_attention"):
        choose(packed_attention="xla")


def test_a_flag_takes_a_kernel_however_slow_but_not_if_it_is_wrong(choose):
    named = {"paged": None, "packed_attention": "cudnn", "paged_attention": "xla"}
    assert choose(seconds=[9], **named) == (("cudnn", "xla", "xla"), {})
    with pytest.raises(UserError, match="--packed_attention=cudnn fails on this machine: it differs"):
        choose(packed=lambda *inputs: 2 * plain_packed_attention(*inputs), **named)


def test_a_machine_on_which_nothing_is_right_is_refused(choose, monkeypatch):
    monkeypatch.setattr(autotune, "_TOLERANCE", -1)
    with pytest.raises(UserError, match="No kernel for --packed_attention"):
        choose()


class WithAnotherHost(Hosts):
    """It agrees with this one, except for its verdicts, which are these in turn."""

    def __init__(self, *verdicts):
        super().__init__()
        self.count, self._verdicts = 2, iter(verdicts)

    def all_gather(self, value=None):
        return [value, next(self._verdicts) if isinstance(value, tuple) else value]


def test_the_slowest_host_and_any_hosts_failure_decide_for_all(choose):
    hosts = WithAnotherHost((9, ""), (2, ""), (0, "it raised"), (2, ""))
    assert choose(hosts=hosts) == (("xla", "xla", "xla"), {"triton": "on host 1, it raised"})


@pytest.mark.slow
@pytest.mark.optimised
def test_a_run_leaves_out_a_wrong_kernel_and_one_that_raises_and_is_right(talker, tmp_path, monkeypatch):
    def raises(*_, **__):
        raise NotImplementedError("Mosaic failed to compile\nand pages of detail")

    splash = tpu.splash_attention
    monkeypatch.setattr(tpu, "splash_attention", lambda *inputs, **how: splash(*inputs, **how)[::-1])
    monkeypatch.setattr(tpu, "plain_ragged_attention", raises)
    flags = ["--emulate=v5litepod-1", "--dtype=auto", "--run_phase1=false", "--watch_prompts=0", "--json"]
    outcome = cli.run(talker, tmp_path, *flags)

    assert outcome.data["rounds"][0]["solver"]["steps"] and "pages of detail" not in outcome.err
    assert "--packed_attention=splash is left out: it differs" in outcome.err
    assert "--paged_attention=ragged is left out: it raised NotImplementedError (Mosaic failed" in outcome.err
    engine = json.loads((tmp_path / "run.json").read_text())["engine"]
    assert list(engine["kernels"].values()) == ["xla", "mosaic", "xla"] and set(engine["kernels_left_out"]) == {
        "splash",
        "ragged",
    }

    chat, exact = Chat(PretrainedModel.open(str(talker)), "auto"), engines.load(talker, backend="numpy")
    for row in cli.read_rows(tmp_path / "round_1/raw_pool.jsonl"):
        messages = row["question"], Proposal(row["question"], row["hint"]).hinted_question
        halves = exact.score(
            Role.SOLVER, [SequenceGroup(chat.prompt(m), (tuple(row["a_hard_ids"]),)) for m in messages]
        )
        assert [row["logp_q"], row["logp_qh"]] == pytest.approx([half.mean() for (half,) in halves], abs=0.05)
