"""Qwen2 and Qwen2.5."""

from gzero_jax.pretrained.families.family import Family, Series

_SERIES = Series(
    (151936, 152064),
    "-Instruct",
    {
        "Qwen/Qwen2.5-32B": (64, 5120, 27648, 40, 8, False),
        "Qwen/Qwen2.5-14B": (48, 5120, 13824, 40, 8, False),
        "Qwen/Qwen2.5-7B": (28, 3584, 18944, 28, 4, False),
        "Qwen/Qwen2.5-3B": (36, 2048, 11008, 16, 2, True),
        "Qwen/Qwen2.5-1.5B": (28, 1536, 8960, 12, 2, True),
        "Qwen/Qwen2.5-0.5B": (24, 896, 4864, 14, 2, True),
    },
)

QWEN2 = Family("qwen2", ("Qwen2ForCausalLM",), (_SERIES,), has_qkv_bias=True)
