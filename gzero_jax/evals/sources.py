"""Finding a benchmark's files: on the hub, or in `--eval_data`."""

from pathlib import Path

import huggingface_hub

from gzero_jax.errors import UserError, first_line
from gzero_jax.evals.task import Source
from gzero_jax.io.files import children, exists
from gzero_jax.pretrained.hub import failure_type, with_back_off

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


def stem_of(file: Path) -> str:
    """A file's name without the suffixes of its format and of gzip."""
    return _unzipped(file).stem


def from_hub(name: str, source: Source) -> Path:
    try:
        return _download(source.repository, source.file)
    except Exception as error:  # The client reports a missing hub under many types.
        raise failure_type(error)(
            f"The hub did not deliver {source.repository}, the data of {name} ({first_line(error)}). "
            "Give it in --eval_data, or leave the task out of --eval_tasks."
        ) from None


def find_file(name: str, source: Source, data: Path) -> Path:
    """`data` itself, or the file in or just below that folder that has one of the benchmark's usual names."""
    if not exists(data):
        raise UserError(f"--eval_data: there is no file or folder {data}.")
    if not data.is_dir():
        return data
    folders = [data, *(folder for folder in children(data) if folder.name in (name, name.rstrip("0123456789")))]
    files = [path for folder in folders for path in children(folder) if _unzipped(path).suffix.lower() in _SUFFIXES]
    for stem in source.local_names:
        if found := next((path for path in files if stem_of(path).lower() == stem), None):
            return found
    raise UserError(f"--eval_data: {data} has no {name}.jsonl. Add it, or leave {name} out of --eval_tasks.")


def side_file(repository: str, name: str, local_data: Path | None) -> Path | None:
    """An optional file of a benchmark: beside its local data, or on the hub if the data came from there."""
    if local_data:
        path = local_data.parent / name
        return path if exists(path) else None
    try:
        return _download(repository, name)
    except (OSError, huggingface_hub.errors.HTTPError):
        return None


def _unzipped(file: Path) -> Path:
    return Path(file.name.removesuffix(".gz"))


@with_back_off
def _download(repository: str, file: str) -> Path:
    return Path(huggingface_hub.hf_hub_download(repository, file, repo_type="dataset"))
