"""The one table that maps logical axes onto the mesh, and the products that follow it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from gzero_jax.model.lora import Axes

MESH_AXES = ("data", "fsdp", "tensor")

_SHARDS = ("data", "fsdp")
_DATA = ("data",)
_FSDP = ("fsdp",)
_TENSOR = ("tensor",)
_COPY = ("fsdp", "tensor")

# "weights" is how they are held. With many tokens it is cheapest to gather each layer's weights: over the FSDP axis
# ("packed"), or over the tensor axis too ("fully_sharded"). In decoding, a step has few tokens, so activations take
# the weights' own split, and no weight moves. Experts never move: they outweigh the tokens that go through them.
# fmt: off
RULES: dict[str, dict[str, tuple[str, ...]]] = {
    "shards":   {"weights": _SHARDS, "packed": _SHARDS, "decode": _SHARDS, "fully_sharded": MESH_AXES},
    "batch":    {                    "packed": _SHARDS, "decode": _DATA,   "fully_sharded": MESH_AXES},
    "embed":    {"weights": _FSDP,                      "decode": _FSDP},
    "residual": {                    "packed": _TENSOR, "decode": _FSDP},
    "heads":    {"weights": _TENSOR, "packed": _TENSOR, "decode": _TENSOR},
    "kv":       {"weights": _TENSOR, "packed": _TENSOR, "decode": _TENSOR},
    "mlp":      {"weights": _TENSOR, "packed": _TENSOR, "decode": _TENSOR},
    "vocab":    {"weights": _TENSOR, "packed": _TENSOR, "decode": _TENSOR},
    "experts":  {"weights": _COPY},
}
# fmt: on

Place = Callable[[Any, Axes], Any]
"""`constrain`, `put` or `abstract` of some `Rules`."""


@dataclass(frozen=True)
class Rules:
    """One column of the table, on one mesh."""

    mesh: Mesh
    column: str

    def spec(self, *axes: str | None) -> PartitionSpec:
        return PartitionSpec(*(self._mesh_axes(axis) or None for axis in axes))

    def place(self, axes: Axes, shape: Sequence[int]) -> NamedSharding:
        """The sharding of an array.

        A dimension that its devices do not divide, such as an odd vocabulary, stays whole. Mesh axes of size 1 are left
        out, because a sum over one would still be a collective.
        """

        def split_by(axis: str | None, size: int) -> tuple[str, ...] | None:
            names = tuple(name for name in self._mesh_axes(axis) if self.mesh.shape[name] > 1)
            return names if names and size % math.prod(self.mesh.shape[name] for name in names) == 0 else None

        return NamedSharding(self.mesh, PartitionSpec(*map(split_by, axes, shape)))

    def constrain(self, x: Array, axes: Axes) -> Array:
        return jax.lax.with_sharding_constraint(x, self.place(axes, x.shape))

    def put(self, array: np.ndarray, axes: Axes) -> Array:
        """Places a host's array. Unlike `device_put`, this does not compare the hosts' arrays over the network."""
        return jax.make_array_from_callback(array.shape, self.place(axes, array.shape), lambda index: array[index])

    def abstract(self, like: Any, axes: Axes) -> Any:
        """The shape, the dtype and the sharding that an array would have, which is enough to compile for."""
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=self.place(axes, like.shape))

    def replicate(self, x: Array) -> Array:
        """Gives every device all of an array, so that every host can read it."""
        return self.constrain(x, ())

    def product(
        self,
        local: Callable[..., Array],
        x_BTI: Array,
        weight_OI: Array,
        operands: Mapping[str, tuple[Array, Axes]],
        axes: tuple[str, str],
        input_dtype: DTypeLike,
        sum_dtype: DTypeLike,
    ) -> Array:
        """The product of `x` with a weight of these axes, of which `local(x, weight, **operands)` is a device's part.

        `x` and its gradient cross between devices in `input_dtype`. One all-reduce in `sum_dtype` adds up the parts.
        """
        arrays = {name: array for name, (array, _) in operands.items()}
        if self.mesh.size == 1:
            return local(x_BTI, weight_OI, **arrays)
        outputs, inputs = axes
        x_spec = self.place(("batch", None, inputs), x_BTI.shape).spec
        held, used = (rules.place(axes, weight_OI.shape).spec for rules in (Rules(self.mesh, "weights"), self))
        specs = {name: self.place(axes, array.shape).spec for name, (array, axes) in operands.items()}
        y_spec = PartitionSpec(x_spec[0], None, used[0])
        summed = tuple(jax.tree.leaves(x_spec[2]))
        varying = set(jax.tree.leaves([*x_spec, *y_spec]))

        def vary(array: Array) -> Array:
            return jax.lax.pcast(array, tuple(sorted(varying - jax.typeof(array).mat.varying)), to="varying")

        def on_each_device(x_BTI: Array, weight_OI: Array, arrays: dict[str, Array]) -> Array:
            for axis in (axis for axis in (0, 1) if held[axis] != used[axis]):
                # Gathered in place, the blocks would make XLA copy all layers' weights into another layout.
                weight_OI = jnp.concatenate(jax.lax.all_gather(weight_OI, held[axis]), axis)
            y_BTO = local(vary(x_BTI).astype(jnp.float32), vary(weight_OI), **jax.tree.map(vary, arrays))
            return jax.lax.psum(y_BTO.astype(sum_dtype), summed) if summed else y_BTO

        # Rounded where it is, before it is gathered.
        x_BTI = self.constrain(x_BTI.astype(input_dtype), ("batch", None, _activation(inputs)))
        on_all = jax.shard_map(on_each_device, mesh=self.mesh, in_specs=(x_spec, held, specs), out_specs=y_spec)
        y_BTO = on_all(x_BTI, weight_OI, arrays)
        return self.constrain(y_BTO, ("batch", None, _activation(outputs))).astype(jnp.float32)

    def over_experts(
        self, local: Callable[..., Array], x_BTD: Array, by_token: Any, experts: Any, dtype: DTypeLike
    ) -> Array:
        """The sum over the devices of `local(x, by_token, own_experts, first_own_expert)`.

        `experts` are stacked as [layers, experts, …]. Every device of a copy of the weights sees all of that copy's
        tokens, so that no routing, however uneven, can overflow a buffer. They cross in `dtype`, and so do the parts.
        """
        if self.mesh.size == 1:
            return local(x_BTD, by_token, experts, 0)
        held = Rules(self.mesh, "weights").place(("layers", "experts"), jax.tree.leaves(experts)[0].shape).spec
        tokens = Rules(self.mesh, "decode").place(("batch",), x_BTD.shape).spec

        def on_each_device(x_BTD: Array, by_token: Any, own: Any) -> Array:
            first = jax.lax.axis_index(held[1]) * jax.tree.leaves(own)[0].shape[1] if held[1] else 0
            return local(x_BTD.astype(jnp.float32), by_token, own, first).astype(dtype)[None]

        in_specs, out_spec = (tokens, tokens, held), PartitionSpec(held[1], *tokens)
        on_all = jax.shard_map(on_each_device, mesh=self.mesh, in_specs=in_specs, out_specs=out_spec, check_vma=False)
        residual = "batch", None, "residual"
        parts = on_all(self.constrain(x_BTD.astype(dtype), residual), by_token, experts)
        return self.constrain(parts.sum(axis=0), residual).astype(jnp.float32)

    def _mesh_axes(self, axis: str | None) -> tuple[str, ...]:
        return RULES.get(axis or "", {}).get(self.column, ())


def _activation(axis: str) -> str:
    """The logical axis of activations that a weight's axis meets."""
    return "residual" if axis == "embed" else axis
