"""`export`: a round's Solver in the formats that other programs load."""

import contextlib
import re
from pathlib import Path
from typing import Any

from gzero_jax import __version__
from gzero_jax.commands import Result
from gzero_jax.config import Config
from gzero_jax.errors import Outage, UserError
from gzero_jax.flags.unread import note_unread
from gzero_jax.io.files import as_path, check_writable, children, exists, read_object, write_json, write_text
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say
from gzero_jax.io.replace import replacing
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.pretrained.tensors import TensorFiles
from gzero_jax.pretrained.writing import write_merged, write_tokenizer
from gzero_jax.runs.collapse import choose_round
from gzero_jax.runs.describe import describe_control
from gzero_jax.runs.folder import RunFolder
from gzero_jax.runs.lock import LEASE, lock_folder
from gzero_jax.runs.opening import existing_run
from gzero_jax.session.card import model_card
from gzero_jax.session.exports import EXPORT_MANIFEST
from gzero_jax.session.model import ModelSource, open_trained
from gzero_jax.upgrade.records import exported_files

_WEIGHTS = re.compile(r"(adapter_model|model(-\d{5}-of-\d{5})?)\.safetensors")
_MAKE_IT_LOADABLE = ("adapter_config.json", "config.json")


def execute(config: Config, hosts: Hosts) -> Result:
    if not config.io.output:
        raise UserError("--output is missing: name the folder to write.")
    output = as_path(config.io.output)
    run = existing_run(config, hosts)
    check_writable(output / EXPORT_MANIFEST)
    if any(path.name != LEASE for path in children(output)) and not exists(output / EXPORT_MANIFEST):
        raise UserError(f"--output={output} holds files that are no earlier export. Name an empty or new folder.")
    _refuse_if_a_run_needs(output, run)
    number = choose_round(run, config.io.round)
    source = open_trained(run, number)
    adapter = source.adapter
    assert adapter
    if not any(b.any() for _, b in adapter.factors.values()):
        say(f"Note: by round {number} the Solver had not been trained, so this export equals the base model.")

    merge, quantize, chat = config.io.merge, run.recorded_config().engine.quantize, source.chat
    common: dict[str, Any] = {"round": number, "quantize": quantize}
    if control := run.control():
        common["control"] = control
        say(f"Note: {describe_control(control)}")
    data = common | {"output": str(output), "merged": merge}
    manifest = common | {
        "base_model": source.pretrained.as_json() | {"revision": source.pretrained.revision},
        "renderer_name": chat.renderer_name,
        "system_prompt": chat.system_prompt,
        "gzero-jax": __version__,
    }
    lines = [f"Wrote round {number} as {'a whole model' if merge else 'a PEFT adapter'} to {output}"]
    with (
        lock_folder(SharedPath(output, hosts), "--output"),
        replacing(output, EXPORT_MANIFEST, manifest, _exported_before(output), _MAKE_IT_LOADABLE) as draft,
    ):
        rounding = ""
        if merge:
            dtype = config.io.merge_dtype
            error = write_merged(source.pretrained, adapter, dtype, draft, quantize)
            data |= {"dtype": dtype, "rounding_error": error}
            lines.append(rounding := f"Rounding to {dtype} changed the update by {error:.2%} of its size.")
        else:
            note_unread(config, ["merge_dtype"], "an adapter is written in float32. It is for --merge")
            adapter.save(draft, source.pretrained)
        _write_text_files(source, draft, model_card(source, run, number, merge, rounding))
    if quantize != "none" and not merge:
        say(f"Note: it was trained with --quantize={quantize}. For programs other than gzero-jax, export with --merge.")
    lines.append("Its README.md has the calls for transformers, llama.cpp and vLLM.")
    return Result(data, "\n".join(lines))


def _exported_before(output: Path) -> dict[str, str | None]:
    if not exists(output / EXPORT_MANIFEST):
        return {}
    return exported_files(read_object(output / EXPORT_MANIFEST), (path.name for path in children(output)))


def _refuse_if_a_run_needs(output: Path, run: RunFolder) -> None:
    """Refuses to replace the weights that this run began from, or that another beside it did.

    They are known by their fingerprint, since a run's flags may name them from another working folder.
    """
    if not (weights := _fingerprint(output)):
        return
    beside = [RunFolder(path, run.config) for path in run.path.parent.children()]
    for each in (run, *beside, *(seed for job in beside for seed in job.seed_folders())):
        try:
            inputs, flags = each.manifest().get("inputs", {}), each.recorded_config().model
        except Outage:
            raise
        except UserError:  # It is no run, or cannot be opened anyway.
            continue
        for what, key, name in (
            ("adapter", "--adapter", flags.adapter),
            ("base model", "model or revision", flags.model_name),
        ):
            if not inputs.get(key, "").startswith(weights):
                continue
            if str(as_path(name).resolve()) == str(output.resolve()) or _fingerprint(as_path(name)) != weights:
                raise UserError(
                    f"--output={output} holds the {what} that the run in {each.path} began from, and still needs. "
                    "Name another folder."
                )


def _fingerprint(folder: Path) -> str:
    """That of the weights in a folder, or nothing if it has none that can be read."""
    paths = [path for path in children(folder) if _WEIGHTS.fullmatch(path.name)]
    with contextlib.suppress(UserError):
        return TensorFiles(paths).fingerprint() if paths else ""
    return ""


def _write_text_files(source: ModelSource, output: Path, card: str) -> None:
    """Writes the card, and the tokenizer and stops of the chat format that the Solver was trained in."""
    chat = source.chat
    generation = source.pretrained.folder / "generation_config.json"
    write_tokenizer(source.pretrained, chat.template(), output)
    settings = {
        key: value for key, value in (read_object(generation) if exists(generation) else {}).items() if key[0] != "_"
    }
    write_json(output / "generation_config.json", settings | {"eos_token_id": sorted(chat.stop_rule.token_ids)})
    write_text(output / "README.md", card)
