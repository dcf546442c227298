"""Both adapters and the optimiser in an orbax checkpoint, which restores on any mesh."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.errors import UserError
from gzero_jax.model.lora import Adapter, Lora


@dataclass(frozen=True)
class Checkpoints:
    policy: JaxPolicy

    def save(self, folder: Path, position: dict[str, Any]) -> None:
        """Orbax writes to a temporary folder and renames it, so a checkpoint is whole or absent."""
        scales = {role.value: next(iter(adapter.values())).scale for role, adapter in self.policy.adapters.items()}
        items = {
            "adapters": ocp.args.StandardSave(self._adapters()),
            "scales": ocp.args.JsonSave(scales),
            "position": ocp.args.JsonSave(position),
        }
        if state := self.policy.optimizer:
            moments = {"count": state.count, "mu": _as_tree(state.mu), "nu": _as_tree(state.nu)}
            items["optimizer"] = ocp.args.StandardSave(moments)
        try:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                checkpointer.save(folder.absolute(), args=ocp.args.Composite(**items), force=True)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot write the checkpoint {folder}: {str(error)[:300]}") from None

    def restore(self, folder: Path) -> None:
        """Restores the adapters. The optimiser is left alone, since Adam starts fresh in every phase."""
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, self._adapters())
        try:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                request = ocp.args.Composite(adapters=ocp.args.StandardRestore(target))
                stored = checkpointer.restore(folder.absolute(), args=request)["adapters"]
        except Exception as error:  # Orbax and tensorstore report damage under many types.
            raise UserError(f"The checkpoint {folder} is missing or damaged: {str(error)[:300]}") from None
        self.policy.adapters = {
            role: {name: Lora(**stored[role][name], scale=lora.scale) for name, lora in adapter.items()}
            for role, adapter in self.policy.adapters.items()
        }

    def _adapters(self) -> dict[str, Any]:
        return {role.value: _as_tree(adapter) for role, adapter in self.policy.adapters.items()}


def _as_tree(adapter: Adapter) -> dict[str, dict[str, jax.Array]]:
    """Plain dictionaries, so that the stored format does not depend on our classes."""
    return {name: {"a": lora.a, "b": lora.b} for name, lora in adapter.items()}
