"""What `plan` compiles, on CPU devices, so that it is checked where libtpu is missing too."""

import jax

from gzero_jax.config import Config
from gzero_jax.engine import ahead_of_time
from gzero_jax.engine.mesh.plan import ExecutionPlan
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.session.limits import run_limits
from tests import shapes


def test_every_program_compiles_from_its_abstract_arguments():
    small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 256, "head_dim": 16}
    architecture = Architecture.from_config(shapes.MODELS["qwen3_8b_base"] | small | {"max_position_embeddings": 64})
    config = Config().with_flags(mesh="1,1,2", decode_slots=4)
    plan = ExecutionPlan.for_devices(
        config.engine, config.lora, architecture, run_limits(config, architecture.context_length), jax.devices()[:2]
    )
    for name, resident in plan.resident_bytes().items():
        assert ahead_of_time.compiled_peak_bytes(plan, name, frozenset({0})) >= resident > 0
