"""The families that are implemented, each in a file of its own, and what of their `config.json` is not."""

from collections.abc import Mapping
from typing import Any

from gzero_jax.errors import UserError
from gzero_jax.pretrained.families.family import Family
from gzero_jax.pretrained.families.llama import LLAMA
from gzero_jax.pretrained.families.mistral import MISTRAL
from gzero_jax.pretrained.families.qwen2 import QWEN2
from gzero_jax.pretrained.families.qwen3 import QWEN3, QWEN3_MOE
from gzero_jax.pretrained.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from gzero_jax.pretrained.families.smollm3 import SMOLLM3

FAMILIES = {
    family.model_type: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE, QWEN3_5, QWEN3_5_MOE, SMOLLM3)
}
FULL_ATTENTION = "full_attention"
LINEAR_ATTENTION = "linear_attention"

_SILU = ("silu", "swish")


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's settings. Qwen3.5 nests them beside those of its vision tower, unless it was saved alone."""
    family = FAMILIES.get(str(config.get("model_type")).removesuffix("_text"))
    if not (family and family.is_hybrid):
        return dict(config)
    outer = {key: value for key, value in config.items() if value is not None and key != "text_config"}
    inner = config.get("text_config") or {}
    shared = {key: outer[key] for key in outer.keys() & {"architectures", "tie_word_embeddings", "quantization_config"}}
    return outer | inner | shared | {"model_type": family.model_type}


def layer_types(family: Family, config: Mapping[str, Any]) -> list[str]:
    """Each layer's token mixer. The defaults are those of transformers."""
    layers = range(config["num_hidden_layers"])
    if config.get("layer_types"):
        return config["layer_types"]
    if family.is_hybrid:
        interval = config.get("full_attention_interval", 4)
        return [LINEAR_ATTENTION if (layer + 1) % interval else FULL_ATTENTION for layer in layers]
    has_a_window = family.has_window(config)
    first = config.get("max_window_layers", 28) if family.reads_max_window_layers else 0
    return ["sliding_attention" if has_a_window and layer >= first else FULL_ATTENTION for layer in layers]


def family_of(config: Mapping[str, Any]) -> Family:
    """It refuses by name what the config asks for, and the decoder does not do."""
    if not (family := FAMILIES.get(config.get("model_type", ""))):
        raise UserError(f"model_type {config.get('model_type')!r} is not implemented; {', '.join(FAMILIES)} are.")
    for name in config.get("architectures") or ():
        if name not in family.classes:
            raise UserError(f"The architecture {name} is not implemented; {family.classes[0]} is.")
    for key in ("hidden_act", "output_gate_type"):
        if config.get(key, "silu") not in _SILU:
            raise UserError(f"{key} {config[key]!r} is not implemented; silu is.")
    if config.get("quantization_config"):
        raise UserError("quantization_config is not implemented. Use the model's unquantised weights.")
    if family.is_hybrid and not config.get("attn_output_gate", True):
        raise UserError("attn_output_gate=false is not implemented.")
    return family


def refuse_unimplemented_layers(family: Family, config: Mapping[str, Any]) -> None:
    types = layer_types(family, config)
    known = {FULL_ATTENTION, LINEAR_ATTENTION} if family.is_hybrid else {FULL_ATTENTION}
    if "sliding_attention" in types:
        raise UserError("Sliding windows (sliding_window, use_sliding_window, layer_types) are not implemented.")
    if unknown := set(types) - known:
        raise UserError(f"{min(unknown)!r} in layer_types is not implemented for this model_type.")
    if len(types) != config["num_hidden_layers"] or FULL_ATTENTION not in types:
        raise UserError(f"layer_types must name each of the num_hidden_layers, and at least one {FULL_ATTENTION}.")
