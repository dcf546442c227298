"""The static argument of every compiled program."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from gzero_jax.engine.mesh.hardware import XLA, Hardware, Kernels
from gzero_jax.model.grouped_matmul import GroupedMatmul
from gzero_jax.model.lora import Axes
from gzero_jax.model.sharding import Rules
from gzero_jax.pretrained.architecture import Architecture


@dataclass(frozen=True)
class MeshContext:
    """A mesh with its hardware, dtype and kernels: all that a program is specialised on besides its shapes."""

    mesh: Any
    """A `Mesh`, or an `AbstractMesh` until there are devices."""
    hardware: Hardware
    dtype: str
    kernels: Kernels
    fully_sharded: bool = False
    """Whether the tensor axis serves as more of the FSDP axis, so that each device has a pack of its own."""
    precise: bool = False
    """Whether a forward pass keeps its activations from being rounded to `dtype`."""
    distills: bool = False
    """Whether scoring also finds the likeliest tokens, and training takes a teacher's."""
    frozen_layers: int = 0
    """How many of the first layers no adapter changes. The backward pass stops above them."""

    def for_delta(self, architecture: Architecture) -> "MeshContext":
        """The context in which δ is scored.

        Activations in bfloat16 tip a router's near-ties, and each swapped expert moves δ far more than rounding does.
        """
        if not architecture.experts or self.dtype == "float32":
            return self
        return dataclasses.replace(self, precise=True, kernels=self.kernels._replace(packed_attention=XLA))

    @property
    def tensor(self) -> int:
        """The devices that share one sequence."""
        return 1 if self.fully_sharded else self.mesh.shape["tensor"]

    @property
    def data_shards(self) -> int:
        """The groups of `tensor` devices.

        Each has its own packed sequence, decode slots and cache pages, so attention needs no communication.
        """
        return self.mesh.size // self.tensor

    @property
    def activation_dtype(self) -> str:
        return "float32" if self.precise else self.dtype

    @property
    def attention_dtype(self) -> str:
        return self.hardware.attention_dtype(self.activation_dtype)

    @property
    def grouped_matmul(self) -> GroupedMatmul:
        return self.hardware.grouped_matmul(self.kernels.grouped_matmul)

    def rules(self, column: str) -> Rules:
        return Rules(self.mesh, "fully_sharded" if self.fully_sharded and column == "packed" else column)

    def per_device(self, local: Callable[..., Any], inputs: Sequence[Axes], *outputs: Axes) -> Callable[..., Any]:
        """`local` on each device's part of its arguments. The logical axes of those and of its results are given."""
        rules = self.rules("packed")
        in_specs, out_specs = (tuple(rules.spec(*axes) for axes in each) for each in (inputs, outputs))
        out_spec = out_specs if len(outputs) > 1 else out_specs[0]
        return jax.shard_map(local, mesh=self.mesh, in_specs=in_specs, out_specs=out_spec, check_vma=False)
