"""A run's programs, compiled by XLA's CUDA plugin for GPUs that are not here. Nothing runs."""

import functools
import itertools
import math
import re
from typing import NamedTuple

import jax
import pytest

from gzero_jax.engine import ahead_of_time, signatures
from gzero_jax.engine.mesh.hardware import Hardware
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.flags.parse import parse
from gzero_jax.hardware.accelerators import GIB, accelerator_named
from gzero_jax.model.weights import abstract_decoder
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.session.limits import run_limits
from tests import absent_gpus, shapes

pytestmark = pytest.mark.cuda

IN_PLACE = [
    ("h100", "qwen3_8b_base", ""),
    ("h100", "qwen3_30b_a3b", ""),
    ("l4", "qwen3_4b", ""),
    ("t4", "qwen3_0_6b", ""),
]
# These widen a matrix before they multiply by it.
WIDENED = [("l4", "qwen3_8b_base", "--quantize=int8"), ("t4", "qwen3_1_7b", "--dtype=bfloat16")]
PROGRAMS = ["prefill", "decode", "score", "train"]


class Compiled(NamedTuple):
    peak: int
    temporary: int
    text: str


@functools.cache
def plan_on(card, model, flags):
    config, architecture = parse(flags.split())[0], Architecture.from_config(shapes.MODELS[model])
    limits, hardware = run_limits(config, architecture.context_length), Hardware.of_accelerator(accelerator_named(card))
    devices = absent_gpus.devices_of(card)
    return ExecutionPlan.for_devices(config.engine, config.lora, architecture, limits, devices, hardware)


@functools.cache
def compiled(run, name):
    """The program at each of its shapes, ascending."""
    plan, results = plan_on(*run), []
    with absent_gpus.standing_in(run[0]), jax.sharding.use_abstract_mesh(plan.mesh_context.mesh.abstract_mesh):
        for signature in ahead_of_time.programs(plan)[name]:
            program = signature.trace().lower().compile()
            peak = ahead_of_time.peak_bytes(plan, name, program)
            results.append(Compiled(peak, program.memory_analysis().temp_size_in_bytes, program.as_text()))
    return results


def written_arrays(text):
    """The shape of each array that the program writes to memory. Within a fusion, nothing is written."""
    fused = set(re.findall(r" fusion(?:-start)?\(.*calls=(%[\w.-]+)", text))
    bodies = [each for each in text.split("\n\n") if each.strip().partition(" ")[0] not in fused]
    results = re.findall(
        r"= (.*?) (?:fusion|fusion-done|custom-call|copy|copy-start|transpose|convert)\(", "\n".join(bodies)
    )
    return {
        without_ones(map(int, shape.split(","))) for each in results for shape in re.findall(r"\w\[([\d,]+)\]", each)
    }


def without_ones(shape):
    return tuple(sorted(size for size in shape if size > 1))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("run", IN_PLACE + WIDENED, ids=" ".join)
def test_the_estimate_is_at_most_a_quarter_over_the_compilers_figure_and_never_under(run, name):
    plan = plan_on(*run)
    peak, estimate = max(each.peak for each in compiled(run, name)), plan.peak_bytes()[name]
    print(f"\n{' '.join(run)} {name}: {peak / GIB:.2f} GiB compiled, {estimate / GIB:.2f} estimated", end=" ")
    assert peak <= estimate <= min(1.25 * peak, plan.mesh_context.hardware.memory)


@pytest.mark.parametrize("name", ["prefill", "decode"])
@pytest.mark.parametrize("run", IN_PLACE + WIDENED, ids=" ".join)
def test_sampling_has_no_room_for_a_copy_of_the_cache(run, name):
    keys = signatures.abstract_cache(plan_on(*run)).kv[0]
    assert all(each.temporary < keys.size * keys.dtype.itemsize for each in compiled(run, name))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("run", [*IN_PLACE, WIDENED[0]], ids=" ".join)
def test_weights_are_read_where_they_lie_unless_they_are_widened(run, name):
    plan = plan_on(*run)
    weights = jax.tree.leaves(abstract_decoder(plan.memory.architecture, plan.weight_layout()))
    large = [each.shape for each in weights if math.prod(each.shape[-2:]) > 2**20]
    stacks, layers = set(large), {shape[1:] for shape in large if len(shape) > 2}
    experts = plan.memory.architecture.experts
    lengths = {"prefill": [plan.mesh_context.hardware.prefill_chunk], "decode": plan.batch_sizes}
    copies = set()
    for program, tokens in zip(compiled(run, name), itertools.cycle(lengths.get(name, plan.pack_lengths))):
        # A longer pack goes through the MLP in chunks, and that loop gets a copy of one layer's matrices.
        sought = stacks | layers if tokens <= plan.pack_lengths[0] else stacks
        # Activations have a row for each token, or for each of its experts, and may have a matrix's shape by chance.
        rows = {tokens, tokens * experts.per_token if experts else tokens}
        copies |= written_arrays(program.text) & {without_ones(each) for each in sought if rows.isdisjoint(each[-2:])}
    assert bool(copies) == (run in WIDENED), copies


@pytest.mark.parametrize("name", PROGRAMS)
def test_experts_add_no_loop_or_branch_that_the_host_has_to_steer(name):
    def steered(run):
        text = compiled(run, name)[-1].text
        return sum("known_trip_count" not in line for line in re.findall(r".* (?:while|conditional)\(.*", text))

    assert steered(("h100", "qwen3_30b_a3b", "")) == steered(("h100", "qwen3_8b_base", ""))
