"""Both adapters and the optimiser in an orbax checkpoint. Every host writes its shards; any mesh restores them."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from gzero_jax.engine.adapters import place_adapter
from gzero_jax.engine.compilation_cache import on_single_chips
from gzero_jax.engine.policy import JaxPolicy
from gzero_jax.engine.training.step import AdamState
from gzero_jax.errors import DamagedCheckpoint, Outage, UserError, first_line
from gzero_jax.io import process
from gzero_jax.io.files import in_bucket, is_bucket_outage, read_object
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.model.lora import Adapter
from gzero_jax.policy import Role
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.upgrade.records import upgrade_position


@dataclass(frozen=True)
class Checkpoints:
    policy: JaxPolicy

    def save(self, folder: Path, position: Mapping[str, Any]) -> None:
        policy = self.policy
        trees: dict[str, Any] = {"adapters": {role.value: _as_tree(each) for role, each in policy.adapters.items()}}
        if state := policy.optimizer:
            trees["optimizer"] = {"count": state.count, "mu": _as_tree(state.mu), "nu": _as_tree(state.nu)}
        scales = {role.value: _scale(adapter) for role, adapter in policy.adapters.items()}
        checksums = {item: int(_device_checksum(tree)) for item, tree in trees.items()}
        items = ocp.args.Composite(
            **{item: ocp.args.StandardSave(tree) for item, tree in trees.items()},
            scales=ocp.args.JsonSave(scales),
            position=ocp.args.JsonSave({**position, "checksums": checksums}),
        )
        _quieten_orbax()
        SharedPath(folder, policy.hosts).remove()
        policy.hosts.all_gather()
        try:
            with (
                on_single_chips(policy.plan.mesh_context.hardware),  # Orbax cuts up a repeated shard there.
                ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer,
            ):
                checkpointer.save(_absolute(folder), args=items)
        except (OSError, ValueError) as error:
            _raise_if_outage(folder, error)
            reason = getattr(error, "strerror", None) or str(error).partition(' "')[0][:150]
            raise UserError(
                f"Cannot write the checkpoint {folder}: {reason}. Free some space, and run the same command again."
            ) from None

    def restore(self, folder: Path, training: Role | None = None) -> dict[str, Any]:
        """Restores the adapters, and Adam if a role is in the middle of `training`. Returns the position.

        A damaged checkpoint changes nothing, on any host.
        """
        policy = self.policy
        position, trees = self._read_together(folder, with_optimizer=training is not None)
        put = policy.plan.mesh_context.rules("weights").put

        def placed(tree: Mapping[str, Any], like: Adapter) -> Adapter:
            return place_adapter(put, {name: (tree[name]["a"], tree[name]["b"]) for name in like}, _scale(like))

        policy.adapters = {role: placed(trees["adapters"][role], like) for role, like in policy.adapters.items()}
        if training and (state := trees.get("optimizer")):
            moments = (placed(state[name], policy.adapters[training]) for name in ("mu", "nu"))
            policy.optimizer = AdamState(put(state["count"], ()), *moments)
        return position

    def damage(self, folder: Path) -> str:
        """What keeps a checkpoint's adapters from being restored, if anything does."""
        try:
            self._read_together(folder, with_optimizer=False)
        except DamagedCheckpoint as error:
            return str(error)
        return ""

    def _read_together(self, folder: Path, with_optimizer: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """What is damaged for one host is damaged for all."""
        hosts, problem = self.policy.hosts, ""
        hosts.all_gather()
        try:
            contents = _read(folder, with_optimizer)
        except DamagedCheckpoint as error:
            problem = str(error)
        if problem := max(hosts.all_gather(problem)):
            raise DamagedCheckpoint(problem)
        return contents


def read_solver(folder: Path) -> PeftAdapter:
    """The Solver's adapter, on the host."""
    _, trees = _read(folder, with_optimizer=False)
    stored = trees["adapters"][Role.SOLVER]
    scale = read_object(folder / "scales" / "metadata")[Role.SOLVER]
    factors = {name: (lora["a"], lora["b"]) for name, lora in stored.items()}
    return PeftAdapter(factors, scale, f"{_checksum(stored)}*{scale}")


def _read(folder: Path, with_optimizer: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Reads a checkpoint's position and trees. Adapters are small, so each host reads them whole by itself."""
    _quieten_orbax()
    try:
        position = upgrade_position(read_object(folder / "position" / "metadata"))
        checksums = position["checksums"]
        items = ["adapters", *(["optimizer"] if with_optimizer and "optimizer" in checksums else [])]
        trees = {item: _read_tree(_absolute(folder / item)) for item in items}
        for item in checksums.keys() & trees.keys():
            if _checksum(trees[item]) != checksums[item]:
                raise ValueError(f"the checksum of its {item} is wrong")
    except MemoryError:
        raise
    except Exception as error:  # Orbax and tensorstore report damage under many types.
        _raise_if_outage(folder, error)
        raise DamagedCheckpoint(f"The checkpoint {folder} is missing or damaged ({first_line(error)}).") from None
    return position, trees


def _raise_if_outage(folder: Path, error: Exception) -> None:
    if in_bucket(folder) and (isinstance(error, Outage) or is_bucket_outage(error)):
        raise Outage(
            f"The bucket of {folder} does not answer ({first_line(error)}). Run the same command again."
        ) from None


def _read_tree(folder: epath.Path) -> Any:
    handler = ocp.PyTreeCheckpointHandler()
    on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), handler.metadata(folder).tree)
    return handler.restore(folder, args=ocp.args.PyTreeRestore(restore_args=on_host))


def _absolute(folder: Path) -> epath.Path:
    return epath.Path(folder if in_bucket(folder) else folder.absolute())


def _checksum(tree: Any) -> int:
    """The sum of all bit patterns. It wraps round exactly, so it is the same in any order and on any mesh."""
    return sum(int(np.asarray(leaf).view(np.uint32).sum(dtype=np.uint32)) for leaf in jax.tree.leaves(tree)) % 2**32


@jax.jit
def _device_checksum(tree: Any) -> jax.Array:
    return jnp.stack([leaf.view(jnp.uint32).sum(dtype=jnp.uint32) for leaf in jax.tree.leaves(tree)]).sum()


def _as_tree(adapter: Adapter) -> dict[str, dict[str, jax.Array]]:
    """An adapter as plain dictionaries, so that the stored format does not depend on our classes."""
    return {name: {"a": lora.a, "b": lora.b} for name, lora in adapter.items()}


def _scale(adapter: Adapter) -> float:
    return next(iter(adapter.values())).scale


def _quieten_orbax() -> None:
    """Stops orbax from reporting a failed read or write from each of its threads. We explain it once."""
    absl, asyncio = map(logging.getLogger, ("absl", "asyncio"))
    if _is_not_from_orbax in absl.filters:
        return
    report = sys.unraisablehook

    def unless_too_late(unraisable: "sys.UnraisableHookArgs") -> None:
        # Reads that were under way finish after the failed one has closed their event loop.
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    def restore() -> None:
        sys.unraisablehook = report
        absl.removeFilter(_is_not_from_orbax)
        asyncio.removeFilter(_is_not_from_orbax)

    process.on_return(restore)
    sys.unraisablehook = unless_too_late
    absl.addFilter(_is_not_from_orbax)
    asyncio.addFilter(_is_not_from_orbax)


def _is_not_from_orbax(record: logging.LogRecord) -> bool:
    return "orbax" not in record.pathname and "tensorstore" not in record.getMessage()
