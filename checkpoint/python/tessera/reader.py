"""A checkpoint as a mapping of lazy arrays, read by the library that the `tessera` tool uses."""

import ctypes
import itertools
import math
import operator
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import library
from .library import call, lib, text

# By tess_dtype.
DTYPES = "- float32 bfloat16 float16 float64 float8_e4m3fn float8_e5m2 int8 int16 int32 int64 uint8"
DTYPES += " uint16 uint32 uint64 bool"
# DLPack's codes for the types that NumPy has only through ml_dtypes.
DLPACK_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
CPU = (1, 0)

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in DLPACK_CODES:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def _export(data: NDArray[Any], name: str, options: dict[str, Any]) -> Any:
    """NumPy exports the bits as integers, and the capsule is then given their real type."""
    if name not in DLPACK_CODES:
        return np.asarray(data).view(name).__dlpack__(**options)
    capsule = np.asarray(data).view(f"u{data.itemsize}").__dlpack__(**options)
    kind = _capsule_name(capsule)
    tensor = _capsule_pointer(capsule, kind) + (32 if kind == b"dltensor_versioned" else 0)
    ctypes.c_uint8.from_address(tensor + 20).value = DLPACK_CODES[name]  # DLTensor.dtype.code
    return capsule


class NarrowArray(np.ndarray[Any, Any]):  # type: ignore[misc, unused-ignore]
    """A NumPy array of bf16 or fp8 that DLPack can export."""

    def __dlpack__(self, **options: Any) -> Any:
        return _export(self, self.dtype.name, options)


def _bound(item: Any, size: int) -> tuple[range, Any]:
    """The indices to read for one item of an index, and the item that picks from what is read."""
    if isinstance(item, slice):
        chosen = range(*item.indices(size))
        return (chosen, slice(None)) if chosen.step > 0 else (chosen[::-1], slice(None, None, -1))
    places = np.asarray(item)
    if places.dtype == bool and places.shape == (size,):
        places = np.flatnonzero(places)
    if places.size == 0:
        return range(0), places.astype(int)
    if places.dtype.kind not in "iu":
        raise IndexError(f"{item!r} is not an integer, a slice, integers or a mask of one axis")
    if int(places.min()) < -size or int(places.max()) >= size:
        raise IndexError(f"index {item} is out of bounds for an axis of size {size}")
    places = places.astype(np.int64) % size
    first = int(places.min())
    return range(first, int(places.max()) + 1), places - first if places.ndim else 0


