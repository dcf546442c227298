"""The mesh, and the one table that maps logical axes onto it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax import Array
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gzero_jax.errors import UserError
from gzero_jax.model.lora import Axes
from gzero_jax.pretrained.architecture import Architecture

MESH_AXES = ("data", "fsdp", "tensor")

_LANES, _DATA, _FSDP, _TENSOR = ("data", "fsdp"), ("data",), ("fsdp",), ("tensor",)

# With many tokens it is cheapest to gather each layer's weights (FSDP). In decoding, a step has few tokens,
# so activations take the weights' own split, and no weight moves.
# fmt: off
RULES: dict[str, dict[str, tuple[str, ...]]] = {
    "lanes":    {"weights": _LANES,  "packed": _LANES,  "decode": _LANES},
    "rows":     {                    "packed": _LANES,  "decode": _DATA},
    "embed":    {"weights": _FSDP,                      "decode": _FSDP},
    "residual": {                    "packed": _TENSOR, "decode": _FSDP},
    "heads":    {"weights": _TENSOR, "packed": _TENSOR, "decode": _TENSOR},
    "kv":       {"weights": _TENSOR, "packed": _TENSOR, "decode": _TENSOR},
    "mlp":      {"weights": _TENSOR, "packed": _TENSOR, "decode": _TENSOR},
    "vocab":    {"weights": _TENSOR, "packed": _TENSOR, "decode": _TENSOR},
}
# fmt: on


@dataclass(frozen=True)
class Rules:
    """One column of the table, on one mesh."""

    mesh: Mesh
    column: str

    def spec(self, *axes: str | None) -> PartitionSpec:
        return PartitionSpec(*(self._mesh_axes(axis) or None for axis in axes))

    def place(self, axes: Axes, shape: Sequence[int]) -> NamedSharding:
        """A dimension that its devices do not divide, such as an odd vocabulary, stays whole."""
        even = (
            axis if size % math.prod(self.mesh.shape[name] for name in self._mesh_axes(axis)) == 0 else None
            for axis, size in zip(axes, shape, strict=False)
        )
        return NamedSharding(self.mesh, self.spec(*even))

    def constrain(self, x: Array, axes: Axes) -> Array:
        return jax.lax.with_sharding_constraint(x, self.place(axes, x.shape))

    def _mesh_axes(self, axis: str | None) -> tuple[str, ...]:
        return RULES.get(axis or "", {}).get(self.column, ())


def build_mesh(spec: str, architecture: Architecture, devices: Sequence[jax.Device]) -> Mesh:
    """The mesh that `--mesh` names. Without one: as much tensor parallelism as the heads allow, then FSDP."""
    if not spec:
        tensor = math.gcd(architecture.kv_heads, len(devices))
        spec = f"fsdp={len(devices) // tensor},tensor={tensor}"
    data, fsdp, tensor = sizes = _parse(spec)
    if data * fsdp * tensor != len(devices):
        raise UserError(
            f"--mesh={spec} needs {data * fsdp * tensor} devices, but JAX sees {len(devices)} ({devices[0].platform}). "
            "Leave --mesh out to have one chosen."
        )
    if architecture.kv_heads % tensor:
        raise UserError(f"--mesh={spec}: tensor must divide the model's {architecture.kv_heads} key-value heads.")
    return Mesh(mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True), MESH_AXES)


def _parse(spec: str) -> tuple[int, ...]:
    if re.fullmatch(r"[1-9]\d*([,x][1-9]\d*){2}", spec):
        return tuple(map(int, re.split("[,x]", spec)))
    parts = [re.fullmatch(r"\s*(data|fsdp|tensor)[=:]([1-9]\d*)\s*", part) for part in spec.split(",")]
    sizes = {part[1]: int(part[2]) for part in parts if part}
    if len(sizes) != len(parts):
        raise UserError(f"--mesh must look like data=1,fsdp=2,tensor=4 or 1,2,4, not {spec!r}.")
    return tuple(sizes.get(axis, 1) for axis in MESH_AXES)
