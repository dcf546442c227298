"""Qwen3, dense and with experts."""

from collections.abc import Mapping
from typing import Any

from gzero_jax.pretrained.families.family import Family, Series

_SERIES = Series(
    (151936,),
    "-Base",
    {
        "Qwen/Qwen3-32B": (64, 5120, 25600, 64, 8, False),
        "Qwen/Qwen3-14B": (40, 5120, 17408, 40, 8, False),
        "Qwen/Qwen3-8B": (36, 4096, 12288, 32, 8, False),
        "Qwen/Qwen3-4B": (36, 2560, 9728, 32, 8, True),
        "Qwen/Qwen3-1.7B": (28, 2048, 6144, 16, 8, True),
        "Qwen/Qwen3-0.6B": (28, 1024, 3072, 16, 8, True),
    },
    without_suffix=("Qwen/Qwen3-32B",),
)


def _is_sparse(config: Mapping[str, Any], layer: int) -> bool:
    is_listed_as_dense = layer in (config.get("mlp_only_layers") or ())
    return not is_listed_as_dense and (layer + 1) % config.get("decoder_sparse_step", 1) == 0


QWEN3 = Family("qwen3", ("Qwen3ForCausalLM",), (_SERIES,), head_dim=128, qk_norm=True)
QWEN3_MOE = Family(
    "qwen3_moe", ("Qwen3MoeForCausalLM",), qk_norm=True, reads_max_window_layers=False, is_sparse=_is_sparse
)
