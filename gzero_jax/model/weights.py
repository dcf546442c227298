"""Weights into the decoder: abstract, streamed from safetensors to their shards, or with an adapter merged in."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding
from jax.typing import DTypeLike

from gzero_jax.model.cpu import as_bits
from gzero_jax.model.decoder import Decoder, Linear
from gzero_jax.model.lora import Adapter, Axes, Lora
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.tensors import Tensors

Placement = Callable[[Axes, tuple[int, ...]], Sharding]


def abstract_decoder(architecture: Architecture, dtype: DTypeLike, place: Placement) -> Decoder:
    """A decoder of shapes and shardings only, which is enough to compile for hardware that is not here."""
    return Decoder(architecture, lambda _, axes: _abstract(architecture, axes, dtype, place))


def load_decoder(
    architecture: Architecture, tensors: Tensors, dtype: DTypeLike, place: Placement, bits: bool = False
) -> Decoder:
    """Reads one tensor at a time, and of that only the block that this host's devices hold.

    With `bits`, the layers' matrices are kept as `cpu.as_bits` gives them, wherever that loses nothing.
    """

    def read(name: str, axes: Axes, block: tuple[slice, ...]) -> np.ndarray:
        if axes[0] != "layers":
            return tensors.read(name, block).astype(dtype, copy=False)
        layers = range(architecture.layers)[block[0]]
        stack = np.stack(list(threads.map(lambda layer: tensors.read(name.format(layer), block[1:]), layers)))
        if bits and stack.ndim == 3 and jnp.bfloat16 in (stack.dtype, jnp.dtype(dtype)):
            return as_bits(stack.astype(jnp.bfloat16, copy=False))
        return stack.astype(dtype, copy=False)

    def load(name: str, axes: Axes) -> Array:
        target = _abstract(architecture, axes, dtype, place)

        def bounds(index: Any) -> np.ndarray:
            return np.array([part.indices(size)[:2] for part, size in zip(index, target.shape, strict=True)]).T

        own = np.array([*map(bounds, target.sharding.addressable_devices_indices_map(target.shape).values())])
        starts = own[:, 0].min(axis=0)
        ends = own[:, 1].max(axis=0)
        block = read(name, axes, tuple(map(slice, starts, ends)))
        return jax.make_array_from_callback(
            target.shape, target.sharding, lambda index: block[tuple(map(slice, *bounds(index) - starts))]
        ).block_until_ready()

    with concurrent.futures.ThreadPoolExecutor() as threads:
        return Decoder(architecture, load)


def can_merge_lora(decoder: Decoder) -> bool:
    """Whether all weights are float32. No shorter dtype has the digits to keep a small update."""
    return all(weight.dtype == jnp.float32 for weight in jax.tree.leaves(decoder))


def merge_lora(decoder: Decoder, adapter: Adapter) -> Decoder:
    """A decoder whose matrices include the adapter."""

    def merge_into(node: object) -> object:
        if not isinstance(node, Linear) or node.name not in adapter:
            return node
        weight = node.weight.get_value()
        merged = jax.jit(_add_product, out_shardings=weight.sharding)(weight, adapter[node.name])
        return Linear(node.name, merged, None if node.bias is None else node.bias.get_value())

    return jax.tree.map(merge_into, decoder, is_leaf=lambda node: isinstance(node, Linear))


def _add_product(weight: Array, lora: Lora) -> Array:
    return weight + lora.product()


def _abstract(architecture: Architecture, axes: Axes, dtype: DTypeLike, place: Placement) -> jax.ShapeDtypeStruct:
    shape = tuple(architecture.size(axis) for axis in axes if axis)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=place(axes, shape))
