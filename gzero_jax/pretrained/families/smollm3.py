"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from collections.abc import Mapping
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.pretrained.families.family import Family


def _has_rope(config: Mapping[str, Any], layer: int) -> bool:
    flags = config.get("no_rope_layers")  # In spite of its name, 1 means that the layer has RoPE.
    if flags is None:
        return (layer + 1) % config["no_rope_layer_interval"] != 0
    if len(flags) <= layer:
        raise UserError("no_rope_layers must name each of the num_hidden_layers.")
    return bool(flags[layer])


SMOLLM3 = Family(
    "smollm3",
    ("SmolLM3ForCausalLM",),
    defaults={"tie_word_embeddings": True, "rope_theta": 2e6, "num_key_value_heads": 4, "no_rope_layer_interval": 4},
    reads_mlp_bias=True,
    reads_max_window_layers=False,
    has_rope=_has_rope,
)
