"""A model's tokenizer, written for other programs."""

from pathlib import Path

from gzero_jax.io.files import read_object, write_bytes, write_json, write_text
from gzero_jax.pretrained.model import PretrainedModel

_CONFIG = "tokenizer_config.json"


def write_tokenizer(model: PretrainedModel, chat_template: str, folder: Path) -> None:
    """Copies the base model's own files, with another chat template.

    `save_pretrained` would write what only transformers 5 reads. Where the base was saved so, that is undone.
    """
    for path in model.tokenizer_files:
        if path.name != _CONFIG and path.stem != "chat_template":
            write_bytes(folder / path.name, path.read_bytes())
    config = read_object(model.folder / _CONFIG) if (model.folder / _CONFIG).exists() else {}
    config.pop("auto_map", None)  # It names code, and none is exported.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # Newer programs read the template from its own file, and older ones from the config.
    write_json(folder / _CONFIG, config | {"chat_template": chat_template})
    write_text(folder / "chat_template.jinja", chat_template)
