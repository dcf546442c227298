"""Finding the run folder that a command's flags name, and beginning a run in it."""

import dataclasses
import importlib.metadata
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from gzero_jax import __version__
from gzero_jax.config import Config
from gzero_jax.errors import UserError
from gzero_jax.flags import files as flag_files
from gzero_jax.io.files import as_path, exists
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.shared_path import SharedPath
from gzero_jax.runs.folder import FORMAT_VERSION, RunFolder
from gzero_jax.runs.stages import PAIRS
from gzero_jax.upgrade.records import as_its_quickstart_was, defaults_in_force, note_overridden

RECORDED_FLAGS = ("renderer_name", "system_prompt", "max_prompt_tokens", "seed", "eval_seed", "lora", "quantize")
"""The flags that a command takes from the run that it reads, whatever it is given."""
Kind = Literal["run", "seeds", "sweep"]
"""What a folder is opened for. A sweep may build on a run's pool; otherwise, each keeps to its own folder."""

# What a run would write over, and the files by which a model, an adapter or an evaluation is known.
_NOT_FOR_A_NEW_RUN = re.compile(
    r"round_\d+|base|watch|sweep|calibration|tensorboard|config\.flags"
    r"|(ledger|rounds_summary|config|adapter_config|summary)\.json"
)
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "tokenizers", "numpy", "sacrebleu")


def folder_at(config: Config, hosts: Hosts) -> RunFolder:
    """The folder that `--storage_path` and `--tag` name, whether or not it holds a run."""
    return RunFolder(SharedPath(config.run.folder, hosts), config)


def folder_for_training(config: Config, hosts: Hosts, kind: Kind = "run") -> RunFolder:
    """A folder in which work of this kind can begin or go on. Nothing in it is changed yet."""
    folder = folder_at(config, hosts)
    (folder.path / "run.json").check_writable()
    # All are always read: until the lock is taken, hosts may see different files and would branch apart.
    manifest, children, seeds = folder.manifest(), folder.path.children(), folder.seed_folders()
    arms, has_pairs = folder.sweep.children(), folder.stage(1, PAIRS).has_begun()
    names = [child.name for child in children]
    if not manifest and (foreign := next(filter(_NOT_FOR_A_NEW_RUN.fullmatch, names), None)):
        raise UserError(f"{folder.path} holds {foreign}, and is no run's folder. Choose another --tag.")
    if arms and not (kind == "sweep" or has_pairs or "watch" in names):
        raise UserError(f"{folder.path} holds a sweep. Go on with `gzero sweep`, or choose another --tag.")
    if manifest and kind == "seeds":
        raise UserError(f"{folder.path} holds a run of one seed. Leave --seeds out, or choose another --tag.")
    if seeds and not (manifest or kind == "seeds"):
        named = ",".join(each.path.name.removeprefix("seed_") for each in seeds)
        raise UserError(
            f"{folder.path} holds a job of several seeds. Go on with `gzero run --seeds={named}`, "
            "or choose another --tag."
        )
    begun = seeds[0] if seeds and not manifest else folder
    if (begun.path / "config.flags").exists():
        folder = dataclasses.replace(folder, config=as_its_quickstart_was(config, begun.recorded_config))
    folder = _as_begun(folder, manifest if begun is folder else begun.manifest())
    note_overridden(config, folder.former_defaults)
    return folder


def existing_run(config: Config, hosts: Hosts) -> RunFolder:
    """A run to read. The model's flags become the run's own, unless they name a file that has moved."""
    folder = folder_at(config, hosts)
    manifest = folder.manifest()
    if not manifest:
        raise UserError(f"There is no run in {folder.path}. Name one with --storage_path and --tag.")
    folder = _as_begun(folder, manifest)
    config, recorded = folder.config, folder.recorded_config()
    # A flag file may have been written for another run, so it is heeded only where this one's own file is gone.
    local = {"adapter": recorded.model.adapter}
    if not manifest["model"]["commit"]:
        local["model_name"] = recorded.model.model_name
    gone = {name for name, path in local.items() if path and not exists(as_path(path))}
    moved = {"model_name", "adapter"} & (config.typed | (config.given & gone))
    model = dataclasses.replace(recorded.model, **{name: getattr(config.model, name) for name in moved})
    own = dataclasses.replace(config, model=model, lora=recorded.lora, typed=config.typed - set(RECORDED_FLAGS))
    return dataclasses.replace(folder, config=own.with_flags(**recorded.flags("eval_seed", "quantize")))


def run_named(
    name: str, flag_name: str, config: Config, hosts: Hosts, or_check: bool = False, or_job: bool = False
) -> RunFolder:
    """Another run than the command's own, by its tag or its folder. A check, or a job of seeds, may do too."""
    places = [as_path(name)] if "://" in name else [as_path(config.run.storage_path) / name, as_path(name)]
    for place in places:
        folder = RunFolder(SharedPath(place, hosts), config)
        if folder.manifest() or (or_job and folder.seed_folders()):
            return folder
        if or_check and folder.check.manifest():
            return folder.check
    raise UserError(f"{flag_name}: there is no run in {places[0]}. Name a tag, or a run's folder.")


def runs_named(names: Iterable[str], flag_name: str, config: Config, hosts: Hosts) -> list[RunFolder]:
    """The runs of these names, each once. A job with `--seeds` stands for all of its runs."""
    named = (run_named(name, flag_name, config, hosts, or_job=True) for name in names)
    runs = (run for folder in named for run in ([folder] if folder.manifest() else folder.seed_folders()))
    return list({str(run.path): run for run in runs}.values())


def tags_in(config: Config, hosts: Hosts) -> list[str]:
    """`--tag` as a list, for the commands that take several. A folder's own name may have a comma."""
    tag = config.run.tag
    return [tag] if folder_at(config, hosts).path.exists() else list(filter(None, tag.split(",")))


def begin_run(
    folder: RunFolder,
    model: Mapping[str, Any],
    inputs: Mapping[str, str],
    engine: Mapping[str, Any],
    plugin: str | None,
) -> None:
    """Writes `run.json` and `config.flags`. All work in the folder must agree with the `plugin` of that digest."""
    libraries = {"gzero-jax": __version__} | {name: importlib.metadata.version(name) for name in _LIBRARIES}
    manifest = {
        "format_version": FORMAT_VERSION,
        "model": model,
        "inputs": inputs,
        "contents": folder.contents,
        "plugin": plugin,
        "former_defaults": folder.former_defaults,
        "libraries": libraries,
        "engine": engine,
    }
    (folder.path / "run.json").write_json(manifest)
    if folder.questions:
        folder.questions_file.write_rows({"prompt": question} for question in folder.questions)
    else:
        folder.questions_file.remove()
    # Read back as a flag file, it must neither wait for other hosts nor throw work away.
    lasting = dataclasses.replace(folder.config.with_flags(redo=False), hosts=Config().hosts)
    (folder.path / "config.flags").write_text(flag_files.render(lasting.groups().values()))


def _as_begun(folder: RunFolder, manifest: Mapping[str, Any]) -> RunFolder:
    """The folder, with the defaults that its run began with."""
    former = defaults_in_force(folder.config, manifest["former_defaults"]) if manifest else {}
    return dataclasses.replace(folder, config=folder.config.with_flags(**former), former_defaults=former)
