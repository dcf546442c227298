"""What the partitioner makes of Qwen3-8B's programs on eight chips. CPU devices stand in, without the kernels."""

import dataclasses
import math
import re
from collections import Counter
from typing import NamedTuple

import jax
import pytest

from gzero_jax.config import Config
from gzero_jax.engine import ahead_of_time
from gzero_jax.engine.compilation_cache import uncached
from gzero_jax.engine.mesh.emulation import emulated_hardware
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.session.limits import run_limits
from tests import shapes

pytestmark = pytest.mark.integration

QWEN3_8B = Architecture.from_config(shapes.MODELS["qwen3_8b_base"])
_COLLECTIVE = re.compile(
    r"= \(?(?P<dtype>\w+)\[(?P<shape>[\d,]*)\].*? "
    r"(?P<kind>all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(.*"
)
HIDDEN = QWEN3_8B.hidden_size


class Collective(NamedTuple):
    kind: str
    loops: int
    """The loops around it. A loop's body is in the program once."""
    dtype: str
    size: int


def collectives(folder, name, shape=-1, adapters=2, mesh=""):
    config = Config().with_flags(mesh=mesh, packed_attention="xla", paged_attention="xla")
    hardware = dataclasses.replace(emulated_hardware("v5litepod-8"), emulated=False)
    plan = ExecutionPlan.for_devices(
        config.engine, config.lora, QWEN3_8B, run_limits(config, QWEN3_8B.context_length), jax.devices(), hardware
    )
    options = {"xla_dump_to": str(folder), "xla_dump_hlo_pass_re": "spmd-partitioning"}
    with uncached():
        ahead_of_time.programs(plan, adapters=adapters)[name][shape].trace().lower().compile(options)
    (dump,) = folder.glob("*after_spmd-partitioning*")
    found = []
    for match in _COLLECTIVE.finditer(dump.read_text()):
        size = math.prod(map(int, filter(None, match["shape"].split(","))))
        found.append(Collective(match["kind"], match[0].count("while/body"), match["dtype"], size))
    return found


@pytest.mark.parametrize("adapters", [0, 2])
def test_a_decode_layer_has_two_collectives_in_bfloat16_with_any_adapters(adapters, tmp_path):
    found = collectives(tmp_path, "decode", adapters=adapters)
    # The partitioner names no loop for those that `shard_map` wrote, and the layers' are the only such ones.
    in_a_layer = [each for each in found if each.loops != 1]
    assert in_a_layer == 2 * [Collective("all-reduce", 0, "bf16", 128 * HIDDEN)]
    embedding_and_sampling = Counter(each.kind for each in found if each.loops == 1)
    assert embedding_and_sampling == {"all-reduce": 2, "all-gather": 1}


def test_decoding_moves_no_weights_even_where_they_are_split_over_data_shards(tmp_path):
    found = collectives(tmp_path, "decode", mesh="1,2,4")
    smallest_matrix = math.prod(QWEN3_8B.matrix_shape("k_proj")) // 4
    assert max(each.size for each in found if each.kind != "all-reduce") < smallest_matrix


def test_short_packs_gather_each_layers_weights_and_sum_no_activations(tmp_path):
    found = collectives(tmp_path, "score", shape=0)
    per_layer = [each for each in found if each.kind == "all-gather" and each.size % (HIDDEN * 2048) == 0]
    layer, hidden_for_the_head = QWEN3_8B.sizes.body // QWEN3_8B.layers, 8 * 512 * HIDDEN
    assert {each.dtype for each in per_layer} == {"bf16"}
    assert sum(each.size for each in per_layer) == layer + hidden_for_the_head
    assert not [each for each in found if (each.kind, each.dtype) == ("all-reduce", "bf16")]


@pytest.mark.parametrize(("name", "tokens"), [("prefill", 512), ("train", 10240)])
def test_activations_cross_the_tensor_axis_in_bfloat16(name, tokens, tmp_path):
    found = collectives(tmp_path, name)
    # In training, the head takes a chunk at a time. The embedding's rows travel as their bits.
    activations = [each for each in found if each.size in (tokens * HIDDEN, 512 * HIDDEN)]
    assert len(activations) >= 4 and {each.dtype for each in activations} == {"bf16", "u16"}


def test_adams_step_has_no_collective(tmp_path):
    assert collectives(tmp_path, "adam") == []
