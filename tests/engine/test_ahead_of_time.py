"""What `plan` compiles, on CPU devices, so that it is checked where libtpu is missing too."""

import jax
import pytest

from gzero_jax.config import Config
from gzero_jax.engine import ahead_of_time
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.session.limits import run_limits
from tests import shapes

pytestmark = pytest.mark.integration

# A narrow vocabulary, because the compiler drops the head from programs that do not use it.
SMALL = {"num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 2048, "vocab_size": 32, "head_dim": 16}


@pytest.fixture(scope="module")
def plan():
    architecture = Architecture.from_config(shapes.MODELS["qwen3_8b_base"] | SMALL | {"max_position_embeddings": 64})
    config = Config().with_flags(mesh="1,1,2", decode_slots=4, dtype="float32", cache_tokens=4096)
    limits = run_limits(config, architecture.context_length)
    return ExecutionPlan.for_devices(config.engine, config.lora, architecture, limits, jax.devices()[:2])


@pytest.mark.parametrize(
    ("name", "weights", "adapters", "stacked", "caches"),
    [
        ("prefill", 1, 0, 2, 1),
        ("decode", 1, 0, 2, 1),
        ("score", 1, 0, 1, 0),
        ("train", 1, 2, 0, 0),
        ("adam", 0, 4, 0, 0),
    ],
)
def test_the_compiler_sees_the_bytes_that_we_estimate_and_adds_its_own(name, weights, adapters, stacked, caches, plan):
    compiled = ahead_of_time.programs(plan)[name][-1].trace().lower().compile().memory_analysis()
    memory = plan.memory
    arguments = weights * memory.weights + adapters * memory.adapter + caches * plan.pages * memory.page
    arguments += stacked * memory.stacked_adapter
    assert compiled.argument_size_in_bytes == pytest.approx(arguments, rel=0.02)

    beyond_resident = ahead_of_time.compiled_peak_bytes(plan, name, frozenset({0})) - plan.resident_bytes()[name]
    results = compiled.output_size_in_bytes - compiled.alias_size_in_bytes
    assert beyond_resident == pytest.approx(compiled.temp_size_in_bytes + results, rel=0.02) and beyond_resident > 0
