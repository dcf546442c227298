"""What the hosts are sent: this checkout, the command's flags and small files, and its secrets."""

import functools
import io
import os
import shlex
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from gzero_jax.config import BENCHMARKS, Config
from gzero_jax.config.declare import spell
from gzero_jax.errors import UserError
from gzero_jax.evals.judges.keys import is_on_this_machine, key_variable
from gzero_jax.flags.files import render_values
from gzero_jax.io.documents import text_files
from gzero_jax.io.files import as_path
from launch_tpu.options import Options

_HERE = Path(__file__).resolve().parent
_CHECKOUT = (
    "gzero_jax",
    "launch_tpu",
    "configs",
    "examples",
    "pyproject.toml",
    "requirements.txt",
    "README.md",
    "LICENSE",
)
_WANDB_VARIABLES = ("WANDB_API_KEY", "WANDB_ENTITY", "WANDB_BASE_URL", "WANDB_MODE")
_MODELS = ("model_name", "judge_model")
_READ = (
    *("adapter", "challenger_prompt_file", "questions", "documents", "hint_file", "plugin", "prices"),
    *("eval_data", "eval_tasks", "validation_tasks", "input", "responses", "labels"),
)
_WRITTEN = ("output", "sheet")


def startup_script(options: Options, deadline: float) -> str:
    """The script that each host runs as it boots, so the slice is guarded even if the launcher never reaches it."""
    return f"#!/bin/bash\n{_script(options, deadline)}\nboot >/dev/null 2>&1 &\n"


def write_bundle(options: Options, deadline: float, path: Path) -> None:
    config, files = portable(options.config)
    # Each key travels only if the hosts have a use for it, and with the address that it belongs to.
    variables = ["HF_ENDPOINT"]
    if config.judge.judge_url:
        variables.append(key_variable(config.judge.judge_url))
    if config.run.wandb_project:
        variables += _WANDB_VARIABLES
    secrets = {"HF_TOKEN": huggingface_hub.get_token()} | {name: os.environ.get(name) for name in variables}
    # Commands tell a flag that was typed from one in a file, and both from a default. So each stays what it was.
    defaults = Config().flags()
    flags = {name: value for name, value in config.flags().items() if name in config.given or value != defaults[name]}
    typed = [f"--{name}={spell(value)}" for name, value in flags.items() if name in config.typed]
    settings = {
        "ARGUMENTS": [options.command, f"--flagfile={options.node}.flags", *typed],
        "BUCKET_INPUTS": bucket_inputs(config),
        "HUB_MODELS": [name for name in _values(config, *_MODELS).values() if name and not _in_bucket(name)],
    }
    texts = {
        "host.sh": f'{_assignments(settings)}{_script(options, deadline)}\n"$@"\n',
        f"{options.node}.flags": render_values(flags),
        "secrets.sh": _exports(secrets),
    }
    path.touch(0o600)
    with tarfile.open(path, "w:gz", dereference=True, compresslevel=1) as bundle:
        for name, source in ({name: _HERE.parent / name for name in _CHECKOUT} | files).items():
            if name == config.rollouts.documents and source.is_dir():
                for file in text_files(source):
                    bundle.add(file, f"{name}/{file.relative_to(source).as_posix()}")
            else:
                bundle.add(source, name, filter=functools.partial(_unless_hidden, name))
        for name, text in texts.items():
            entry = tarfile.TarInfo(name)
            content = text.encode(errors="surrogateescape")
            entry.size = len(content)
            entry.mode = 0o600
            bundle.addfile(entry, io.BytesIO(content))


def _unless_hidden(top: str, entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """No command reads a folder's hidden files, and those such as `.env` and `.git` may hold keys."""
    is_hidden = entry.name != top and Path(entry.name).name.startswith((".", "__pycache__"))
    return None if is_hidden else entry


def portable(config: Config) -> tuple[Config, dict[str, Path]]:
    """The flags as the hosts need them, and the local files that they name, by their place in the bundle."""
    _refuse_what_stays_here(config)
    files: dict[str, Path] = {}

    def carried(name: str) -> str:
        if not name or _in_bucket(name):
            return name
        path = as_path(name)
        if not path.exists():
            raise UserError(f"There is no file or folder {name}.")
        place = f"inputs/{len(files)}/{path.resolve().name}"
        files[place] = path
        return place

    moved = {
        name: tuple(each if each in BENCHMARKS else carried(each) for each in value)
        if isinstance(value, tuple)
        else carried(value)
        for name, value in _values(config, *_READ).items()
    }
    cache = config.engine.compilation_cache
    if cache and not _in_bucket(cache):
        cache = f"{config.run.storage_path.rstrip('/')}/compilation_cache"
    return config.with_flags(compilation_cache=cache, **moved), files


def bucket_inputs(config: Config) -> list[str]:
    """What the command reads from buckets, besides its own results."""
    values = (value if isinstance(value, tuple) else (value,) for value in _values(config, *_MODELS, *_READ).values())
    return [name for names in values for name in names if _in_bucket(name)]


def _refuse_what_stays_here(config: Config) -> None:
    for name in _values(config, *_MODELS).values():
        if name and not _in_bucket(name) and as_path(name).is_dir():
            raise UserError(
                f"The hosts cannot read {name}. Copy it with `gcloud storage cp --recursive`, and name the copy."
            )
    for flag, name in (_values(config, *_WRITTEN) | {"eval_cache": config.eval.named_cache}).items():
        if name and not _in_bucket(name):
            raise UserError(f"The hosts cannot reach a local --{flag}. Name a place in the bucket.")
    if is_on_this_machine(config.judge.judge_url):
        raise UserError("--judge_url names this machine, which the hosts cannot reach. Give an address that they can.")


def _values(config: Config, *names: str) -> dict[str, Any]:
    """`Config.flags` would take `prices` for the group of that name."""
    flags = config.flags()
    return {name: flags[name] for name in names}


def _in_bucket(name: str) -> bool:
    return name.startswith("gs://")


def _script(options: Options, deadline: float) -> str:
    launch = options.launch
    settings = {
        "NODE": options.node,
        "ZONE": launch.zone,
        "PROJECT": launch.project,
        "EXTRAS": "tpu,wandb" if options.config.run.wandb_project else "tpu",
        "LOG_FOLDER": options.log_folder if _in_bucket(options.log_folder) else "",
        "OWNED": "" if launch.attach else "yes",
        "KEEP": "yes" if launch.keep else "",
        "DEADLINE": str(int(deadline)),
        "POLL": f"{launch.poll_seconds:f}",
        "IDLE_SECONDS": str(round(60 * launch.idle_minutes)),
        "OUTAGE_SECONDS": str(round(60 * launch.outage_minutes)),
        "MAX_RESTARTS": str(launch.max_restarts),
    }
    return _assignments(settings) + (_HERE / "host.sh").read_text(encoding="utf-8")


def _assignments(values: Mapping[str, str | Sequence[str]]) -> str:
    spelled = (shlex.quote(value) if isinstance(value, str) else f"({shlex.join(value)})" for value in values.values())
    return "".join(f"{name}={value}\n" for name, value in zip(values, spelled, strict=True))


def _exports(values: Mapping[str, str | None]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in values.items() if value)
