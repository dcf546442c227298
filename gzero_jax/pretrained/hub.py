"""A model's files, from the hub or its cache."""

import concurrent.futures
import contextlib
import sys
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
import tenacity
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
    filter_repo_objects,
)
from huggingface_hub.utils.sha import git_hash

from gzero_jax.errors import Outage, UserError, first_line
from gzero_jax.io import process
from gzero_jax.io.checksums import sha256

_PROBE_SECONDS = 10
_GIT_HASH_LENGTH = 40
_LARGEST_FILE_IN_GIT = 1 << 27
_REFUSALS = (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError)
_MISTAKES = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND)


def _status_of(error: BaseException) -> int:
    """The HTTP status behind an error, or 0 if there was no reply."""
    statuses = (getattr(getattr(each, "response", None), "status_code", 0) for each in (error, error.__cause__))
    return next(filter(None, statuses), 0)


def _is_busy(error: BaseException) -> bool:
    return _status_of(error) == HTTPStatus.TOO_MANY_REQUESTS or _status_of(error) >= HTTPStatus.INTERNAL_SERVER_ERROR


with_back_off = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_busy),
    stop=tenacity.stop_after_attempt(5),
    wait=tenacity.wait_random_exponential(0.5),
    reraise=True,
)
"""Asks a busy hub again. A machine that is offline is told so at once."""


def failure_type(error: BaseException) -> type[UserError]:
    """What to raise when the hub did not deliver."""
    return UserError if _status_of(error) in _MISTAKES else Outage


def download(name: str, commit: str | None, patterns: list[str]) -> Path:
    """Downloads a revision's files, and returns their folder, which is named after the commit."""
    if not sys.stderr.isatty() and not are_progress_bars_disabled():
        process.on_return(enable_progress_bars)
        disable_progress_bars()
    with _explaining(name):
        try:
            return _fetch(name, commit, patterns)
        except _REFUSALS:
            raise
        except (OSError, hub_errors.HTTPError):
            with contextlib.suppress(OSError):  # Older clients give up without looking in the cache.
                cached = huggingface_hub.snapshot_download(
                    name, revision=commit, allow_patterns=patterns, local_files_only=True
                )
                if any(filter_repo_objects((path.name for path in Path(cached).iterdir()), allow_patterns=patterns)):
                    return Path(cached)
            raise


def check_access(name: str, commit: str, patterns: list[str]) -> None:
    """Asks for one of these files without downloading it. A cached config does not show that a licence was accepted."""
    with _explaining(name):
        files = list(filter_repo_objects(with_back_off(huggingface_hub.list_repo_files)(name), allow_patterns=patterns))
        if not files:
            raise UserError(f"{name} has no model.safetensors. Pickled (.bin) weights are not loaded.")
        with_back_off(huggingface_hub.get_hf_file_metadata)(huggingface_hub.hf_hub_url(name, files[0], revision=commit))


def is_as_published(name: str, snapshot: Path, patterns: list[str]) -> bool:
    """Whether each of these files that the cache has so far still has the hash that the hub gave for it."""
    listed = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in _cached_listing(name, snapshot.name)}

    def is_unchanged(path: Path) -> bool:
        # A file links to a blob that is named after its hash, where the file system has links.
        published = path.readlink().name if path.is_symlink() else listed.get(path.name, "")
        if len(published) == _GIT_HASH_LENGTH and path.stat().st_size <= _LARGEST_FILE_IN_GIT:
            return git_hash(path.read_bytes()) == published
        return sha256(path, remember=True) == published

    paths = filter_repo_objects(snapshot.iterdir(), allow_patterns=patterns, key=lambda path: path.name)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return all(threads.map(is_unchanged, filter(Path.exists, paths)))


@with_back_off
def _fetch(name: str, commit: str | None, patterns: list[str]) -> Path:
    if _lists_only_branches(name, commit):
        return _file_by_file(name, commit, patterns)
    return Path(huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=patterns))


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise UserError(f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from None
    except _REFUSALS:
        raise UserError(
            f"--model_name: {name!r} is neither a folder nor a model on the hub. For a private model, set HF_TOKEN."
        ) from None
    except (OSError, hub_errors.HTTPError) as error:
        raise failure_type(error)(
            f"--model_name: {name!r} is not a folder, and the hub did not deliver it "
            f"({first_line(error.__cause__ or error)}). Try again later, or name a local copy."
        ) from None


def _lists_only_branches(name: str, commit: str | None) -> bool:
    """Whether the hub is a mirror that cannot list a commit. From those, `snapshot_download` fetches nothing."""
    try:
        commit = commit or huggingface_hub.model_info(name, timeout=_PROBE_SECONDS).sha
        if not _cached_listing(name, commit):
            huggingface_hub.model_info(name, revision=commit, timeout=_PROBE_SECONDS)
    except (OSError, hub_errors.HTTPError) as error:
        if _is_busy(error):
            raise
        # The subclasses stand for a model or a revision that is really missing.
        is_plain = type(error) is hub_errors.HfHubHTTPError and error.response.status_code == HTTPStatus.NOT_FOUND
        return bool(commit) and is_plain
    return False


def _cached_listing(name: str, commit: str | None) -> list[huggingface_hub.RepoFile]:
    try:
        return huggingface_hub.get_cached_repo_tree(name, revision=commit)
    except hub_errors.CachedRepoTreeNotFoundError:
        return []


def _file_by_file(name: str, commit: str | None, patterns: list[str]) -> Path:
    folder = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=commit)).parent
    for file in filter_repo_objects(huggingface_hub.list_repo_files(name), allow_patterns=patterns):
        huggingface_hub.hf_hub_download(name, file, revision=folder.name)
    return folder