class Array:
    """A stored tensor. Indexing reads what it needs into a NumPy array, and so does `np.asarray`;
    `torch.from_dlpack` takes either this or what was read."""

    def __init__(self, owner: "Checkpoint", stored: library.Tensor, type_name: str) -> None:
        self.name = text(stored.name)
        self.shape: tuple[int, ...] = tuple(stored.dims[: stored.ndim])
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self._owner, self._key, self._code, self._type = owner, stored.name, stored.dtype, type_name

    @property
    def dtype(self) -> np.dtype[Any]:
        return _numpy_dtype(self._type)

    def __repr__(self) -> str:
        return f"<tessera array {self.name!r}: {self._type} {list(self.shape)}>"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def _read(self, ranges: list[range]) -> NDArray[Any]:
        """The bits of a box. Rows that a step skips are not read; skipped columns are."""
        item_bytes = 1 if "float8" in self._type else 2 if self._type == "bfloat16" else None
        rows = ranges[0] if self.ndim > 1 and ranges[0].step > 1 else None
        sizes = [r[-1] + 1 - r[0] if r else 0 for r in ranges]
        if rows is not None:
            sizes[0] = len(rows)
        data = np.empty(sizes, f"u{item_bytes}" if item_bytes else self._type)
        piece = library.Piece(data.ctypes.data, self.ndim)
        for d, indices in enumerate(ranges):
            piece.start[d], piece.size[d] = indices.start, sizes[d]
            piece.stride[d] = math.prod(sizes[d + 1 :])
        for i in range(0 if data.size == 0 else 1 if rows is None else len(rows)):
            if rows is not None:
                piece.start[0], piece.size[0], piece.offset = rows[i], 1, i * piece.stride[0]
            self._owner._read(self._key, self._code, piece)
        steps = [1 if d == 0 and rows is not None else r.step for d, r in enumerate(ranges)]
        return data[tuple(slice(None, None, step) for step in steps)] if steps else data

    def __getitem__(self, index: Any) -> Any:
        items = list(index) if isinstance(index, tuple) else [index]
        free = self.ndim - sum(item is not None and item is not ... for item in items)
        if free < 0:
            raise IndexError(f"too many indices for the shape {self.shape}")
        ranges = [range(size) for size in self.shape]
        axis = 0
        for i, item in enumerate(items):
            if item is ...:
                axis, free = axis + free, 0
            elif item is not None:
                ranges[axis], items[i] = _bound(item, self.shape[axis])
                axis += 1
        result = self._read(ranges).view(self.dtype)[tuple(items)]
        if not isinstance(result, np.ndarray):
            return result
        result = np.require(result, requirements="C")  # torch takes no negative strides
        if min(result.strides, default=0) < 0:
            result = result.copy()
        return result.view(NarrowArray) if self._type in DLPACK_CODES else result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a stored tensor is always copied into memory")
        return np.asarray(self[...], dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return _export(self._read([range(size) for size in self.shape]), self._type, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU


class Checkpoint(Mapping[str, Array]):
    """Tensors by name, tied names included. `attrs` has the small values, with a dict by rank for
    those that ranks saved apart, and `skipped` says why anything else cannot be read."""

    def __init__(self, path: str | os.PathLike[str], verify: bool) -> None:
        self._reader = ctypes.c_void_p()
        size = ctypes.sizeof(library.Options)
        options = library.Options(size, skip_checksums=not verify, opaque_types=1)
        call(lib.tess_reader_create, os.fsencode(path), options, self._reader)
        self._release = weakref.finalize(self, call, lib.tess_reader_release, self._reader)
        info = lib.tess_reader_info(self._reader).contents
        self.format = text(lib.tess_format_name(info.format))
        self.checksummed = bool(info.checksummed)
        # PyTorch's checksums span whole chunks, so a slice alone cannot be checked against them.
        self._checks_first = verify and self.checksummed and self.format in ("dcp", "torch")
        self._checked: set[bytes] = set()
        self.skipped = {text(e.name): text(e.reason) for e in self._list(lib.tess_reader_skipped)}
        self.attrs: dict[str, Any] = {}
        for value in self._list(lib.tess_reader_value):
            self._add_value(value)
        self._stored: dict[str, library.Tensor] = {}
        for stored in self._list(lib.tess_reader_tensor):
            names = map(text, [stored.name, *stored.aliases[: stored.alias_count]])
            opaque = text(stored.opaque_type or b"")
            if opaque and opaque != "complex64" and opaque not in DLPACK_CODES:
                self.skipped |= dict.fromkeys(names, f"NumPy cannot hold {opaque}")
            else:
                self._stored |= dict.fromkeys(names, stored)

    def _list(self, function: Any) -> Iterator[Any]:
        pointers = (function(self._reader, i) for i in itertools.count())
        return map(operator.attrgetter("contents"), itertools.takewhile(bool, pointers))

    def _add_value(self, value: library.Value) -> None:
        data = ctypes.string_at(value.data, value.bytes) if value.kind > 2 else b""
        plain = (value.integer, value.real, text(data), data)[value.kind - 1]
        if value.rank < 0:
            self.attrs[text(value.name)] = plain
        else:
            self.attrs.setdefault(text(value.name), {})[value.rank] = plain

    def _check_open(self) -> None:
        if not self._reader:
            raise ValueError("the checkpoint is closed")

    def _read(self, key: bytes, dtype: int, piece: library.Piece) -> None:
        with library.lock:
            self._check_open()
            if self._checks_first and key not in self._checked:
                call(lib.tess_reader_verify, self._reader, key)
                self._checked.add(key)
            call(lib.tess_reader_read, self._reader, key, dtype, piece, 1)

    def __getitem__(self, name: str) -> Array:
        if name not in self._stored and name in self.skipped:
            raise KeyError(f"{name}: {self.skipped[name]}")
        stored = self._stored[name]
        with library.lock:
            self._check_open()
            return Array(
                self, stored, text(stored.opaque_type or b"") or DTYPES.split()[stored.dtype]
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def close(self) -> None:
        """Closes the files. What has been read stays valid."""
        self._release()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
