"""Replacing our own files in a folder that the user may keep files in too."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gzero_jax.io.checksums import sha256
from gzero_jax.io.files import children, exists, move, remove, write_json
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.progress import say

_DRAFT = ".gzero_partial"


@contextlib.contextmanager
def replacing(
    folder: Path,
    manifest_name: str,
    manifest: Mapping[str, Any],
    old: Mapping[str, str | None],
    last: tuple[str, ...],
) -> Iterator[Path]:
    """Lends out a hidden folder to write in. Only once the block has ended well do its files replace the earlier ones.

    The manifest lists the files with their digests, and `old` is the earlier list. The files in `last` make the
    folder loadable, so they go first and come last, and a mix of old and new is never taken for whole.
    The caller holds the folder's lock.
    """
    draft = folder / _DRAFT
    remove(draft)
    try:
        yield draft
    except BaseException:
        remove(draft)
        raise
    new = {path.name: _digest_of(path) for path in children(draft)}
    present = [path for path in children(folder) if path.name in old.keys() | new.keys()]
    # A file for which the manifest has no digest may have been edited too.
    edited = [path for path in present if _digest_of(path) not in (old.get(path.name), new.get(path.name))]

    with Hosts().deferring_signals():
        for path in edited:
            _set_aside(path)
        for path in sorted(present, key=lambda path: path.name not in last):
            remove(path)
        # It comes before them, so that it lists whatever a kill leaves.
        write_json(folder / manifest_name, {**manifest, "files": new})
        for name in sorted(new, key=last.__contains__):
            move(draft / name, folder / name)
        remove(draft)


def _digest_of(path: Path) -> str:
    return "a folder" if path.is_dir() else sha256(path)


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
    kept = next(name for name in names if not exists(name))
    move(path, kept)
    say(f"Note: {path} may hold changes of yours, so it is kept as {kept.name}.")
