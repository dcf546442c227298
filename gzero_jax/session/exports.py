"""What an export brings back when it is named as a model or an adapter."""

from pathlib import Path
from typing import NamedTuple

from gzero_jax.config import EngineConfig, ModelConfig
from gzero_jax.config.declare import check_ranges
from gzero_jax.errors import UserError
from gzero_jax.io.files import as_path, exists, read_object
from gzero_jax.pretrained.model import PretrainedModel
from gzero_jax.text import templates

EXPORT_MANIFEST = "gzero_export.json"
AS_TRAINED = ("renderer_name", "system_prompt", "quantize")
"""The flags that say how a Solver was trained to be used."""


class Trained(NamedTuple):
    name: str
    flags: dict[str, str]
    """Those of `AS_TRAINED` that it has."""
    template: str
    """An adapter's chat template, if it has one."""


def how_it_was_trained(adapter: str, base: PretrainedModel) -> Trained:
    """What the folder of `--adapter` says of that. If it has no chat template, what the model's does."""
    if adapter and (template := templates.saved_in(as_path(adapter))):
        return Trained(adapter, _flags_in(as_path(adapter), template, "renderer_name", "quantize"), template)
    # A merged model's weights have been rounded already.
    return Trained(base.name, _flags_in(base.weights_folder, templates.saved_in(base.folder), "renderer_name"), "")


def _flags_in(folder: Path, template: str, *names: str) -> dict[str, str]:
    manifest = read_object(folder / EXPORT_MANIFEST) if exists(folder / EXPORT_MANIFEST) else {}
    flags = {name: str(manifest[name]) for name in names if name in manifest}
    try:
        check_ranges(ModelConfig(renderer_name=flags.get("renderer_name", "auto")))
        check_ranges(EngineConfig(quantize=flags.get("quantize", "none")))
    except UserError as error:
        raise UserError(f"{folder / EXPORT_MANIFEST}: {error}") from None
    return flags | {"system_prompt": templates.split_system_prompt(template)[0]}
