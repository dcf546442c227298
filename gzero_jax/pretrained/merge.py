"""A model with an adapter added to its weights, written a shard at a time."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gzero_jax.errors import UserError
from gzero_jax.io.files import read_object, write_bytes, write_json
from gzero_jax.pretrained.architecture import EMBEDDING, HEAD
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.pretrained.quantization import as_computed

SHARD_BYTES = 2_000_000_000


def write_merged(
    model: PretrainedModel, adapter: PeftAdapter, dtype: str, folder: Path, quantize: str = "none"
) -> float:
    """Writes the model, `config.json` last. Returns the norm of the rounding error over the norm of the update.

    The base is the one that the adapter was trained on, so it is rounded as `quantize` says.
    """
    tensors = as_computed(model.tensors, quantize)
    updates = {f"{path}.weight": (a, b) for path, a, b in adapter.modules()}
    architecture = model.stored_architecture
    shapes = architecture.tensor_shapes()
    sources = {}
    # An adapter on the head leaves the embedding alone, so the two are no longer one tensor.
    unties = architecture.tied_head and f"{HEAD}.weight" in updates
    if unties:
        shapes[f"{HEAD}.weight"] = shapes[f"{EMBEDDING}.weight"]
        sources[f"{HEAD}.weight"] = f"{EMBEDDING}.weight"
    squares = {"update": 0.0, "error": 0.0}

    def merged(name: str) -> np.ndarray:
        weight = tensors.read(sources.get(name, name)).astype(np.float32)
        if not np.isfinite(weight).all():
            raise UserError(f"{model.name}: the tensor {name} holds values that are not finite.")
        if name not in updates:
            return weight.astype(dtype)
        a, b = updates[name]
        update = np.float32(adapter.scale) * b @ a
        rounded = (weight + update).astype(dtype)
        squares["update"] += float(np.square(update).sum(dtype=np.float64))
        squares["error"] += float(np.square(rounded.astype(np.float32) - weight - update).sum(dtype=np.float64))
        return rounded

    sizes = {name: math.prod(shape) * np.dtype(dtype).itemsize for name, shape in shapes.items()}
    shards = list(_shards(sizes))
    weight_map = dict[str, str]()
    for number, names in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        write_bytes(folder / file, safetensors.numpy.save({name: merged(name) for name in names}, {"format": "pt"}))
        weight_map |= dict.fromkeys(names, file)
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)
    config = _with_old_rope_keys(read_object(model.folder / "config.json")) | {"dtype": dtype, "torch_dtype": dtype}
    config.pop("auto_map", None)  # It names code, and none is exported.
    write_json(folder / "config.json", config | {"tie_word_embeddings": architecture.tied_head and not unties})
    return math.sqrt(squares["error"] / squares["update"]) if squares["update"] else 0.0


def _with_old_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Spells `rope_parameters` for transformers 4 too, which would pass over it and quietly take its defaults."""
    scaling = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    if "rope_theta" in scaling:
        config = config | {"rope_theta": scaling.pop("rope_theta")}
    is_scaled = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    return config | {"rope_scaling": scaling if is_scaled else None}


def _shards(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    names = list[str]()
    total = 0
    for name, size in sizes.items():
        if names and total + size > SHARD_BYTES:
            yield names
            names = []
            total = 0
        names.append(name)
        total += size
    yield names
