"""Weights for the decoder: abstract, or streamed from safetensors to their shards."""

import concurrent.futures
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gzero_jax.model.cpu import LayerMatrices, as_bits
from gzero_jax.model.decoder import Decoder
from gzero_jax.model.parameters import Parameter, Source, Sources, WeightLayout
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.quantization import Quantized, quantize
from gzero_jax.pretrained.tensors import Tensors

Block = tuple[slice, ...]


def abstract_decoder(architecture: Architecture, layout: WeightLayout) -> Decoder:
    """A decoder of shapes and shardings only, which is enough to compile for."""
    return _decoder(architecture, layout, layout.abstract)


def load_decoder(architecture: Architecture, tensors: Tensors, layout: WeightLayout) -> Decoder:
    """Reads one parameter at a time, and of that only the block that this host's devices hold."""

    def load(parameter: Parameter) -> Any:
        target = layout.abstract(parameter)
        targets = jax.tree.leaves(target)
        block = _own_block(targets[0])
        buffers = [np.empty([part.stop - part.start for part in block[: x.ndim]], x.dtype) for x in targets]

        stacked, (rows, *columns) = block[: parameter.stacked_axes], block[parameter.stacked_axes :]

        def read(index: tuple[int, ...]) -> None:
            in_block = tuple(each - part.start for each, part in zip(index, stacked, strict=True))
            _read_into([buffer[in_block] for buffer in buffers], tensors, parameter.sources(index, rows), (*columns,))

        list(threads.map(read, itertools.product(*(range(part.start, part.stop) for part in stacked))))
        arrays = (_placed(buffer, block, like) for buffer, like in zip(buffers, targets, strict=True))
        return jax.tree.unflatten(jax.tree.structure(target), arrays)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        return _decoder(architecture, layout, load)


def _decoder(architecture: Architecture, layout: WeightLayout, source: Source) -> Decoder:
    def in_place(stack: Any) -> LayerMatrices:
        if stack.dtype != layout.dtype:
            return LayerMatrices(stack)
        if isinstance(stack, jax.ShapeDtypeStruct):
            matrix = layout.rules.abstract(jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype), ())
            return LayerMatrices((matrix,) * len(stack))
        return LayerMatrices(tuple(layout.rules.put(matrix, ()) for matrix in np.asarray(stack)))

    def arranged(parameter: Parameter) -> Any:
        value = source(parameter)
        if not layout.keeps_in_place(parameter):
            return value
        return value._replace(values=in_place(value.values)) if isinstance(value, Quantized) else in_place(value)

    return Decoder(architecture, layout.tensor, layout.dtype, arranged)


def _read_into(buffers: list[np.ndarray], tensors: Tensors, sources: Sources, columns: Block) -> None:
    """Fills an array with the sources' rows, or a quantised one and its scales."""
    values, *scales = buffers
    end = 0
    for name, rows in sources:
        own = slice(end, end := end + rows.stop - rows.start)
        if scales:
            whole_rows, scales[0][own] = quantize(tensors.read(name, (rows,)))
            read = whole_rows[:, *columns]
        else:
            read = tensors.read(name, (rows, *columns))
        values[own] = as_bits(read.astype(jnp.bfloat16, copy=False)) if values.dtype == np.uint16 else read


def _own_block(target: jax.ShapeDtypeStruct) -> Block:
    """The smallest block that holds all of this host's shards."""
    indices = target.sharding.addressable_devices_indices_map(target.shape).values()
    bounds = np.array([_bounds(index, target.shape) for index in indices])
    return tuple(map(slice, bounds[..., 0].min(axis=0).tolist(), bounds[..., 1].max(axis=0).tolist()))


def _placed(buffer: np.ndarray, block: Block, target: jax.ShapeDtypeStruct) -> Array:
    def shard(index: Any) -> np.ndarray:
        bounds = zip(_bounds(index, target.shape), block, strict=False)
        return buffer[tuple(slice(start - part.start, end - part.start) for (start, end), part in bounds)]

    return jax.make_array_from_callback(target.shape, target.sharding, shard).block_until_ready()


def _bounds(index: Any, shape: tuple[int, ...]) -> list[tuple[int, int]]:
    return [part.indices(size)[:2] for part, size in zip(index, shape, strict=True)]
