"""The smaller models of a family, to name where one does not fit."""

from collections.abc import Mapping
from typing import Any

from gzero_jax.io.files import read_object
from gzero_jax.pretrained.architecture import Architecture
from gzero_jax.pretrained.families import FAMILIES, text_config
from gzero_jax.pretrained.families.family import SHAPE_KEYS
from gzero_jax.pretrained.model import PretrainedModel


def smaller_models(model: PretrainedModel) -> dict[str, Architecture]:
    """The smaller dense models of its series, by their names on the hub, the largest first."""
    config = text_config(read_object(model.folder / "config.json"))
    family = FAMILIES[config["model_type"].removesuffix("_moe")]
    siblings = {}
    for series in (series for series in family.series if config["vocab_size"] in series.vocab_sizes):
        suffix = series.suffix if series.suffix.lower() in model.name.lower() else ""
        for name, shape in series.shapes.items():
            if not (suffix and name in series.without_suffix):
                siblings[name + suffix] = architecture_of(family.model_type, shape, config)
    return {name: each for name, each in siblings.items() if each.parameters < model.architecture.parameters}


def architecture_of(model_type: str, shape: tuple[int, ...], like: Mapping[str, Any]) -> Architecture:
    """A published model's, with the settings of the config `like` that all sizes share."""
    shared = {key: value for key, value in like.items() if key.startswith(("linear_", "max_position", "vocab"))}
    return Architecture.from_config(shared | dict(zip(SHAPE_KEYS, shape, strict=False)) | {"model_type": model_type})
