"""Products in which each row takes the matrix of its own expert. The rows are sorted by expert, and come in blocks.

Arrays here have E experts, N blocks, R rows in a block, I inputs and O outputs.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import megablox
from jax.typing import DTypeLike

from gzero_jax.model.cpu import from_bits, frozen_matmul
from gzero_jax.model.matmul import contract
from gzero_jax.model.triton_matmul import grouped_product, offsets_overflow

_MOST_ROWS_OF_A_KERNEL = 4096
# Rows, and then both sides of a matrix. Twice buffered, these tiles take 6 MB of a TPU's 16 MB of vector memory.
_TILE_ROWS = 128
_TILE_WIDTH = 1024
_LANES = 128
_FEWEST_TRITON_ROWS = 16
_MOST_TRITON_ROWS = 64


class Matrices(NamedTuple):
    """The experts' matrices of all layers, one layer after the other.

    Taking one layer out first would copy all of its experts, of which a step may need few.
    """

    values_EOI: Array
    scales_EO: Array | None


class Blocks(NamedTuple):
    """A division of sorted rows into blocks."""

    rows: int
    number: Array | int | None
    """An array follows the routing, and a GPU would wait for the host to read it. None is one block of all rows."""
    bounds: Callable[[Array], tuple[Array, Array]]
    """Gives a block's first row, and the end of those that count."""
    multiply: Callable[[Array, Array, Matrices, bool], Array]
    """(block, x_RI, matrices, backward) -> `x @ matrix.T`, or backward `x @ matrix`. Other rows are junk."""


GroupedMatmul = Callable[[Array, Array, int, float, DTypeLike], Blocks]
"""(rows of each of a layer's experts, its first expert in `Matrices`, most rows, mean rows of an expert, dtype)"""


def expert_by_expert(
    counts_E: Array, first: Array, most: int, mean: float, dtype: DTypeLike, longest: int = 128, fixed: bool = False
) -> Blocks:
    """Blocks that each have one expert, and so are plain products.

    An expert that has no row is never read, unless the number of blocks is `fixed`: then the last ones are empty.
    """
    rows = min(longest, 4 * math.ceil((mean + math.sqrt(mean)) / 4))
    locate = functools.partial(_block_of_one_expert, counts_E, rows)

    def multiply(block: Array, x: Array, matrices: Matrices, backward: bool) -> Array:
        values_OI, scales_O = jax.tree.map(lambda stack: stack[first + locate(block)[0]], matrices)
        scales_O = 1 if scales_O is None else scales_O
        if backward:
            return contract("ro,oi->ri", x * scales_O, from_bits(values_OI, dtype).astype(dtype))
        return frozen_matmul(x[None], values_OI, dtype, weights_first=True)[0] * scales_O

    number = _most_blocks(len(counts_E), most, rows) if fixed else (-(-counts_E // rows)).sum()
    return Blocks(rows, number, lambda block: locate(block)[1:], multiply)


def by_megablox(
    counts_E: Array, first: Array, most: int, mean: float, dtype: DTypeLike, interpret: bool = False
) -> Blocks:
    """Long blocks that span many experts, for a TPU's kernel. It takes unquantised bfloat16."""
    expected = min(most, _MOST_ROWS_OF_A_KERNEL, 1.25 * mean * len(counts_E))
    rows = _TILE_ROWS * math.ceil(expected / _TILE_ROWS)
    ends_E = jnp.cumsum(counts_E)

    def multiply(block: Array, x: Array, matrices: Matrices, backward: bool) -> Array:
        own_E = jnp.diff(jnp.clip(ends_E - block * rows, 0, rows), prepend=0)
        sizes = jax.lax.dynamic_update_slice(jnp.zeros(len(matrices.values_EOI), jnp.int32), own_E, (first,))
        outputs, inputs = map(_tile_width, matrices.values_EOI.shape[1:])
        tiling = (_TILE_ROWS, outputs, inputs) if backward else (_TILE_ROWS, inputs, outputs)
        return megablox.gmm(
            x.astype(dtype), matrices.values_EOI, sizes, jnp.float32, tiling, None, None, not backward, interpret
        )

    return Blocks(rows, -(-ends_E[-1] // rows), lambda block: (block * rows, ends_E[-1]), multiply)


def by_triton(
    counts_E: Array, first: Array, most: int, mean: float, dtype: DTypeLike, interpret: bool = False
) -> Blocks:
    """A single block, for a GPU's kernel. It takes bfloat16 and int8."""
    tile_rows = _FEWEST_TRITON_ROWS if mean <= _FEWEST_TRITON_ROWS else _MOST_TRITON_ROWS
    tiles_N = jnp.arange(_most_blocks(len(counts_E), most, tile_rows))
    expert_N, start_N, end_N = jax.vmap(functools.partial(_block_of_one_expert, counts_E, tile_rows))(tiles_N)
    ends_E = jnp.cumsum(counts_E)
    expert_R = (ends_E[:-1] <= jnp.arange(most)[:, None]).sum(axis=1)

    def multiply(_: Array, x: Array, matrices: Matrices, backward: bool) -> Array:
        values_EOI, place_N = matrices.values_EOI, first + expert_N
        if offsets_overflow(values_EOI):
            values_EOI, place_N = jax.lax.dynamic_slice_in_dim(values_EOI, first, len(counts_E)), expert_N
        scales_RO = 1 if matrices.scales_EO is None else matrices.scales_EO[first + expert_R]
        x = (x * scales_RO if backward else x).astype(dtype)
        y = grouped_product(x, values_EOI, (place_N, start_N, end_N), tile_rows, backward, interpret)
        return y if backward else y * scales_RO

    return Blocks(most, None, lambda block: (block, ends_E[-1]), multiply)


def _most_blocks(experts: int, most: int, rows: int) -> int:
    """How many blocks of one expert each suffice for any routing."""
    return min(most, (most + experts * (rows - 1)) // rows)


def _block_of_one_expert(counts_E: Array, rows: int, block: Array) -> tuple[Array, Array, Array]:
    """A block's expert, its first row, and the end of that expert's rows. A block after the last is empty."""
    ends_E, blocks_E = jnp.cumsum(counts_E), -(-counts_E // rows)
    last_blocks_E = jnp.cumsum(blocks_E)
    expert = (last_blocks_E[:-1] <= block).sum()
    earlier_blocks = block - (last_blocks_E - blocks_E)[expert]
    return expert, (ends_E - counts_E)[expert] + earlier_blocks * rows, ends_E[expert]


def _tile_width(size: int) -> int:
    """The widest whole lanes that divide the size, or else all of it."""
    return next((width for width in range(_TILE_WIDTH, 0, -_LANES) if size % width == 0), size)
