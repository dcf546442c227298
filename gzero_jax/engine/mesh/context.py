"""The static argument of every compiled program."""

from dataclasses import dataclass
from typing import Any

from gzero_jax.engine.attention.kernels import Kernels
from gzero_jax.engine.mesh.hardware import Hardware
from gzero_jax.engine.mesh.sharding import Rules


@dataclass(frozen=True)
class MeshContext:
    """A mesh with its hardware, dtype and kernels: all that a program is specialised on besides its shapes."""

    mesh: Any
    """A `Mesh`, or an `AbstractMesh` until there are devices."""
    hardware: Hardware
    dtype: str
    kernels: Kernels

    @property
    def data_shards(self) -> int:
        """The positions on the data and FSDP axes. Each has its own packed sequence, decode slots and cache pages."""
        return self.mesh.shape["data"] * self.mesh.shape["fsdp"]

    @property
    def attention_dtype(self) -> str:
        return self.hardware.attention_dtype(self.dtype)

    def rules(self, column: str) -> Rules:
        return Rules(self.mesh, column)
