"""What the partitioner makes of Qwen3-8B's programs on eight chips. CPU devices stand in, without the kernels."""

import dataclasses
import math
import re
from collections import Counter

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
    r"= \(?\w+\[(?P<shape>[\d,]*)\].*? (?P<kind>all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\(.*"
)


def collectives(folder, name, adapters, mesh=""):
    """Each one's kind, the loops around it, and its elements. A loop's body is there once."""
    config = Config().with_flags(mesh=mesh, packed_attention="xla", paged_attention="xla")
    hardware = dataclasses.replace(emulated_hardware("v5litepod-8"), emulated=False)
    plan = ExecutionPlan.for_devices(
        config.engine, config.lora, QWEN3_8B, run_limits(config, QWEN3_8B.context_length), jax.devices(), hardware
    )
    options = {"xla_dump_to": str(folder), "xla_dump_hlo_pass_re": "spmd-partitioning"}
    with uncached():
        ahead_of_time.trace(plan, name, adapters=adapters).lower().compile(options)
    (dump,) = folder.glob("*after_spmd-partitioning*")
    return [
        (match["kind"], match[0].count("while/body"), math.prod(map(int, filter(None, match["shape"].split(",")))))
        for match in _COLLECTIVE.finditer(dump.read_text())
    ]


@pytest.mark.parametrize(("adapters", "per_layer"), [(0, 2), (1, 4), (2, 6)])
def test_a_decode_step_has_these_collectives(adapters, per_layer, tmp_path):
    counts = Counter((kind, loops) for kind, loops, _ in collectives(tmp_path, "decode", adapters))
    beside_the_layers = {("all-reduce", 1): 5, ("all-gather", 1): 4, ("collective-permute", 1): 8}
    assert counts == {("all-reduce", 2): per_layer} | beside_the_layers


def test_decoding_moves_no_weights_even_where_they_are_split_over_data_shards(tmp_path):
    found = collectives(tmp_path, "decode", 2, mesh="1,2,4")
    smallest_matrix = math.prod(QWEN3_8B.matrix_shape("k_proj")) // 4
    assert max(size for kind, loops, size in found if loops == 2 and kind != "all-reduce") < smallest_matrix


@pytest.mark.parametrize(
    ("name", "reduces", "gathers"), [("prefill", 9, 2), ("score", 11, 3), ("train", 35, 10), ("adam", 0, 0)]
)
def test_the_other_programs_have_these_collectives(name, reduces, gathers, tmp_path):
    counts = Counter(kind for kind, _, _ in collectives(tmp_path, name, 2))
    assert counts == Counter({"all-reduce": reduces, "all-gather": gathers})
