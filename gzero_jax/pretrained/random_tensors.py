"""Random weights at a model's shape, for measuring a machine without the model."""

import zlib

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gzero_jax.pretrained.architecture import Architecture

_POOL = 1 << 20


class RandomTensors:
    """Every read gives the same values, on every host, and nothing is stored.

    A matrix's rows are windows at random places of one pool of numbers, so gigabytes come at the speed of a copy.
    """

    def __init__(self, architecture: Architecture) -> None:
        self._shapes = architecture.tensor_shapes()
        self._pool = np.random.default_rng(0).standard_normal(_POOL, np.float32)

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        (rows, *row_shape), random = self._shapes[name], np.random.default_rng(zlib.crc32(name.encode()))
        if not row_shape:
            return random.normal(0 if name.endswith("bias") else 1, 0.1, rows).astype(ml_dtypes.bfloat16)[index]
        (columns,) = row_shape
        windows = sliding_window_view((self._pool * columns**-0.5).astype(ml_dtypes.bfloat16), columns)
        return windows[random.integers(len(windows), size=rows)[index[0]]][:, *index[1:]]
