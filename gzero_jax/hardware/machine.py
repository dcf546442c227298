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
