"""Programs compiled for real TPU slices. Nothing runs."""

import functools
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

from gzero_jax.config import Config
from gzero_jax.engine import ahead_of_time, signatures
from gzero_jax.engine.mesh.hardware import Hardware
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.sampling import decoding
from gzero_jax.hardware.accelerators import Slice
from gzero_jax.model.projections import projections
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.session.limits import run_limits
from tests import shapes
from tests.commands import cli

pytestmark = pytest.mark.integration

pytest.importorskip("libtpu", reason="libtpu, which compiles for TPUs, is not installed")

QWEN3_8B = Architecture.from_config(shapes.MODELS["qwen3_8b_base"])
SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)
CONFIGS = sorted((Path(__file__).parents[2] / "configs" / "tpu").iterdir())


def plan_on(name, mesh="", **flags):
    config, devices = Config().with_flags(mesh=mesh, **flags), ahead_of_time.absent_devices(Slice.named(name))
    plan = ExecutionPlan.for_devices(
        config.engine, config.lora, QWEN3_8B, run_limits(config, QWEN3_8B.context_length), devices
    )
    assert plan.mesh_context.kernels == ("splash", flags.get("paged_attention", "ragged"), "xla")
    return plan


def compiled(plan, name):
    return ahead_of_time.programs(plan)[name][-1].trace().lower().compile()


def results_of(operations, program):
    """The dimensions of what each of these operations gives, on one chip."""
    lines = re.findall(rf"= (.*?) (?:{operations})\(", program.as_text())
    return [tuple(map(int, shape.split(","))) for line in lines for shape in re.findall(r"\w\[([\d,]+)\]", line)]


@pytest.mark.parametrize(
    ("name", "mesh"), [("v5litepod-8", "1,2,4"), SLOW("v5litepod-8", ""), SLOW("v4-8", ""), SLOW("v5p-8", "")]
)
@pytest.mark.parametrize("kernel", ["mosaic", "ragged"])
def test_sampling_copies_no_cache_and_decoding_gathers_no_weights(name, mesh, kernel):
    plan = plan_on(
        name,
        mesh,
        solver_max_tokens=64,
        challenger_max_tokens=64,
        max_prompt_tokens=448,
        eval_tasks=(),
        cache_tokens=400_000,
        paged_attention=kernel,
    )
    mesh_context, cache = plan.replica_context, signatures.abstract_cache(plan)
    shard = sum(math.prod(store.sharding.shard_shape(store.shape)) for store in cache) // 2
    decode, prefill = (compiled(plan, program) for program in ("decode", "prefill"))
    pages = np.zeros(mesh_context.data_shards, np.int32)
    copy = decoding.copy_page.trace(mesh_context, cache, pages, pages, QWEN3_8B.layers).lower().compile()

    assert "tpu_custom_call" in decode.as_text() and "tpu_custom_call" in prefill.as_text()
    for program in (decode, prefill, copy):
        assert all(math.prod(shape) < shard for shape in results_of("copy|copy-start|transpose", program))
        assert program.memory_analysis().alias_size_in_bytes >= 2 * 2 * shard
        assert program.memory_analysis().temp_size_in_bytes < 2 * shard
    smallest_matrix = math.prod(QWEN3_8B.matrix_shape("k_proj")) // mesh_context.mesh.shape["tensor"]
    assert all(math.prod(shape) < smallest_matrix for shape in results_of("all-gather|all-gather-start", decode))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v5litepod-8", "v4-8", "v5p-8"])
def test_training_computes_no_gradient_for_a_frozen_weight(name):
    plan = plan_on(name)
    train = compiled(plan, "train")
    rules = plan.mesh_context.rules("weights")
    matrices = [(each.axes, each.shape) for each in projections(QWEN3_8B, plan.mesh_context.tensor).values()]
    frozen = {tuple(sorted(rules.place(axes, shape).shard_shape(shape))) for axes, shape in matrices}
    products = {tuple(sorted(n for n in shape if n > 1)) for shape in results_of("convolution|dot", train)}
    assert (32, 4096) in products
    # The head's input gradient is [512 tokens, width], like one shard of a query matrix on eight chips.
    assert not products & frozen - {(512, 4096)}


@pytest.mark.parametrize("name", ["v4-32", "v5litepod-1", "v5litepod-16", "v5litepod-32", "v5p-32", "v6e-16", "v6e-64"])
def test_a_slice_has_the_chips_and_hosts_of_the_table(name):
    wanted, plan = Slice.named(name), plan_on(name)
    assert plan.mesh_context.hardware == Hardware.of_chip(wanted.chip) and plan.mesh_context.mesh.size == wanted.chips
    assert len({device.process_index for device in plan.replica_context.mesh.devices.flat}) == wanted.hosts


def test_plan_compiles_a_small_model_for_four_hosts(tmp_path):
    small = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 1024, "vocab_size": 2048}
    model = shapes.save_config(tmp_path, "qwen2_5_7b", **small, head_dim=128, max_position_embeddings=512)
    plan = cli.gzero("plan", f"--model_name={model}", "--accelerator=v5litepod-16", "--mesh=2,1,8", "--json").data
    assert (plan["fits"], plan["basis"], plan["hosts"], plan["replicas"]) == (True, "compiled", 4, 1)
    assert all(peak < 1 for peak in plan["peak_gib"].values())


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_fits_its_slice_and_the_estimate_is_near(config, tmp_path):
    flags = (
        "plan",
        f"--flagfile={config}",
        f"--model_name={shapes.save_config(tmp_path, config.stem.rpartition('_')[0])}",
    )
    compiled, estimated = (
        json.loads(cli.gzero_without([], *flags, "--json", *more).out) for more in ((), ["--estimate"])
    )
    print(f"\n{config.stem}: {json.dumps(compiled)}\nestimated: {estimated['peak_gib']}")
    assert compiled["fits"] and compiled["basis"] == "compiled"
    assert max(estimated["peak_gib"].values()) == pytest.approx(max(compiled["peak_gib"].values()), rel=0.2)
