"""Qwen3-8B's programs, lowered for each accelerator by JAX alone. Nothing is compiled, and nothing here can skip."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from jax._src import dispatch
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from gzero_jax.accelerators import accelerator_named
from gzero_jax.commands.limits import run_limits
from gzero_jax.config import Config
from gzero_jax.engine import ahead_of_time, decoding
from gzero_jax.engine.emulation import emulated_hardware
from gzero_jax.engine.layout import Layout
from gzero_jax.pretrained.architecture import Architecture
from tests import shapes

ACCELERATORS = ["v4-8", "v5litepod-8", "v5p-8", "v6e-8", "h100-1"]
# What has to be in each program: the kernels' names.
KERNELS = {
    "tpu": {
        "prefill": ["splash_mha_fwd"],
        "decode": ["paged_flash_attention"],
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
    # Its rule for partitioning wants real devices, but is never used inside `shard_map`.
    monkeypatch.setattr(dispatch, "jaxpr_has_prim_requiring_devices", lambda jaxpr: False)


def layout_on(name, model="qwen3_8b_base", **hardware_changes):
    wanted, config, architecture = accelerator_named(name), Config(), Architecture.from_config(shapes.MODELS[model])
    hardware = dataclasses.replace(emulated_hardware(name), emulated=False, **hardware_changes)
    limits = run_limits(config, architecture.context)
    layout = Layout.size(config, architecture, limits, hardware, wanted.chips, wanted.chips_per_host)
    if chip := hardware.chip:
        device = AbstractDevice(chip.device_kinds[0], chip.cores, "tpu")
    else:
        device = AbstractDevice(hardware.kind, None, "cuda")

    def on_device(target):
        like_a_real_one = (AxisType.Auto,) * len(target.mesh.axis_names)
        mesh = AbstractMesh(target.mesh.axis_sizes, target.mesh.axis_names, like_a_real_one, abstract_device=device)
        return dataclasses.replace(target, mesh=mesh)

    return dataclasses.replace(layout, target=on_device(layout.target), replica=on_device(layout.replica))


def platform_of(layout):
    return layout.target.mesh.abstract_device.platform


def lowered(layout, name):
    with jax.sharding.use_abstract_mesh(layout.target.mesh):
        return ahead_of_time.trace(layout, name).lower(lowering_platforms=(platform_of(layout),)).as_text()


def assert_has_its_kernels(layout, name):
    calls = "\n".join(re.findall(r".*custom_call.*", lowered(layout, name)))
    assert [kernel for kernel in KERNELS[platform_of(layout)].get(name, ()) if kernel not in calls] == []


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_every_program_lowers_with_its_kernels(accelerator):
    layout = layout_on(accelerator)
    for name in layout.resident():
        assert_has_its_kernels(layout, name)
    assert_has_its_kernels(dataclasses.replace(layout, batch_sizes=layout.batch_sizes[:1]), "decode")

    target, architecture = layout.replica, layout.footprint.architecture
    pages = np.zeros(target.lanes, np.int32)
    for traced in (
        decoding.empty_cache.trace(target, architecture, layout.pages),
        decoding.copy_page.trace(target, ahead_of_time.abstract_cache(layout), pages, pages, architecture.layers),
    ):
        assert "bf16" in traced.lower(lowering_platforms=(platform_of(layout),)).as_text()


@pytest.mark.parametrize("accelerator", ["v5litepod-4", "h100-1"])
def test_heads_64_wide_get_the_kernels_too(accelerator):
    for name in ("decode", "train"):
        assert_has_its_kernels(layout_on(accelerator, "smollm2_135m"), name)


def test_a_block_that_a_tpu_cannot_tile_is_refused():
    with pytest.raises((ValueError, NotImplementedError), match=r"multiple of 128|divisible by"):
        lowered(layout_on("v5litepod-8", attention_block=64), "score")
