"""A hash of a value, to tell later whether it has changed. Run folders store these, so the recipe is fixed."""

import hashlib
from collections.abc import Iterable


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def digest_of_list(items: Iterable[object]) -> str:
    """The digest of `list(items)`, without spelling all of it at once."""
    hashed = hashlib.sha256(b"[")
    for index, item in enumerate(items):
        hashed.update((", " * bool(index) + ascii(item)).encode())
    hashed.update(b"]")
    return hashed.hexdigest()
