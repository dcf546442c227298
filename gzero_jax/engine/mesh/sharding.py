"""The mesh, and the one table that maps logical axes onto it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from gzero_jax.errors import UserError
from gzero_jax.model.lora import Axes

MESH_AXES = ("data", "fsdp", "tensor")

_SHARDS = ("data", "fsdp")
_DATA = ("data",)
_FSDP = ("fsdp",)
_TENSOR = ("tensor",)

# With many tokens it is cheapest to gather each layer's weights (FSDP). In decoding, a step has few tokens,
# so activations take the weights' own split, and no weight moves.
# fmt: off
RULES: dict[str, dict[str, tuple[str, ...]]] = {
    "shards":    {"weights": _SHARDS,  "packed": _SHARDS,  "decode": _SHARDS},
    "batch":     {                    "packed": _SHARDS,  "decode": _DATA},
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
        """The sharding of an array.

        A dimension that its devices do not divide, such as an odd vocabulary, stays whole.
        """
        even = (
            axis if size % math.prod(self.mesh.shape[name] for name in self._mesh_axes(axis)) == 0 else None
            for axis, size in zip(axes, shape, strict=False)
        )
        return NamedSharding(self.mesh, self.spec(*even))

    def constrain(self, x: Array, axes: Axes) -> Array:
        return jax.lax.with_sharding_constraint(x, self.place(axes, x.shape))

    def replicate(self, x: Array) -> Array:
        """Gives every device all of an array, so that every host can read it."""
        return self.constrain(x, ())

    def _mesh_axes(self, axis: str | None) -> tuple[str, ...]:
        return RULES.get(axis or "", {}).get(self.column, ())


class MeshShape(NamedTuple):
    data: int
    fsdp: int
    tensor: int

    @classmethod
    def parse(cls, spec: str, devices: int, kind: str) -> "MeshShape":
        if re.fullmatch(r"[1-9]\d*([,x][1-9]\d*){2}", spec):
            shape = cls(*map(int, re.split("[,x]", spec)))
        else:
            parts = [re.fullmatch(r"\s*(data|fsdp|tensor)[=:]([1-9]\d*)\s*", part) for part in spec.split(",")]
            sizes = {part[1]: int(part[2]) for part in parts if part}
            if len(sizes) != len(parts):
                raise UserError(f"--mesh must look like data=1,fsdp=2,tensor=4 or 1,2,4, not {spec!r}.")
            shape = cls(*(sizes.get(axis, 1) for axis in MESH_AXES))
        if math.prod(shape) != devices:
            raise UserError(
                f"--mesh={spec} needs {math.prod(shape)} devices, but JAX sees {devices} ({kind}). "
                "Leave --mesh out to have one chosen."
            )
        return shape

    def parts(self, axis: str | None) -> int:
        """The number of parts into which a weight is cut along this logical axis."""
        return math.prod(getattr(self, name) for name in RULES.get(axis or "", {}).get("weights", ()))

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self._asdict().items())


def kv_copies(kv_heads: int, tensor: int) -> int:
    """How often attention repeats each key-value head, so that the tensor axis divides them."""
    return tensor // math.gcd(kv_heads, tensor)


def arrange(devices: Sequence[jax.Device], replica: tuple[int, ...]) -> np.ndarray:
    """The devices as [replicas, *replica]. Each replica is made of whole hosts, with consecutive ids."""
    hosts: dict[int, list[jax.Device]] = {}
    for device in sorted(devices, key=lambda device: device.id):
        hosts.setdefault(device.process_index, []).append(device)

    def as_mesh(group: np.ndarray) -> np.ndarray:
        try:
            return mesh_utils.create_device_mesh(replica, list(group), allow_split_physical_axes=True)
        except (AssertionError, NotImplementedError, ValueError):  # These hosts form no box in the torus.
            return group.reshape(replica)

    return np.stack([as_mesh(group) for group in np.reshape(np.array([*hosts.values()]), (-1, math.prod(replica)))])


def put(array: np.ndarray, sharding: Sharding) -> Array:
    """Places an array on its devices. Unlike `device_put`, this does not compare the hosts' arrays over the network."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def local_view(array: Array, replica: Mesh) -> Array:
    """The same buffers as an array of one replica. That holds all of it, since weights repeat along `data`."""
    assert isinstance(array.sharding, NamedSharding)
    if array.sharding.mesh == replica:
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(replica, array.sharding.spec), shards)
