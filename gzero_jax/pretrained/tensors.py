"""Tensors in safetensors files, read a block of rows at a time.

The safetensors library maps whole local files. Reading by byte range serves a bucket too, with no local copy.
"""

import concurrent.futures
import copy
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import ml_dtypes
import numpy as np

from gzero_jax.errors import UserError
from gzero_jax.io.checksums import crc32c
from gzero_jax.io.digest import digest
from gzero_jax.io.files import exists, reading_bytes

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_OTHERS = {"BOOL": np.bool_, "U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}
_DTYPES = _FLOATS | _OTHERS | {"F8_E4M3": ml_dtypes.float8_e4m3fn}
"""All but `_FLOATS` can only be passed over."""
_LONGEST_HEADER = 100_000_000
_FINGERPRINT_BYTES = 1 << 16
_ROWS_AT_ONCE = 4096


class Tensors(Protocol):
    def read(self, name: str, index: tuple[slice, ...] = ...) -> np.ndarray: ...


class _Location(NamedTuple):
    path: Path
    offset: int
    dtype: np.dtype


class TensorFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._locations: dict[str, _Location] = {}
        self._sizes: dict[Path, int] = {}
        for path in self.paths:
            try:
                self._read_header(path)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                raise UserError(f"{path} is missing or damaged ({error}). Download or copy it again.") from None

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> np.ndarray:
        path, offset, dtype = self._locations[name]
        rows, *row_shape = self.shapes[name] or (1,)
        first, end, _ = index[0].indices(rows)
        row_bytes = math.prod(row_shape) * dtype.itemsize
        data = _read_range(path, offset + first * row_bytes, (end - first) * row_bytes)
        return np.frombuffer(data, dtype).reshape(end - first, *row_shape)[:, *index[1:]]

    def split_up(self, parts_of: Callable[[str, tuple[int, ...]], Mapping[str, tuple[int, ...]]]) -> "TensorFiles":
        """The same files, where each tensor is replaced by the parts that lie in it one after the other."""
        view = copy.copy(self)
        view.shapes, view._locations = {}, {}
        for stored, (path, offset, dtype) in self._locations.items():
            for name, shape in parts_of(stored, self.shapes[stored]).items():
                if dtype.type not in _FLOATS.values():
                    raise UserError(f"{path}: {stored} is {dtype}; only unquantised weights load.")
                if name in view.shapes:
                    raise UserError(f"{path.parent} holds the tensor {name} twice, once as {stored}.")
                view.shapes[name], view._locations[name] = shape, _Location(path, offset, dtype)
                offset += math.prod(shape) * dtype.itemsize
        return view

    def dtype(self, name: str) -> str:
        return self._locations[name].dtype.name

    def expect(self, shapes: Mapping[str, tuple[int, ...]], source: str) -> None:
        """Checks that the files hold these tensors, as `source` promised."""
        folder = self.paths[0].parent
        for name, shape in shapes.items():
            if name not in self.shapes:
                raise UserError(f"{folder}: {source} calls for the tensor {name}, which the weights lack.")
            if self.shapes[name] != shape:
                raise UserError(f"{folder}: {name} has shape {self.shapes[name]}, but {source} calls for {shape}.")

    def checksum(self) -> str:
        """A checksum of every byte."""
        with concurrent.futures.ThreadPoolExecutor() as threads:
            return digest(list(threads.map(crc32c, self.paths)))

    def fingerprint(self) -> str:
        """A name for the weights, from 64 probes of each file. Run folders key their work by it."""
        probes = [
            (path, offset, _FINGERPRINT_BYTES)
            for path, size in self._sizes.items()
            for offset in np.linspace(0, max(0, size - _FINGERPRINT_BYTES), 64, dtype=np.int64).tolist()
        ]
        return _hash_of(probes)

    def fingerprint_by_tensor(self) -> str:
        """A probe of every tensor. It is a part of the identity that run folders and cached responses store."""
        probes = []
        for name, (path, offset, dtype) in sorted(self._locations.items()):
            probes.append((path, offset, min(_FINGERPRINT_BYTES, math.prod(self.shapes[name]) * dtype.itemsize)))
        return _hash_of(probes)

    def holds_a_copy(self, name: str, others: "TensorFiles", original: str) -> bool:
        """Whether a tensor equals an original, as far as its own precision goes."""
        if self.shapes[name] != others.shapes[original]:
            return False
        for start in range(0, self.shapes[name][0], _ROWS_AT_ONCE):
            rows = (slice(start, start + _ROWS_AT_ONCE),)
            own = self.read(name, rows)
            if own.tobytes() != others.read(original, rows).astype(own.dtype).tobytes():
                return False
        return True

    def _read_header(self, path: Path) -> None:
        if not exists(path):
            raise ValueError("no such file")
        with reading_bytes(path) as file:
            self._sizes[path] = size = file.seek(0, 2)
        length = int.from_bytes(_read_range(path, 0, 8), "little")
        if not 0 < length <= min(size - 8, _LONGEST_HEADER):
            raise ValueError("it has no safetensors header")
        header = json.loads(_read_range(path, 8, length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise UserError(f"{path}: {name} is {entry['dtype']}; only unquantised weights load.")
            dtype = np.dtype(_DTYPES[entry["dtype"]])
            start, end = entry["data_offsets"]
            if not 0 <= start <= end <= size - 8 - length or end - start != math.prod(entry["shape"]) * dtype.itemsize:
                raise ValueError(f"{name} is cut short")
            self.shapes[name] = tuple(entry["shape"])
            self._locations[name] = _Location(path, 8 + length + start, dtype)


def _hash_of(probes: Iterable[tuple[Path, int, int]]) -> str:
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return hashlib.sha256(b"".join(threads.map(lambda probe: _read_range(*probe), probes))).hexdigest()[:40]


def _read_range(path: Path, offset: int, count: int) -> bytes:
    with reading_bytes(path) as file:
        file.seek(offset)
        return file.read(count)
