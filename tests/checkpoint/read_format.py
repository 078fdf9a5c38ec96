"""Read checkpoints as docs/checkpoint-format.md says, without Tessera, and compare with h5py.

    read_format.py WRITER LAUNCH...

WRITER is test_checkpoint_format, and LAUNCH starts four ranks of test_checkpoint_victim.
"""

import ctypes
import ctypes.util
import math
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

FIXTURES = Path(__file__).resolve().parent / "fixtures"
# The storage of element types 1 to 15; those that NumPy lacks are read as integers.
STORAGE = [
    "",
    "f4",
    "u2",
    "f2",
    "f8",
    "u1",
    "u1",
    "i1",
    "i2",
    "i4",
    "i8",
    "u1",
    "u2",
    "u4",
    "u8",
    "?",
]
BF16, E5M2 = 2, 6

xxhash = ctypes.CDLL(ctypes.util.find_library("xxhash"))
xxhash.XXH3_64bits.restype = ctypes.c_int64
xxhash.XXH3_64bits.argtypes = [ctypes.c_char_p, ctypes.c_size_t]


def checksum(data: bytes) -> int:
    return int(xxhash.XXH3_64bits(data, len(data)))


def words(data: bytes, columns: int = 1) -> Any:
    rows = np.frombuffer(data, "<i8")
    return (rows.reshape(-1, columns) if columns > 1 else rows).tolist()


class File:
    """A file with its header, and how far its boxes have been read."""

    def __init__(self, path: Path) -> None:
        self.data = path.read_bytes()
        header = words(self.data[:512])
        assert self.data[:8] == b"\x89TESSERA" and header[1] == 1
        assert header[63] == checksum(self.data[:504]) and len(self.data) >= header[5]
        assert header[56] > 0 and header[57] == checksum(self.data[512 : 512 + header[56]])
        self.kind, self.id, self.rank, self.next_checksum = (header[i] for i in (2, 3, 4, 7))
        self.regions = words(self.data[64:448], 3)
        self.next_box = [offset for offset, _, _ in self.regions]

    def table(self, number: int) -> bytes:
        offset, size, expected = self.regions[number]
        assert checksum(self.data[offset : offset + size]) == expected
        return self.data[offset : offset + size]

    def box(self, offset: int, size: int, block: int) -> bytes:
        data = self.data[offset : offset + size]
        for at in range(0, size, block):
            (expected,) = struct.unpack_from("<q", self.data, self.next_checksum)
            assert checksum(data[at : at + block]) == expected
            self.next_checksum += 8
        return data


@dataclass
class Checkpoint:
    tensors: dict[str, Any] = field(default_factory=dict)
    values: dict[tuple[str, int], Any] = field(default_factory=dict)
    mesh: dict[str, int] = field(default_factory=dict)


def read_tensor(tiling: list[int], boxes: list[int], offset: int, files: dict[int, File]) -> Any:
    first, count, dtype, ndim = tiling[:4]
    tensor: Any = np.zeros(tiling[4 : 4 + ndim], STORAGE[dtype])
    for at in range(first, first + count * (2 + 2 * ndim), 2 + 2 * ndim):
        rank, block, *extent = boxes[at : at + 2 + 2 * ndim]
        start, size, file = extent[:ndim], extent[ndim:], files[rank]
        length = math.prod(size) * tensor.itemsize
        data = file.box(file.next_box[dtype] if file.kind == 2 else offset, length, block)
        file.next_box[dtype] += length
        where = tuple(slice(a, a + n) for a, n in zip(start, size, strict=True))
        tensor[where] = np.frombuffer(data, tensor.dtype).reshape(size)
    if dtype == BF16:
        return (tensor.astype("u4") << 16).view("f4")
    return (tensor.astype("u2") << 8).view("f2") if dtype == E5M2 else tensor


