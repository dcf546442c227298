"""What `config.json` says about a decoder, and the tensors that follow from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gzero_jax.errors import UserError
from gzero_jax.pretrained.rope import Rope

FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP = ("gate_proj", "up_proj", "down_proj")

# The logical (output, input) axes of each matrix. They give its shape here, and its sharding in the engine.
MATRIX_AXES = {
    "q_proj": ("heads", "embed"),
    "k_proj": ("kv", "embed"),
    "v_proj": ("kv", "embed"),
    "o_proj": ("embed", "heads"),
    "gate_proj": ("mlp", "embed"),
    "up_proj": ("mlp", "embed"),
    "down_proj": ("embed", "mlp"),
    HEAD: ("vocab", "embed"),
}
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
)


def module_path(name: str, layer: int | str = "{}") -> str:
    """Where checkpoints keep a matrix or a layer's norm. Without `layer`, a template for `str.format`."""
    if name == HEAD:
        return HEAD
    block = "self_attn." if name in (*ATTENTION, "q_norm", "k_norm") else "mlp." if name in MLP else ""
    return f"model.layers.{layer}.{block}{name}"


def is_layer_matrix(tensor: str) -> bool:
    return tensor.endswith(tuple(f".{name}.weight" for name in (*ATTENTION, *MLP)))


class Sizes(NamedTuple):
    """All that a model's speed depends on."""

    layers: int
    width: int
    body: int
    """The parameters of the layers' matrices."""
    head: int
    query_width: int
    kv_width: int

    @property
    def cached_per_token(self) -> int:
        return 2 * self.layers * self.kv_width


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    norm_eps: float
    biased: frozenset[str]
    qk_norm: bool
    tied_head: bool
    rope: Rope

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        _refuse_unimplemented(config)
        for key in _SIZES:
            if not isinstance(config[key], int) or config[key] < 1:
                raise UserError(f"{key} must be a positive whole number, not {config[key]!r}.")
        family = config["model_type"]
        hidden_size = config["hidden_size"]
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or (128 if family == "qwen3" else hidden_size // heads)
        kv_heads = config.get("num_key_value_heads") or heads
        if heads % kv_heads:
            raise UserError(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads}).")
        attention_bias = ATTENTION[:3] if family == "qwen2" else ATTENTION if config.get("attention_bias") else ()
        mlp_bias = MLP if family == "llama" and config.get("mlp_bias") else ()
        return cls(
            layers=config["num_hidden_layers"],
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            intermediate_size=config["intermediate_size"],
            vocab_size=config["vocab_size"],
            norm_eps=config.get("rms_norm_eps", 1e-6),
            biased=frozenset((*attention_bias, *mlp_bias)),
            qk_norm=family == "qwen3",
            tied_head=config.get("tie_word_embeddings", False),
            rope=Rope.from_config(config, head_dim),
        )

    @property
    def context_length(self) -> int:
        return self.rope.context_length

    @property
    def sizes(self) -> Sizes:
        body = self.layers * sum(math.prod(self.matrix_shape(name)) for name in (*ATTENTION, *MLP))
        return Sizes(
            self.layers, self.hidden_size, body, self.vocab_size * self.hidden_size, self.size("heads"), self.size("kv")
        )

    def size(self, axis: str) -> int:
        return {
            "layers": self.layers,
            "embed": self.hidden_size,
            "heads": self.heads * self.head_dim,
            "kv": self.kv_heads * self.head_dim,
            "head_dim": self.head_dim,
            "mlp": self.intermediate_size,
            "vocab": self.vocab_size,
        }[axis]

    def matrix_shape(self, name: str) -> tuple[int, int]:
        outputs, inputs = MATRIX_AXES[name]
        return self.size(outputs), self.size(inputs)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint of this model holds."""
        shapes = {f"{EMBEDDING}.weight": self.matrix_shape(HEAD), f"{FINAL_NORM}.weight": (self.hidden_size,)}
        if not self.tied_head:
            shapes[f"{HEAD}.weight"] = self.matrix_shape(HEAD)
        norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), self.hidden_size)
        if self.qk_norm:
            norms |= dict.fromkeys(("q_norm", "k_norm"), self.head_dim)
        for layer in range(self.layers):
            shapes |= {f"{module_path(name, layer)}.weight": (size,) for name, size in norms.items()}
            shapes |= {f"{module_path(name, layer)}.weight": self.matrix_shape(name) for name in (*ATTENTION, *MLP)}
            shapes |= {f"{module_path(name, layer)}.bias": self.matrix_shape(name)[:1] for name in self.biased}
        return shapes


def _refuse_unimplemented(config: Mapping[str, Any]) -> None:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise UserError(f"model_type {family!r} is not implemented; {', '.join(FAMILIES)} are.")
    for name in config.get("architectures") or ():
        if name != FAMILIES[family]:
            raise UserError(f"The architecture {name} is not implemented; {FAMILIES[family]} is.")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UserError(f"hidden_act {config['hidden_act']!r} is not implemented; silu is.")
    if _has_a_sliding_layer(config):
        raise UserError("Sliding-window attention (use_sliding_window, layer_types) is not implemented.")
    if config.get("quantization_config"):
        raise UserError("quantization_config is not implemented. Use the model's unquantised weights.")


def _has_a_sliding_layer(config: Mapping[str, Any]) -> bool:
    """Whether any layer attends to less than all tokens. The defaults are those of transformers."""
    if config.get("layer_types"):
        return set(config["layer_types"]) != {"full_attention"}
    has_a_window = config.get("use_sliding_window") and config.get("sliding_window", 4096) is not None
    return bool(has_a_window) and config.get("max_window_layers", 28) < config["num_hidden_layers"]
