"""Qwen3.5, dense and with experts."""

import dataclasses

from gzero_jax.pretrained.families.family import Family, Series

_SERIES = Series(
    (248320,),
    "-Base",
    {
        "Qwen/Qwen3.5-27B": (64, 5120, 17408, 24, 4, False, 48),
        "Qwen/Qwen3.5-9B": (32, 4096, 12288, 16, 4, False, 32),
        "Qwen/Qwen3.5-4B": (32, 2560, 9216, 16, 4, True, 32),
        "Qwen/Qwen3.5-2B": (24, 2048, 6144, 8, 2, True, 16),
        "Qwen/Qwen3.5-0.8B": (24, 1024, 3584, 8, 2, True, 16),
    },
    without_suffix=("Qwen/Qwen3.5-27B",),
)

QWEN3_5 = Family(
    "qwen3_5",
    ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
    (_SERIES,),
    head_dim=256,
    qk_norm=True,
    is_hybrid=True,
)
QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    model_type="qwen3_5_moe",
    classes=("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
    series=(),
    is_sparse=lambda _config, _layer: True,
    has_shared_expert=True,
)
