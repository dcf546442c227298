"""The machine that ran a piece of work, or would."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """As much of the hardware and the execution plan as time depends on. Counts are over all chips."""

    kind: str
    """The chip's name in JAX."""
    chips: int = 1
    copies: int = 1
    """The copies of the weights."""
    tensor: int = 1
    """The chips that split each matrix product."""
    slots: int = 1
    cache_tokens: int | None = None
    row_tokens: int = 1
    """The length of a packed sequence. Each group of `tensor` chips takes one at a time."""
    weight_bytes: int = 4
    activation_bytes: int = 4
    matrix_bytes: int | None = None
    """The bytes of a weight in the layers' matrices, if those are quantised."""
    fully_sharded: bool = False
    """Whether each chip takes a packed sequence of its own instead, and gathers the weights."""
    prefill_chunk: int = 512
    draft_tokens: int = 0
    slots_per_read: int = 1
    """How many neighbouring slots of a sequence and its drafts share a reading of its cache."""
    ridge_slots: int = 256
    """The size of a decode batch whose arithmetic takes as long as reading the weights."""
    adapter_parameters: int = 0
    """The numbers in one adapter, as decoding reads it."""
    skips_unused_lora: bool = True
    runs: int = 1
    """The runs that share it, and split its seconds and decode steps."""
