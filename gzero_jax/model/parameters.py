"""The decoder's parameters: their shapes and logical axes, and the tensors of a checkpoint that they are made of."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gzero_jax.model.lora import Axes
from gzero_jax.model.projections import Projection
from gzero_jax.model.sharding import Rules
from gzero_jax.pretrained.architecture import HEAD, MATRIX_AXES, Architecture, Shape, expert_path, layer_path
from gzero_jax.pretrained.quantization import Quantized

Sources = Iterable[tuple[str, slice]]
"""Tensors of a checkpoint, with the rows of each."""


class Parameter(NamedTuple):
    axes: Axes
    shape: Shape
    sources: Callable[[Sequence[int], slice], Sources]
    """Gives what makes up some rows, at an index into the stacked axes."""
    kind: Literal["matrix", "float32", "other"] = "other"
    """A layer's matrix may be quantised. Small parameters that bfloat16 would coarsen stay in float32."""

    @property
    def stacked_axes(self) -> int:
        return sum(axis in ("layers", "experts") for axis in self.axes)

    @classmethod
    def whole(cls, path: str, axes: Axes, shape: Shape) -> "Parameter":
        """The weight of a module outside the layers."""
        return cls(axes, shape, lambda _, rows: [(f"{path}.weight", rows)])

    @classmethod
    def table(cls, architecture: Architecture, path: str) -> "Parameter":
        """The embedding or the head."""
        return cls.whole(path, MATRIX_AXES[HEAD], architecture.matrix_shape(HEAD))

    @classmethod
    def small(cls, architecture: Architecture, layers: Sequence[int], name: str) -> "Parameter":
        """One of `Architecture.small_tensors`, in these layers."""
        shape = architecture.small_tensors(architecture.layer_kinds[layers[0]])[name]
        axes = ("embed",) if name.endswith("layernorm.weight") else (None,) * len(shape)
        return cls(
            ("layers", *axes),
            (len(layers), *shape),
            lambda index, rows: [(layer_path(layers[index[0]], name), rows)],
            "float32" if name.startswith("linear_attn.") else "other",
        )

    @classmethod
    def fused(cls, architecture: Architecture, projection: Projection, kind: str) -> "Parameter":
        """The `weight` or the `bias` of a projection, in all of its layers."""

        def sources(index: Sequence[int], rows: slice) -> Sources:
            for name, own in projection.sources(rows):
                yield f"{architecture.module_path(name, projection.layers[index[0]])}.{kind}", own

        axes, shape = ("layers", *projection.axes), (len(projection.layers), *projection.shape)
        return cls(axes, shape, sources, "matrix") if kind == "weight" else cls(axes[:2], shape[:2], sources)

    @classmethod
    def of_experts(cls, architecture: Architecture, *matrices: str) -> "Parameter":
        """These matrices one below the other, for all routed experts. An expert's rows are never split."""
        assert architecture.experts
        layers, (outputs, inputs) = architecture.sparse_layers, architecture.expert_shape(matrices[0])

        def sources(index: Sequence[int], _: slice) -> Sources:
            return [(f"{expert_path(layers[index[0]], index[1], name)}.weight", slice(0, outputs)) for name in matrices]

        shape = len(layers), architecture.experts.number, len(matrices) * outputs, inputs
        return cls(("layers", "experts", None, None), shape, sources, "matrix")


Source = Callable[[Parameter], Any]
"""A function that gives a parameter's value."""


@dataclass(frozen=True)
class WeightLayout:
    """How the devices hold the weights."""

    rules: Rules
    tensor: int
    dtype: DTypeLike
    """The dtype that the weights are multiplied in."""
    matrix_dtype: DTypeLike
    """The dtype that the layers' matrices are kept in: `dtype`, int8, or uint16 for `cpu.as_bits`."""
    quantized: bool = False
    """Whether they hold int8 values, in whichever dtype, and have scales."""
    in_place: bool = False
    """Whether the projections are kept as `cpu.LayerMatrices`."""

    def keeps_in_place(self, parameter: Parameter) -> bool:
        return self.in_place and parameter.kind == "matrix" and parameter.stacked_axes == 1

    def abstract(self, parameter: Parameter) -> Any:
        axes, shape = parameter.axes, parameter.shape
        dtype = {"matrix": self.matrix_dtype, "float32": jnp.float32}.get(parameter.kind, self.dtype)
        if self.keeps_in_place(parameter) and (dtype, self.dtype) == ("uint16", "bfloat16"):
            dtype = self.dtype  # It is neither copied nor widened, which is what the bits would speed up.
        values = self.rules.abstract(jax.ShapeDtypeStruct(shape, dtype), axes)
        if not (self.quantized and parameter.kind == "matrix"):
            return values
        return Quantized(values, self.rules.abstract(jax.ShapeDtypeStruct(shape[:-1], jnp.float32), axes[:-1]))
