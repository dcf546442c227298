"""Adapters on the mesh: as training keeps them, and stacked for a forward pass."""

from collections.abc import Mapping
from typing import Any

import jax

from gzero_jax.engine.mesh.context import MeshContext
from gzero_jax.engine.program import program
from gzero_jax.model.cpu import as_bits
from gzero_jax.model.lora import Adapter, Lora, factor_axes
from gzero_jax.model.multi_lora import Factors, LoraStack, stack_adapters
from gzero_jax.model.projections import Projection, adaptable
from gzero_jax.model.sharding import Place, Rules
from gzero_jax.pretrained.architecture import HEAD, Architecture


def place_adapter(place: Place, factors: Mapping[str, tuple[Any, Any]], scale: float) -> Adapter:
    return {
        name: Lora(place(a, factor_axes(name)[0]), place(b, factor_axes(name)[1]), scale)
        for name, (a, b) in factors.items()
    }


def sharded_as_weights(mesh_context: MeshContext, adapter: Adapter) -> Adapter:
    """Any other sharding would make the next step compile again."""
    constrain = mesh_context.rules("weights").constrain
    return {
        name: Lora(constrain(lora.a, factor_axes(name)[0]), constrain(lora.b, factor_axes(name)[1]), lora.scale)
        for name, lora in adapter.items()
    }


def stacked(mesh_context: MeshContext, architecture: Architecture, adapters: tuple[Adapter, ...]) -> LoraStack:
    return stack_adapters(adapters, adaptable(architecture, mesh_context.mesh.shape["tensor"]).values())


def sharded_stack(layers: Rules, head: Rules, architecture: Architecture, stack: LoraStack) -> LoraStack:
    """The stack as the layers and the head take it, so that no factor moves inside the loop over the layers."""

    def sharded(projection: Projection) -> Factors:
        rules = Rules(layers.mesh, "weights") if projection.experts else head if projection.name == HEAD else layers
        return Factors(*map(rules.constrain, stack[projection.name], Factors.axes(projection)))

    return {name: sharded(each) for name, each in adaptable(architecture, tensor=1).items() if name in stack}


@program(static=("architecture",))
def stack_for_inference(
    mesh_context: MeshContext, architecture: Architecture, adapters: tuple[Adapter, ...]
) -> LoraStack:
    """The adapters in the dtype of their products, so that no step has to cast them."""
    dtype = mesh_context.activation_dtype
    stack = jax.tree.map(lambda x: x.astype(dtype), stacked(mesh_context, architecture, adapters))
    if mesh_context.hardware.platform == "cpu" and dtype == "bfloat16":
        stack = jax.tree.map(as_bits, stack)
    rules = mesh_context.rules("weights")
    return sharded_stack(rules, rules, architecture, stack)
