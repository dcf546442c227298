"""LoRA adapters in PEFT's format."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gzero_jax.errors import UserError
from gzero_jax.files import exists, read_object
from gzero_jax.pretrained.architecture import HEAD, MATRIX_AXES, Architecture, module_path
from gzero_jax.pretrained.tensors import TensorFiles

_UNIMPLEMENTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
)
# These initialisations rewrite the base weights, so the adapter alone does not give the trained model.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class PeftAdapter:
    """Adds `scale · B A` to each matrix that `factors` names. A layer's matrices are stacked by layer."""

    factors: dict[str, tuple[np.ndarray, np.ndarray]]
    scale: float
    fingerprint: str

    @classmethod
    def open(cls, folder: Path, architecture: Architecture) -> "PeftAdapter":
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            if not exists(folder / name):
                raise UserError(f"--adapter: {folder} has no {name}, so it is not a PEFT adapter that can be read.")
        rank, scale = _read_settings(folder / "adapter_config.json")
        tensors = TensorFiles([folder / "adapter_model.safetensors"])
        # With LoRA on the head, PEFT saves a copy of the frozen head too.
        unread = {name for name in tensors.shapes if not name.endswith(f"{HEAD}.base_layer.weight")}

        def factor(path: str, letter: str, shape: tuple[int, int]) -> np.ndarray:
            name = f"base_model.model.{path}.lora_{letter}.weight"
            if not any(f"base_model.model.{path}.lora_{half}.weight" in tensors.shapes for half in "AB"):
                return np.zeros(shape, np.float32)
            tensors.expect({name: shape}, "--model_name")
            unread.remove(name)
            return tensors.read(name).astype(np.float32)

        factors = {}
        for name in MATRIX_AXES:
            outputs, inputs = architecture.matrix_shape(name)
            paths = [HEAD] if name == HEAD else [module_path(name, layer) for layer in range(architecture.layers)]
            a = np.stack([factor(path, "A", (rank, inputs)) for path in paths])
            b = np.stack([factor(path, "B", (outputs, rank)) for path in paths])
            if a.any() or b.any():
                factors[name] = (a[0], b[0]) if name == HEAD else (a, b)
        if unread or not factors:
            found = f"the tensor {min(unread)}" if unread else "no LoRA weights"
            raise UserError(f"--adapter: {folder} has {found}; only LoRA on this model's projections and head loads.")
        return cls(factors, scale, f"{tensors.fingerprint()}*{scale}")


def _read_settings(path: Path) -> tuple[int, float]:
    config = read_object(path)
    if config.get("peft_type") != "LORA":
        raise UserError(f"{path}: peft_type {config.get('peft_type')!r} is not implemented; LORA is.")
    for option in _UNIMPLEMENTED:
        if config.get(option):
            raise UserError(f"{path}: {option} is not implemented.")
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise UserError(f"{path}: init_lora_weights={config['init_lora_weights']} is not implemented.")
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if not isinstance(rank, int) or rank < 1 or not isinstance(alpha, int | float):
        raise UserError(f"{path} must give r and lora_alpha as numbers.")
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
