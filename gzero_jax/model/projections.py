"""Which of a checkpoint's matrices are fused into one, and in what order their rows lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from gzero_jax.pretrained.architecture import HEAD, MATRIX_AXES, Architecture

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "o_proj": ("o_proj",),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "down_proj": ("down_proj",),
    HEAD: (HEAD,),
}


@dataclass(frozen=True)
class Projection:
    """Matrices that share their input, and so are multiplied as one.

    Its rows are `shards` equal blocks, each with a share of every matrix. So a tensor-parallel device holds its own
    heads of q, k and v, and splitting the result moves nothing between devices.
    """

    name: str
    matrices: tuple[str, ...]
    widths: tuple[int, ...]
    """The outputs of each matrix."""
    inputs: int
    shards: int

    @property
    def axes(self) -> tuple[str, str]:
        return MATRIX_AXES[self.matrices[0]]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.widths), self.inputs

    def join(self, arrays: Sequence[Array]) -> Array:
        """One array from one for each matrix, along the last axis."""
        blocks = [x.reshape(*x.shape[:-1], self.shards, x.shape[-1] // self.shards) for x in arrays]
        return jnp.concatenate(blocks, axis=-1).reshape(*arrays[0].shape[:-1], sum(self.widths))

    def split(self, y: Array) -> list[Array]:
        """Undoes `join`."""
        blocks = jnp.split(y.reshape(*y.shape[:-1], self.shards, -1), np.cumsum(self.widths[:-1]) // self.shards, -1)
        return [block.reshape(*y.shape[:-1], -1) for block in blocks]

    def sources(self, rows: slice) -> Iterator[tuple[str, slice]]:
        """The matrices, and the rows of each, that make up these rows."""
        start = 0
        for shard in range(self.shards):
            for matrix, width in zip(self.matrices, self.widths, strict=True):
                size = width // self.shards
                first, end = max(rows.start - start, 0), min(rows.stop - start, size)
                if first < end:
                    yield matrix, slice(shard * size + first, shard * size + end)
                start += size


def projections(architecture: Architecture, tensor: int) -> dict[str, Projection]:
    """A model's projections, on a mesh with this many tensor-parallel devices."""
    result = {}
    for name, matrices in _FUSED.items():
        widths, (inputs, *_) = zip(*map(architecture.matrix_shape, matrices), strict=True)
        result[name] = Projection(name, matrices, widths, inputs, math.gcd(tensor, *widths) if widths[1:] else 1)
    return result
