"""The shape of the mesh, the devices' order in it, and arrays on it."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding

from gzero_jax.errors import UserError
from gzero_jax.model.sharding import MESH_AXES, RULES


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


def local_view(array: Array, replica: Mesh) -> Array:
    """The same buffers as an array of one replica. That holds all of it, since weights repeat along `data`."""
    assert isinstance(array.sharding, NamedSharding)
    if array.sharding.mesh == replica:
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, NamedSharding(replica, array.sharding.spec), shards)
