"""Qwen3-8B's programs, lowered for each accelerator by JAX alone. Nothing is compiled, and nothing here can skip."""

import dataclasses
import math
import re

import jax
import numpy as np
import pytest
from jax._src import dispatch
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from gzero_jax.config import Config
from gzero_jax.engine import ahead_of_time, signatures
from gzero_jax.engine.mesh.emulation import emulated_hardware
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.engine.sampling import cache
from gzero_jax.hardware.accelerators import accelerator_named
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.session.limits import run_limits
from tests import shapes

pytestmark = pytest.mark.integration

ACCELERATORS = [
    "v4-8",
    "v5litepod-8",
    "h100-1",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("v5p-8", "v6e-8")),
]
# What has to be in each program: the kernels' names.
KERNELS = {
    "tpu": {
        "prefill": ["splash_mha_fwd"],
        "decode": ["paged_"],
        "score": ["splash_mha_fwd"],
        "train": ["splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"],
    },
    "cuda": {
        "prefill": ["fmhaScaleBiasSoftmax"],
        "decode": ["triton"],
        "score": ["fmhaScaleBiasSoftmax"],
        "train": ["fmhaScaleBiasSoftmaxBackward"],
    },
}


@pytest.fixture(autouse=True)
def _cudnn_is_said_to_be_there(monkeypatch):
    """JAX asks for its version before it emits the call. All its checks of shapes and dtypes still run."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda least: float(least) <= 9.0)  # An H100's.
    # Its rule for partitioning wants real devices, but is never used inside `shard_map`.
    monkeypatch.setattr(dispatch, "jaxpr_has_prim_requiring_devices", lambda jaxpr: False)


def plan_on(name, model="qwen3_8b_base", flags=None, **hardware_changes):
    wanted, architecture = accelerator_named(name), Architecture.from_config(shapes.MODELS[model])
    config = Config().with_flags(**flags or {})
    hardware = dataclasses.replace(emulated_hardware(name), emulated=False, **hardware_changes)
    limits = run_limits(config, architecture.context_length)
    plan = ExecutionPlan.abstract(
        config.engine, config.lora, architecture, limits, hardware, wanted.chips, wanted.chips_per_host
    )
    if chip := hardware.chip:
        device = AbstractDevice(chip.device_kinds[0], chip.cores, "tpu")
    else:
        device = AbstractDevice(hardware.kind, None, "cuda")

    def on_device(mesh_context):
        like_a_real_one = (AxisType.Auto,) * len(mesh_context.mesh.axis_names)
        mesh = AbstractMesh(
            mesh_context.mesh.axis_sizes, mesh_context.mesh.axis_names, like_a_real_one, abstract_device=device
        )
        return dataclasses.replace(mesh_context, mesh=mesh)

    return dataclasses.replace(
        plan, mesh_context=on_device(plan.mesh_context), replica_context=on_device(plan.replica_context)
    )


def platform_of(plan):
    return plan.mesh_context.mesh.abstract_device.platform


def lowered(plan, name, shape=-1):
    signature = ahead_of_time.programs(plan)[name][shape]
    with jax.sharding.use_abstract_mesh(signature.mesh_context.mesh):
        return signature.trace().lower(lowering_platforms=(platform_of(plan),)).as_text()


def assert_has_its_kernels(plan, name, shape=-1):
    """Returns the program's text."""
    calls = "\n".join(re.findall(r".*custom_call.*", text := lowered(plan, name, shape)))
    assert [kernel for kernel in KERNELS[platform_of(plan)].get(name, ()) if kernel not in calls] == []
    return text


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_every_program_lowers_with_its_kernels(accelerator):
    plan = plan_on(accelerator)
    for name in plan.resident_bytes():
        assert_has_its_kernels(plan, name)
    assert_has_its_kernels(plan, "decode", shape=0)
    assert_has_its_kernels(plan, "score", shape=0)

    mesh_context, architecture = plan.replica_context, plan.memory.architecture
    pages = np.zeros(mesh_context.data_shards, np.int32)
    for traced in (
        cache.empty_cache.trace(mesh_context, architecture, plan.pages, plan.states),
        cache.copy_page.trace(mesh_context, signatures.abstract_cache(plan), pages, pages, architecture.layers),
    ):
        assert "bf16" in traced.lower(lowering_platforms=(platform_of(plan),)).as_text()


@pytest.mark.parametrize("accelerator", ["v5litepod-4", "h100-1"])
def test_heads_64_wide_get_the_kernels_too(accelerator):
    for name in ("decode", "train"):
        assert_has_its_kernels(plan_on(accelerator, "smollm2_135m"), name)


@pytest.mark.parametrize(
    "accelerator", ["v5litepod-8", *(pytest.param(name, marks=pytest.mark.slow) for name in ("v4-8", "v5p-8", "v6e-1"))]
)
@pytest.mark.parametrize(("kernel", "name"), [("auto", "ragged_paged_attention_kernel"), ("mosaic", "paged_flash")])
def test_the_paged_kernels_lower_at_every_batch_size_also_beside_int8(accelerator, kernel, name):
    plan = plan_on(accelerator, flags={"paged_attention": kernel, "quantize": "int8"})
    for shape in range(len(plan.batch_sizes)):
        text = lowered(plan, "decode", shape)
        assert name in text and "xi8>" in text


@pytest.mark.parametrize("kernel", ["mosaic", "ragged"])
def test_no_call_of_a_kernel_gets_a_page_table_that_fills_smem(kernel):
    plan = plan_on("v5p-8", flags={"paged_attention": kernel, "decode_slots": 512})
    assert 4 * plan.batch_sizes[-1] * plan.pages_per_sequence == 2**20
    calls = re.findall(r"tpu_custom_call.*: \((.*)\) ->", lowered(plan, "decode"))
    integers = [re.findall(r"tensor<([\dx]+)xi32>", call) for call in calls]
    smem = [4 * sum(math.prod(map(int, shape.split("x"))) for shape in call) for call in integers]
    assert 2**19 <= max(smem) < 0.6 * 2**20


def test_cudnn_makes_the_masks_gradient_for_no_more_heads_than_are_planned():
    """That gradient is inside the call, so what shows is how many of the 32 heads a call gets."""
    plan = plan_on("h100-1")
    heads = re.findall(r"SoftmaxBackward.* -> \(tensor<1x(\d+)x10240x128xbf16>", lowered(plan, "train"))
    assert heads == ["4"]


def test_no_array_of_the_longest_pack_is_its_length_squared_or_as_wide_as_the_mlp():
    plan = plan_on("v6e-1")
    tokens, text = plan.pack_lengths[-1], lowered(plan, "train")
    sizes = {math.prod(map(int, shape.split("x"))) for shape in re.findall(r"tensor<([\dx]+)x[a-z]", text)}
    assert tokens == 10240 and tokens * 4096 in sizes
    assert sizes.isdisjoint({tokens * tokens, tokens * 12288, tokens * 2 * 12288})
    assert f"tensor<36x1x{tokens}x4096xbf16>" in text and f"tensor<36x1x{tokens}x4096xf32>" not in text


def test_a_block_that_a_tpu_cannot_tile_is_refused():
    with pytest.raises((ValueError, NotImplementedError), match=r"multiple of 128|divisible by"):
        lowered(plan_on("v5litepod-8", attention_block=64), "score")
