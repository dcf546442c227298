"""LoRA adapters in PEFT's format."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gzero_jax.errors import UserError
from gzero_jax.io.files import exists, read_object, write_bytes, write_json
from gzero_jax.pretrained.architecture import HEAD, MATRIX_AXES, Architecture, module_path
from gzero_jax.pretrained.tensors import TensorFiles

_UNIMPLEMENTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "target_parameters",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
)
# These initialisations rewrite the base weights, so the adapter alone does not give the trained model.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter on the host. It adds `scale · B A` to each matrix in `factors`, which are stacked by layer."""

    factors: dict[str, tuple[np.ndarray, np.ndarray]]
    scale: float
    fingerprint: str

    @classmethod
    def open(cls, folder: Path, architecture: Architecture) -> "PeftAdapter":
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            if not exists(folder / name):
                raise UserError(f"--adapter: {folder} has no {name}, so it is not a PEFT adapter that can be read.")
        rank, scale, settings_of = _read_settings(folder / "adapter_config.json")
        tensors = TensorFiles([folder / "adapter_model.safetensors"])
        # With LoRA on the head, PEFT saves a copy of the frozen head too.
        unread = {name for name in tensors.shapes if not name.endswith(f"{HEAD}.base_layer.weight")}

        def read(path: str, outputs: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
            """Reads a module's factors. Its rank is padded with zeros to the highest, and its own scale goes into B."""
            a = np.zeros((rank, inputs), np.float32)
            b = np.zeros((outputs, rank), np.float32)
            names = _tensor_names(path)
            if not tensors.shapes.keys().isdisjoint(names):
                own_rank, own_scale = settings_of(path)
                tensors.expect(dict(zip(names, [(own_rank, inputs), (outputs, own_rank)], strict=True)), "--model_name")
                unread.difference_update(names)
                a[:own_rank], b[:, :own_rank] = map(tensors.read, names)
                b *= own_scale / scale if scale else 1
            return a, b

        factors = {}
        for name in MATRIX_AXES:
            paths = [HEAD] if name == HEAD else [module_path(name, layer) for layer in range(architecture.layers)]
            a, b = map(np.stack, zip(*(read(path, *architecture.matrix_shape(name)) for path in paths), strict=True))
            if a.any() or b.any():
                factors[name] = (a[0], b[0]) if name == HEAD else (a, b)
        if unread or not factors:
            found = f"the tensor {min(unread)}" if unread else "no LoRA weights"
            raise UserError(f"--adapter: {folder} has {found}; only LoRA on this model's projections and head loads.")
        return cls(factors, scale, f"{tensors.fingerprint()}*{scale}")

    def modules(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Each adapted module's path in a checkpoint, with its A and B."""
        for name, (a, b) in self.factors.items():
            if name == HEAD:
                yield HEAD, a, b
            else:
                yield from ((module_path(name, layer), a[layer], b[layer]) for layer in range(len(a)))

    def save(self, folder: Path, base_model: str, commit: str | None) -> None:
        tensors: dict[str, np.ndarray] = {}
        for path, a, b in self.modules():
            tensors |= zip(_tensor_names(path), map(np.ascontiguousarray, (a, b)), strict=True)
        write_bytes(folder / "adapter_model.safetensors", safetensors.numpy.save(tensors, {"format": "pt"}))
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "revision": commit,
            "r": len(a),
            "lora_alpha": self.scale * len(a),
            "target_modules": sorted(self.factors),
            "inference_mode": True,
        }
        write_json(folder / "adapter_config.json", config)


def _tensor_names(path: str) -> list[str]:
    return [f"base_model.model.{path}.lora_{half}.weight" for half in "AB"]


def _read_settings(path: Path) -> tuple[int, float, Callable[[str], tuple[int, float]]]:
    """The highest rank, the usual scale, and what gives a module's own rank and scale."""
    config = read_object(path)
    if config.get("peft_type") != "LORA":
        raise UserError(f"{path}: peft_type {config.get('peft_type')!r} is not implemented; LORA is.")
    for option in _UNIMPLEMENTED:
        if config.get(option):
            raise UserError(f"{path}: {option} is not implemented.")
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise UserError(f"{path}: init_lora_weights={config['init_lora_weights']} is not implemented.")
    if config.get("bias", "none") != "none":
        raise UserError(f"{path}: bias={config['bias']} is not implemented.")
    # PEFT takes the first pattern that matches the end of a module's path. The last one here matches all.
    ranks: list[tuple[str, Any]] = [*(config.get("rank_pattern") or {}).items(), (".*", config.get("r"))]
    alphas: list[tuple[str, Any]] = [*(config.get("alpha_pattern") or {}).items(), (".*", config.get("lora_alpha"))]
    if not all(type(r) is int and r > 0 for _, r in ranks) or not all(type(a) in (int, float) for _, a in alphas):
        raise UserError(f"{path} must give r and lora_alpha as numbers.")

    def scale(rank: int, alpha: float) -> float:
        return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def settings_of(module: str) -> tuple[int, float]:
        try:
            rank, alpha = (
                next(v for key, v in each if re.match(rf"(.*\.)?({key})$", module)) for each in (ranks, alphas)
            )
        except re.error as error:
            raise UserError(f"{path}: a key of rank_pattern or alpha_pattern is no valid pattern ({error}).") from None
        return rank, scale(rank, alpha)

    any_other = float(any(alpha for _, alpha in alphas))  # Where the usual alpha is 0, the patterns' need not be.
    return max(rank for _, rank in ranks), scale(ranks[-1][1], alphas[-1][1]) or any_other, settings_of
