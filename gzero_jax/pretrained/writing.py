"""A model's files, written for other programs: its weights with an adapter added, and its tokenizer."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gzero_jax.errors import UserError
from gzero_jax.io.files import read_object, write_bytes, write_json, write_text
from gzero_jax.pretrained.architecture import EMBEDDING, HEAD, Shape
from gzero_jax.pretrained.layout import is_unused, parts_of
from gzero_jax.pretrained.model import PROCESSOR_FILES, PretrainedModel
from gzero_jax.pretrained.peft import PeftAdapter
from gzero_jax.pretrained.quantization import as_computed

SHARD_BYTES = 2_000_000_000
_TOKENIZER_CONFIG = "tokenizer_config.json"
_KEPT_IN_FLOAT32 = ("linear_attn.A_log", "linear_attn.dt_bias", "linear_attn.norm.weight")


def write_merged(
    model: PretrainedModel, adapter: PeftAdapter, dtype: str, folder: Path, quantize: str = "none"
) -> float:
    """Writes the model, `config.json` last. Returns the norm of the rounding error over the norm of the update.

    The base is the one that the adapter was trained on, so it is rounded as `quantize` says. Its layout is kept, with
    the weights that text never reaches, so that whatever loads the base loads this.
    """
    tensors, stored = as_computed(model.tensors, quantize), model.stored_files
    architecture = model.stored_architecture
    updates = {f"{path}.weight": (a, b) for path, a, b in adapter.updates(architecture)}
    used = architecture.tensor_shapes().keys()
    shapes = {name: shape for name, shape in stored.shapes.items() if parts_of(name, shape).keys() <= used}
    sources = {}
    # An adapter changes the head and the embedding apart, so the two are no longer one tensor.
    unties = architecture.tied_head and not updates.keys().isdisjoint({f"{HEAD}.weight", f"{EMBEDDING}.weight"})
    if unties:
        shapes[f"{HEAD}.weight"] = architecture.matrix_shape(HEAD)
        sources[f"{HEAD}.weight"] = f"{EMBEDDING}.weight"
    squares = {"update": 0.0, "error": 0.0}

    def merged(name: str) -> np.ndarray:
        weight = tensors.read(sources.get(name, name)).astype(np.float32)
        if not np.isfinite(weight).all():
            raise UserError(f"{model.name}: the tensor {name} holds values that are not finite.")
        if name not in updates:
            return weight.astype(np.float32 if name.endswith(_KEPT_IN_FLOAT32) else dtype)
        a, b = updates[name]
        update = np.float32(adapter.scale) * b @ a
        rounded = (weight + update).astype(dtype)
        squares["update"] += float(np.square(update).sum(dtype=np.float64))
        squares["error"] += float(np.square(rounded.astype(np.float32) - weight - update).sum(dtype=np.float64))
        return rounded

    def as_stored(name: str, shape: Shape) -> np.ndarray:
        if is_unused(name):
            unused = stored.read(name).reshape(shape)
            return unused.astype(dtype) if "float" in unused.dtype.name and unused.itemsize > 1 else unused
        return np.concatenate([merged(part) for part in parts_of(name, shape)]).reshape(shape)

    sizes = {name: math.prod(shape) * np.dtype(dtype).itemsize for name, shape in shapes.items()}
    shards = list(_shards(sizes))
    weight_map = dict[str, str]()
    for number, names in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        shard = {name: as_stored(name, shapes[name]) for name in names}
        write_bytes(folder / file, safetensors.numpy.save(shard, {"format": "pt"}))
        weight_map |= dict.fromkeys(names, file)
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)
    for path in filter(Path.exists, map(model.folder.joinpath, PROCESSOR_FILES)):
        write_bytes(folder / path.name, path.read_bytes())
    config = read_object(model.folder / "config.json")
    config.pop("auto_map", None)  # It names code, and none is exported.
    changed = {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": architecture.tied_head and not unties}
    if model.has_vision_tower:
        config["text_config"] |= changed
    elif not architecture.gated_attention:  # transformers 4 does not know those families.
        config = _with_old_rope_keys(config)
    write_json(folder / "config.json", config | changed)
    return math.sqrt(squares["error"] / squares["update"]) if squares["update"] else 0.0


def write_tokenizer(model: PretrainedModel, chat_template: str, folder: Path) -> None:
    """Copies the base model's own files, with another chat template.

    `save_pretrained` would write what only transformers 5 reads. Where the base was saved so, that is undone.
    """
    for path in model.tokenizer_files:
        if path.name != _TOKENIZER_CONFIG and path.stem != "chat_template":
            write_bytes(folder / path.name, path.read_bytes())
    config = read_object(model.folder / _TOKENIZER_CONFIG) if (model.folder / _TOKENIZER_CONFIG).exists() else {}
    config.pop("auto_map", None)  # It names code, and none is exported.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # Newer programs read the template from its own file, and older ones from the config.
    write_json(folder / _TOKENIZER_CONFIG, config | {"chat_template": chat_template})
    write_text(folder / "chat_template.jinja", chat_template)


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