def read(path: Path) -> Checkpoint:
    index = File(path / "index.h5" if path.is_dir() else path)
    files = {0: index} if index.kind == 3 else {}
    for rank in range(index.rank if index.kind == 1 else 0):
        shard = path / f"shard-{index.id % 2**64:016x}-{rank:05}.h5"
        if shard.exists():
            files[rank] = File(shard)
            assert (files[rank].kind, files[rank].id, files[rank].rank) == (2, index.id, rank)
    names, blobs = index.table(0), index.table(7)
    tilings, boxes = words(index.table(2), 12), words(index.table(3))

    def name(offset: int) -> str:
        return names[offset : names.index(b"\0", offset)].decode()

    found = Checkpoint(mesh={name(at): size for at, size in words(index.table(4), 2)})
    for at, tiling, offset in words(index.table(1), 3):
        found.tensors[name(at)] = read_tensor(tilings[tiling], boxes, offset, files)
    in_order = list(found.tensors.values())
    found.tensors |= {name(at): in_order[tensor] for at, tensor in words(index.table(5), 2)}
    for at, rank, kind, word, size in words(index.table(6), 5):
        blob = blobs[word : word + size] if kind > 2 else struct.pack("<q", word)
        number = word if kind == 1 else struct.unpack("<d", blob)[0] if kind == 2 else None
        found.values[name(at), rank] = blob if number is None else number
    return found


def hdf5_path(name: str, names: list[str]) -> str:
    awkward = {"", "."} & set(name.split("/")) or name.startswith(".tessera")
    if not awkward and not any(other.startswith(name + "/") for other in names):
        return name
    escaped = name.replace("%", "%25").replace("/", "%2F")
    return ".tessera/escaped/" + ("%2E" + escaped[1:] if escaped.startswith(".") else escaped)


def read_both_ways(path: Path) -> Checkpoint:
    found = read(path)
    with h5py.File(path / "index.h5" if path.is_dir() else path) as file:
        for name, tensor in found.tensors.items():
            dataset = file[hdf5_path(name, list(found.tensors))]
            assert dataset.shape == tensor.shape and np.array_equal(dataset[()], tensor), name
            if tensor.ndim == 2:
                assert np.array_equal(dataset[1:, 250:350], tensor[1:, 250:350]), name
        for (name, rank), value in found.values.items():
            assert rank >= 0 or file.attrs[name] == value, name
    return found


def check_sample(path: Path) -> None:
    """What sample.c writes."""
    found = read_both_ways(path)
    assert len(found.tensors) == 25 and found.tensors["empty"].shape == (3, 0)
    assert not path.is_dir() or found.mesh == {"dp": 2, "tp": 2}
    for name, tensor in found.tensors.items():
        index = np.arange(tensor.size).reshape(tensor.shape)
        expected = index % 251 if tensor.size > 8 else (index + 7) % 8
        if name == "types/f8_e4m3":
            expected = np.array([0x4E, 0x00, 0x38, 0x40, 0x44])
        assert np.array_equal(tensor, expected.astype(tensor.dtype)), name
    assert found.values == {
        ("config", -1): '{"né": 1}'.encode(),
        ("lr", -1): 0.25,
        ("rng", 0): b"a\0b",
        ("rng", 3): b"",
        ("step", -1): -7,
    }


def check_saved_by_ranks(launch: list[str], run: Path, kind: str) -> None:
    subprocess.run([*launch, str(run), kind, "series", "-1", "0"], check=True, capture_output=True)
    found = read_both_ways(run / "step-2")
    mixed = (np.arange(24 * 400) + 7919 * 2) * 2654435761 % 2**32
    assert np.array_equal(found.tensors["w"].ravel(), (mixed >> 9) % 113 + 1)
    assert found.mesh == {"dp": 4, "tp": 1} and found.values == {("step", -1): 2}


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run([sys.argv[1], folder], check=True)
        for path in [*folder.iterdir(), *FIXTURES.glob("v1-*")]:
            check_sample(path)
        next((folder / "v1-sharded").glob("shard-*-00003.h5")).unlink()
        with h5py.File(folder / "v1-sharded" / "index.h5") as file:
            assert np.isnan(file["model/embed"][()]).sum() == 300
        for kind in ("sharded", "full"):
            check_saved_by_ranks(sys.argv[2:], folder / kind, kind)


if __name__ == "__main__":
    main()
