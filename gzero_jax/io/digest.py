"""A hash of a value, to tell later whether it has changed. Run folders store these, so the recipe is fixed."""

import hashlib


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
