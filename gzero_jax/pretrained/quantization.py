"""`--quantize=int8`: the layers' matrices as 8-bit integers, with one scale for each row.

Only weights are rounded. The embedding, the head, norms and biases keep their precision, and so do all activations.
Sampling, scoring and training use this one copy, because a difference between two bases would land in δ.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.pretrained.architecture import is_layer_matrix
from gzero_jax.pretrained.tensors import Tensors

_LARGEST = 127


class Quantized(NamedTuple):
    """A matrix that stands for `values * scales[..., None]`."""

    values: Any
    scales: Any


def quantize(matrix_OI: np.ndarray) -> Quantized:
    """Rounds to the nearest step, where a row's largest magnitude is 127 steps."""
    matrix_OI = matrix_OI.astype(np.float32)
    scales_O = np.maximum(matrix_OI.max(axis=1), -matrix_OI.min(axis=1)) / np.float32(_LARGEST)
    matrix_OI /= np.where(scales_O > 0, scales_O, 1)[:, None]
    with np.errstate(invalid="ignore"):  # A NaN stays in its row's scale, and is reported where it shows.
        return Quantized(np.rint(matrix_OI, out=matrix_OI).astype(np.int8), scales_O)


@dataclass(frozen=True)
class RoundedTensors:
    """The weights that a quantised model computes with, as floats."""

    exact: Tensors

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        if not is_layer_matrix(name):
            return self.exact.read(name, index)
        values_OI, scales_O = quantize(self.exact.read(name, index[:1]))
        return (values_OI * scales_O[:, None])[:, *index[1:]]


def as_computed(tensors: Tensors, quantization: str) -> Tensors:
    """The weights that this value of `--quantize` leads to."""
    return RoundedTensors(tensors) if quantization == "int8" else tensors
