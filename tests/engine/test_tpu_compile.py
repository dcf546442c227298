"""Qwen3-8B's programs, compiled for real TPU slices. Nothing runs: the tests read the compiled programs."""

import functools
import math
import re
from collections import deque

import jax
import numpy as np
import pytest
from jax.experimental import topologies

from gzero_jax.config import EngineConfig
from gzero_jax.engine import attention, decoding, objectives, training
from gzero_jax.engine.layout import Layout
from gzero_jax.engine.packing import pack
from gzero_jax.model.lora import Lora, factor_axes, fresh_factors
from gzero_jax.model.weights import abstract_decoder
from gzero_jax.policy import Exchange, Limits
from gzero_jax.pretrained.architecture import MATRIX_AXES, Architecture
from tests import engines

pytest.importorskip("libtpu", reason="libtpu, which compiles for TPUs, is not installed")

QWEN3_8B = Architecture.from_config(
    {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
    }
)
SLICES = {
    "v5litepod-8": {"topology_name": "v5e:2x4", "chips_per_host_bounds": (2, 4, 1)},
    "v4-8": {"topology_name": "v4:2x2x1", "chip_config_name": "megacore"},
    "v5p-8": {"topology_name": "v5p:2x2x1"},
}
SLOW = functools.partial(pytest.param, marks=pytest.mark.slow)


def abstract(name, mesh):
    """At the default limits: 2,048 prompt tokens, and two answers of 8,192."""
    devices = topologies.get_topology_desc(platform="tpu", **SLICES[name]).devices
    layout = Layout.choose(EngineConfig(mesh=mesh), QWEN3_8B, Limits(10240, 18432), devices)
    assert layout.target.kernels
    place = layout.target.rules("weights").place

    def like(array, axes):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place(axes, array.shape))

    fresh = fresh_factors(QWEN3_8B, 32, np.random.default_rng(0))
    adapter = {name: Lora(*map(like, factors, factor_axes(name)), 1.0) for name, factors in fresh.items()}
    cache = decoding.empty_cache.eval_shape(layout.target, QWEN3_8B, layout.pages)
    cache = jax.tree.map(lambda store: like(store, attention.CACHE_AXES), cache)
    return layout, abstract_decoder(QWEN3_8B, "bfloat16", place), adapter, cache


def results_of(operations, compiled):
    """The dimensions of what each of these operations gives, on one chip."""
    lines = re.findall(rf"= (.*?) (?:{operations})\(", compiled.as_text())
    return [tuple(map(int, shape.split(","))) for line in lines for shape in re.findall(r"\w\[([\d,]+)\]", line)]


@pytest.mark.parametrize(
    ("name", "mesh"), [("v5litepod-8", "1,2,4"), SLOW("v5litepod-8", ""), SLOW("v4-8", ""), SLOW("v5p-8", "")]
)
def test_sampling_copies_no_cache_and_decoding_gathers_no_weights(name, mesh):
    layout, decoder, adapter, cache = abstract(name, mesh)
    requests = deque(engines.request(engines.tokens(20, item), 5, item) for item in range(128))
    scheduler = layout.scheduler(requests, ())
    admission, *_ = iter(scheduler.admit, None)
    _, slots = scheduler.seat()
    target, shard = layout.target, math.prod(cache.keys.sharding.shard_shape(cache.keys.shape))
    decode = decoding.decode.lower(target, frozenset({1}), decoder, (adapter,), cache, slots, np.int32(1)).compile()
    prefill = decoding.prefill.lower(target, decoder, (adapter,), cache, admission.prefill).compile()
    pages = np.zeros(target.lanes, np.int32)
    copy = decoding.copy_page.lower(target, cache, pages, pages, QWEN3_8B.layers).compile()

    assert "tpu_custom_call" in decode.as_text() and "tpu_custom_call" in prefill.as_text()
    for program in (decode, prefill, copy):
        assert all(math.prod(shape) < shard for shape in results_of("copy|copy-start|transpose", program))
        assert program.memory_analysis().alias_size_in_bytes >= 2 * 2 * shard
        assert program.memory_analysis().temp_size_in_bytes < 2 * shard
    smallest_matrix = math.prod(QWEN3_8B.matrix_shape("k_proj")) // target.mesh.shape["tensor"]
    assert all(math.prod(shape) < smallest_matrix for shape in results_of("all-gather|all-gather-start", decode))


@pytest.mark.slow
@pytest.mark.parametrize("name", SLICES)
def test_training_on_the_longest_pair_fits_and_computes_no_gradient_for_a_frozen_weight(name):
    layout, decoder, adapter, _ = abstract(name, "")
    (batch,) = pack([Exchange((1,) * 2048, ((1,) * 8192,) * 2)], layout.target.lanes, layout.row_lengths)
    arguments = layout.target, False, decoder, adapter, adapter, batch.rows, objectives.no_objective(batch)
    compiled = training.add_gradient.lower(*arguments).compile()  # The compiler refuses what does not fit.
    memory = compiled.memory_analysis()
    print(f"{name}: {(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30:.1f} GiB per chip")

    rules = layout.target.rules("weights")
    shapes = [(axes, QWEN3_8B.matrix_shape(matrix)) for matrix, axes in MATRIX_AXES.items()]
    frozen = {tuple(sorted(rules.place(axes, shape).shard_shape(shape))) for axes, shape in shapes}
    products = {tuple(sorted(n for n in shape if n > 1)) for shape in results_of("convolution|dot", compiled)}
    assert (32, 4096) in products
    # The head's input gradient is [512 tokens, width], like one shard of a query matrix on eight chips.
    assert not products & frozen - {(512, 4096)}
