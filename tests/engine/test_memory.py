"""The estimate of a device's memory: against a compiler's own figures, and on the shipped configs."""

import dataclasses
from pathlib import Path

import jax
import pytest

from gzero_jax.config import Config
from gzero_jax.engine import ahead_of_time
from gzero_jax.engine.mesh.emulation import emulated_hardware
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.flags.parse import parse
from gzero_jax.hardware.accelerators import GIB, Slice, accelerator_named
from gzero_jax.io.hosts import Hosts
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.session.fit import plan_for
from gzero_jax.session.limits import run_limits
from gzero_jax.session.model import open_model
from tests import engines, shapes

CONFIGS = sorted((Path(__file__).parents[2] / "configs" / "tpu").iterdir())
QWEN3_8B = Architecture.from_config(shapes.MODELS["qwen3_8b_base"])


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_a_shipped_config_fits_with_a_tenth_to_spare_by_the_estimate(path):
    config, _ = parse([f"--flagfile={path}"])
    model, _, slice_name = path.stem.rpartition("_")
    plan = plan_for(config, Architecture.from_config(shapes.MODELS[model]), wanted := Slice.named(slice_name))
    assert config.cost.accelerator == slice_name and (plan.limits.scored, plan.limits.sampled) == (10240, 18432)
    assert max(plan.peak_bytes().values()) <= 0.9 * wanted.chip.memory


@pytest.mark.parametrize("accelerator", ["v5litepod-4", "v5p-8", "h100-1"])
def test_the_larger_reading_of_the_paper_fits(accelerator):
    config, _ = parse(["--flagfile=configs/paper_table4.flags"])
    plan = plan_for(config, QWEN3_8B, accelerator_named(accelerator))
    assert plan.fits and plan.limits.scored == 2048 + 16384


def test_int8_halves_the_layers_and_leaves_that_memory_to_the_cache():
    plain, int8 = (plan_for(Config().with_flags(quantize=q), QWEN3_8B, Slice.named("v6e-1")) for q in ("none", "int8"))
    assert plain.memory.weights - int8.memory.weights == QWEN3_8B.sizes.body
    assert int8.pages > 1.5 * plain.pages


@pytest.mark.integration
def test_an_adapter_of_a_higher_rank_than_the_flags_gets_its_room(random_model, random_adapter):
    model = open_model(Config().with_flags(model_name=str(random_model), adapter=str(random_adapter), lora_rank=1))
    assert model.plan_execution(engines.limits(64), Hosts()).memory.rank == model.adapter.rank > 1


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "length", "saved"),
    [
        ("train", 10240, False),
        ("train", 2048, False),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("train", 2048, True), ("score", 10240, False)]),
    ],
)
@pytest.mark.parametrize("accelerator", ["v5litepod-4", pytest.param("v6e-1", marks=pytest.mark.slow)])
def test_the_estimate_is_near_the_cpu_compilers_figure(accelerator, name, length, saved):
    assert_is_near_the_compiler(QWEN3_8B, accelerator, name, length, saved, within=2 * GIB)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "length", "saved"), [("train", 10240, False), ("train", 2048, True), ("score", 10240, False)]
)
@pytest.mark.parametrize("model", ["qwen3_5_9b", "qwen3_30b_a3b"])
def test_so_is_that_for_delta_net_and_for_experts(model, name, length, saved):
    architecture = Architecture.from_config(shapes.MODELS[model])
    assert_is_near_the_compiler(architecture, "v5litepod-4", name, length, saved, within=4 * GIB)


def assert_is_near_the_compiler(model, accelerator, name, length, saved, within):
    """In float32, because the CPU's compiler would widen bfloat16 arrays that a chip keeps as they are."""
    config = Config().with_flags(dtype="float32")
    hardware = dataclasses.replace(emulated_hardware(accelerator), emulated=False)
    devices = jax.devices()[: Slice.named(accelerator).chips]
    limits = run_limits(config, model.context_length)
    plan = ExecutionPlan.for_devices(
        dataclasses.replace(config.engine, mesh=f"1,1,{len(devices)}"), config.lora, model, limits, devices, hardware
    )
    plan = dataclasses.replace(
        plan, pack_lengths=(length,), saved_lengths=(length,) * saved, fully_sharded=length == 2048
    )

    (program,) = ahead_of_time.programs(plan)[name]
    compiled = program.trace().lower().compile().memory_analysis().temp_size_in_bytes
    estimated = plan.peak_bytes()[name] - plan.resident_bytes()[name]
    print(
        f"\n{accelerator} {name} {length} {saved=}: {compiled / GIB:.2f} GiB compiled, {estimated / GIB:.2f} estimated"
    )
    assert compiled < estimated < compiled + within
