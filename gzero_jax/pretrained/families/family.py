"""How a family of models differs from a plain Llama, and the sizes in which it is published."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

SHAPE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
    "linear_num_value_heads",
)


class Series(NamedTuple):
    """Dense models that were published together. They are named where a larger one does not fit."""

    vocab_sizes: tuple[int, ...]
    """They tell apart the series of one family."""
    suffix: str
    """Each size comes with and without this at the end of its name, but for those in `without_suffix`."""
    shapes: Mapping[str, tuple[int, ...]]
    """The values of `SHAPE_KEYS` in each model's `config.json`, the largest model first."""
    without_suffix: tuple[str, ...] = ()


def _has_window(config: Mapping[str, Any]) -> bool:
    return bool(config.get("use_sliding_window")) and config.get("sliding_window", 4096) is not None


@dataclass(frozen=True)
class Family:
    model_type: str
    classes: tuple[str, ...]
    """The classes of transformers that its `config.json` may name."""
    series: tuple[Series, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers takes for a key that `config.json` lacks, where a Llama's would be otherwise."""
    head_dim: int | None = None
    """The default in transformers. None divides the width among the heads."""
    qk_norm: bool = False
    has_qkv_bias: bool = False
    """Whether q, k and v have a bias and o has none, whatever `attention_bias` says."""
    reads_attention_bias: bool = True
    reads_mlp_bias: bool = False
    has_window: Callable[[Mapping[str, Any]], bool] = _has_window
    """Whether any layer's attention may have a sliding window."""
    reads_max_window_layers: bool = True
    is_hybrid: bool = False
    """Whether it is built as Qwen3.5 is, where most layers have Gated DeltaNet in the place of attention."""
    is_sparse: Callable[[Mapping[str, Any], int], bool] = lambda _config, _layer: False
    """Whether a layer's MLP is a mixture of experts."""
    has_shared_expert: bool = False
    has_rope: Callable[[Mapping[str, Any], int], bool] = lambda _config, _layer: True
