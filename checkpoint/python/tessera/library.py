"""The structs and calls of tessera/files.h, through ctypes."""

import ctypes
import errno
import os
import threading
from ctypes import POINTER, Structure, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from importlib import metadata
from pathlib import Path
from typing import Any

Extents = c_int64 * 8


class Tensor(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("ndim", c_int64),
        ("dims", Extents),
        ("aliases", POINTER(c_char_p)),
        ("alias_count", c_int32),
        ("dtype", c_int32),
        ("opaque_type", c_char_p),
    ]


class Value(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("rank", c_int64),
        ("kind", c_int32),
        ("integer", c_int64),
        ("real", c_double),
        ("data", c_void_p),
        ("bytes", c_int64),
    ]


class Skipped(Structure):
    _fields_ = [("name", c_char_p), ("reason", c_char_p)]


class Info(Structure):
    _fields_ = [("format", c_int32), ("checksummed", c_int32)]


class Options(Structure):
    _fields_ = [
        ("struct_size", c_size_t),
        ("skip_checksums", c_int32),
        ("max_chunk_bytes", c_int64),
        ("opaque_types", c_int64),
    ]


class Piece(Structure):
    _fields_ = [
        ("data", c_void_p),
        ("ndim", c_int32),
        ("replication", c_int32 * 3),
        ("offset", c_int64),
        ("start", Extents),
        ("size", Extents),
        ("stride", Extents),
    ]


def _find() -> str:
    """The package's own library, unless TESSERA_READER names a build's."""
    name = "tessera/libtessera_reader.so"
    beside = Path(__file__).parents[1] / name
    if chosen := os.environ.get("TESSERA_READER"):
        return chosen
    # An editable install leaves the sources in the checkout.
    return str(beside if beside.exists() else metadata.distribution("tessera").locate_file(name))


lib = ctypes.CDLL(_find())
for _name, _result, *_arguments in [
    ("error_message", c_char_p),
    ("format_name", c_char_p, c_int32),
    ("reader_create", c_int32, c_char_p, POINTER(Options), POINTER(c_void_p)),
    ("reader_release", None, POINTER(c_void_p)),
    ("reader_info", POINTER(Info), c_void_p),
    ("reader_tensor", POINTER(Tensor), c_void_p, c_int64),
    ("reader_value", POINTER(Value), c_void_p, c_int64),
    ("reader_skipped", POINTER(Skipped), c_void_p, c_int64),
    ("reader_read", c_int32, c_void_p, c_char_p, c_int32, POINTER(Piece), c_int64),
    ("reader_verify", c_int32, c_void_p, c_char_p),
]:
    _function = getattr(lib, f"tess_{_name}")
    _function.restype, _function.argtypes = _result, _arguments

# HDF5 takes one thread at a time, whatever the file. A forked child must not inherit it held.
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release)
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def call(function: Any, *arguments: object) -> None:
    """Raises a failure as MemoryError, FileNotFoundError or OSError."""
    with lock:
        status = function(*arguments)
    if not status:
        return
    message = text(lib.tess_error_message())
    if status == 3:
        raise MemoryError(message)
    raise OSError(errno.ENOENT, message) if status == 5 else OSError(message)
