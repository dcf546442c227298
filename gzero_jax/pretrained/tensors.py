"""Tensors in safetensors files, read a slice at a time."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
import safetensors

from gzero_jax.errors import UserError

_FLOATS = ("F64", "F32", "F16", "BF16")
_FINGERPRINT_BYTES = 1 << 16


class TensorFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._homes: dict[str, Path] = {}
        for path in self.paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    header = file.get_slice(name)
                    if header.get_dtype() not in _FLOATS:
                        raise UserError(f"{path}: {name} is {header.get_dtype()}; only unquantised weights load.")
                    self.shapes[name], self._homes[name] = tuple(header.get_shape()), path

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        # Opened per read: a file that stayed mapped would count against the process's memory.
        with _open(self._homes[name]) as file:
            return file.get_slice(name)[index]

    def expect(self, shapes: Mapping[str, tuple[int, ...]], source: str) -> None:
        """Checks that the files hold these tensors, as `source` promised."""
        folder = self.paths[0].parent
        for name, shape in shapes.items():
            if name not in self.shapes:
                raise UserError(f"{folder}: {source} calls for the tensor {name}, which the weights lack.")
            if self.shapes[name] != shape:
                raise UserError(f"{folder}: {name} has shape {self.shapes[name]}, but {source} calls for {shape}.")

    def fingerprint(self) -> str:
        """Tells one set of weights from another by 64 probes of each file, without reading gigabytes."""
        digest = hashlib.sha256()
        for path in self.paths:
            with path.open("rb") as file:
                for offset in np.linspace(0, max(0, path.stat().st_size - _FINGERPRINT_BYTES), 64, dtype=np.int64):
                    file.seek(offset)
                    digest.update(file.read(_FINGERPRINT_BYTES))
        return digest.hexdigest()[:40]


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Download or copy it again.") from None
