"""`export`: a round's Solver in the formats that other programs load."""

import tempfile
from pathlib import Path
from typing import Any

from gzero_jax import __version__
from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.evals.summary import describe_evaluation
from gzero_jax.io.files import (
    as_path,
    check_writable,
    children,
    exists,
    read_object,
    remove,
    write_bytes,
    write_json,
    write_text,
)
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.pretrained.merge import write_merged
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.stages import DPO
from gzero_jax.session.model import ModelSource, open_model

_MANIFEST = "gzero_export.json"
# All that an export writes. Only these are cleared away from an earlier one.
_OWN_FILES = ("*.safetensors*", "*config.json", "tokenizer*", "chat_template.*", "README.md")


def execute(config: Config, hosts: Hosts) -> Result:
    if not config.output.output:
        raise UserError("--output is missing: name the folder to write.")
    output = as_path(config.output.output)
    run = RunFolder.existing(config, hosts)
    check_writable(output / _MANIFEST)
    if children(output) and not exists(output / _MANIFEST):
        raise UserError(f"--output={output} holds files that are no earlier export. Name an empty or new folder.")
    number = run.choose_round(config.round.round)
    source = open_model(run.config.with_flags(adapter=""), run.pinned_commit())
    run.check_inputs({"model or revision": source.pretrained.revision})
    if str(source.pretrained.weights_folder.resolve()) == str(output.resolve()):
        raise UserError(f"--output={output} is the run's base model. Name another folder.")
    from gzero_jax.engine.checkpoints import read_solver

    adapter = read_solver(run.stage(number, DPO).checkpoint.path)
    if not any(b.any() for _, b in adapter.factors.values()):
        say(f"Note: by round {number} the Solver had not been trained, so this export equals the base model.")

    data: dict[str, Any] = {"output": str(output), "round": number, "merged": config.export.merge}
    write_json(output / _MANIFEST, {"round": number, "base_model": run.manifest()["model"], "gzero-jax": __version__})
    for path in children(output):
        if any(map(Path(path.name).match, _OWN_FILES)):
            remove(path)
    _write_text_files(source, output, _card(source, run, number, config.export.merge))
    text = f"Wrote round {number} as {'a whole model' if config.export.merge else 'a PEFT adapter'} to {output}"
    if config.export.merge:
        dtype = "bfloat16" if config.engine.dtype == "bfloat16" else "float32"
        data |= {"dtype": dtype, "rounding_error": write_merged(source.pretrained, adapter, dtype, output)}
        text += f"\nRounding to {dtype} changed the update by {data['rounding_error']:.2%} of its size."
    else:
        adapter.save(output, source.pretrained.name, source.pretrained.commit)
    return Result(data, text)


def _write_text_files(source: ModelSource, output: Path, card: str) -> None:
    """Writes the card, and the tokenizer and stops of the chat format that the Solver was trained in."""
    chat = source.chat
    generation = source.pretrained.folder / "generation_config.json"
    with tempfile.TemporaryDirectory() as scratch:
        chat.tokenizer.backend.chat_template = chat.template()
        chat.tokenizer.backend.save_pretrained(scratch)
        for path in children(Path(scratch)):
            write_bytes(output / path.name, path.read_bytes())
    settings = {
        key: value for key, value in (read_object(generation) if exists(generation) else {}).items() if key[0] != "_"
    }
    write_json(output / "generation_config.json", settings | {"eos_token_id": sorted(chat.stop_rule.token_ids)})
    write_text(output / "README.md", card)


def _card(source: ModelSource, run: RunFolder, number: int, merged: bool) -> str:
    model = source.pretrained
    base = model.name if model.commit else Path(model.name).name
    front = [f"library_name: {'transformers' if merged else 'peft'}", "tags: [g-zero, dpo]"]
    front += [f"base_model: {model.name}"] if model.commit else []
    paragraphs = [
        "---\n" + "\n".join(front) + "\n---",
        f"# The Solver after round {number} of G-Zero",
        f"This is {'the model' if merged else 'a LoRA adapter for the model'} below, trained by self-play with "
        f"[G-Zero](https://arxiv.org/abs/2605.09959) in gzero-jax {__version__}. The base model's licence applies.",
        _as_block(f"{base}\nrevision {model.revision}"),
        "The tokenizer's chat template is the format that it was trained in.",
    ]
    if source.chat.stop_text:
        paragraphs[-1] += f" Stop generating at `{source.chat.stop_text!r}`."
    if summary := run.evaluation_summary(number):
        paragraphs += ["## Evaluation", _as_block(describe_evaluation(summary))]
    else:
        paragraphs.append("It has not been evaluated.")
    return "\n\n".join(paragraphs) + "\n"


def _as_block(text: str) -> str:
    """A text as an indented block, so that no name in it is read as Markdown or HTML."""
    return "\n".join(f"    {line}" for line in text.splitlines())
