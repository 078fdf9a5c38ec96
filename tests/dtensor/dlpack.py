"""Shares tensors between libtessera and PyTorch or NumPy through DLPack.  dlpack.py LIBRARY"""

import ctypes
import itertools
import sys
import unittest
import weakref
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p, py_object, pythonapi
from typing import Any

import numpy as np
import torch

tessera = ctypes.CDLL(sys.argv.pop(1))
tessera.tess_error_message.restype = c_char_p
tessera.tess_dtensor_local.restype = c_void_p
pythonapi.PyCapsule_New.restype = py_object
pythonapi.PyCapsule_GetPointer.restype = c_void_p

# In the order of tess_dtype, from 1.
DTYPES = [
    getattr(torch, name)
    for name in "float32 bfloat16 float16 float64 float8_e4m3fn float8_e5m2 int8 int16 int32 int64 "
    "uint8 uint16 uint32 uint64 bool".split()
]
SHAPES = [(3, 5), (2, 1, 4), (), (0, 3)]
CASES = list(itertools.product((False, True), DTYPES, SHAPES))
CAPSULES = {False: b"dltensor", True: b"dltensor_versioned"}
USED_CAPSULES = {False: b"used_dltensor", True: b"used_dltensor_versioned"}
EVERY_RANK = -1


class Shape(ctypes.Structure):
    _fields_ = [("ndim", c_int64), ("dims", c_int64 * 8)]


class Layout(ctypes.Structure):
    """A tess_layout whose zeros replicate."""

    _fields_ = [("shape", Shape), ("placements_and_parts", c_int64 * 26)]


class Tensor(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("dtype", c_int32), ("memory", c_int32), ("shape", Shape)]


class Axis(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("size", c_int64)]


class Stats(ctypes.Structure):
    _fields_ = [("struct_size", c_size_t), ("device_bytes", c_int64)]


class Refused(Exception):
    pass


def call(name: str, *args: object) -> None:
    if getattr(tessera, f"tess_{name}")(*args) != 0:
        raise Refused(tessera.tess_error_message().decode())


def make(name: str, *args: object) -> c_void_p:
    out = c_void_p()
    call(name, *args, byref(out))
    return out


def layout_of(dims: Sequence[int]) -> Layout:
    return Layout(Shape(len(dims), (c_int64 * 8)(*dims)))


def local_of(dtensor: c_void_p) -> Tensor:
    return Tensor.from_address(tessera.tess_dtensor_local(dtensor))


def counting(dims: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(int(np.prod(dims))).reshape(dims).to(dtype)


class Exported:
    """A DTensor as a DLPack producer, for one consumer."""

    def __init__(self, dtensor: c_void_p, versioned: bool) -> None:
        managed = make("dtensor_to_dlpack" + "_versioned" * versioned, dtensor)
        self.capsule = pythonapi.PyCapsule_New(managed, CAPSULES[versioned], None)

    def __dlpack__(self, **options: object) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


class DLPackTest(unittest.TestCase):
    def setUp(self) -> None:
        self.context = make("context_create", None)
        self.mesh = make("mesh_create", self.context, byref(Axis(b"dp", 1)), 1, None)

    def tearDown(self) -> None:
        tessera.tess_mesh_release(byref(self.mesh))
        call("context_destroy", byref(self.context))

    def device_bytes(self) -> int:
        stats = Stats(ctypes.sizeof(Stats))
        tessera.tess_context_stats(self.context, byref(stats))
        return int(stats.device_bytes)

    def wrap(self, producer: Any, versioned: bool) -> c_void_p:
        capsule = py_object(producer.__dlpack__(max_version=(1, 0) if versioned else None))
        managed = c_void_p(pythonapi.PyCapsule_GetPointer(capsule, CAPSULES[versioned]))
        name = "dtensor_from_dlpack" + "_versioned" * versioned
        dtensor = make(name, self.mesh, byref(layout_of(producer.shape)), managed, None)
        pythonapi.PyCapsule_SetName(capsule, USED_CAPSULES[versioned])
        return dtensor

    def distribute(self, values: torch.Tensor) -> c_void_p:
        layout, dtype = layout_of(values.shape), 1 + DTYPES.index(values.dtype)
        dtensor = make("dtensor_create", self.mesh, byref(layout), dtype, None)
        whole = Tensor(values.data_ptr(), dtype, 0, layout.shape)
        call("dtensor_distribute", dtensor, EVERY_RANK, byref(whole))
        return dtensor

    def test_torch_views_a_dtensor_and_frees_it(self) -> None:
        for versioned, dtype, dims in CASES:
            with self.subTest(versioned=versioned, dtype=dtype, dims=dims):
                values = counting(dims, dtype)
                dtensor = self.distribute(values)
                view = torch.from_dlpack(Exported(dtensor, versioned))
                self.assertEqual(view.data_ptr(), local_of(dtensor).data or 0)
                tessera.tess_dtensor_release(byref(dtensor))
                self.assertEqual(self.device_bytes(), values.nbytes)
                self.assertEqual((view.dtype, view.shape), (dtype, dims))
                self.assertTrue(torch.equal(view.double(), values.double()))
                del view
                self.assertEqual(self.device_bytes(), 0)

    def test_a_dtensor_writes_into_a_torch_tensor(self) -> None:
        for versioned, dtype, dims in CASES:
            with self.subTest(versioned=versioned, dtype=dtype, dims=dims):
                values = counting(dims, dtype)
                storage = torch.ones((2, *dims)).to(dtype)
                dtensor = self.wrap(storage[1], versioned)
                whole = Tensor(values.data_ptr(), 1 + DTYPES.index(dtype), 0, layout_of(dims).shape)
                call("dtensor_distribute", dtensor, EVERY_RANK, byref(whole))
                tessera.tess_dtensor_release(byref(dtensor))
                self.assertTrue(torch.equal(storage[1].double(), values.double()))
                self.assertTrue(storage[0].double().eq(1).all())

    def test_an_import_lives_as_long_as_its_dtensor(self) -> None:
        for versioned in (False, True):
            array = np.zeros(4, np.float32)
            alive = weakref.ref(array)
            dtensor = self.wrap(torch.from_numpy(array), versioned)
            del array
            self.assertIsNotNone(alive())
            tessera.tess_dtensor_release(byref(dtensor))
            self.assertIsNone(alive())

    def test_numpy_writes_only_through_the_versioned_struct(self) -> None:
        dtensor = self.distribute(torch.zeros(3))
        np.from_dlpack(Exported(dtensor, versioned=True))[1] = 7
        seen = np.from_dlpack(Exported(dtensor, versioned=False))
        self.assertEqual((seen.tolist(), seen.flags.writeable), ([0, 7, 0], False))
        with self.assertRaisesRegex(Refused, "read-only"):
            self.wrap(seen, versioned=True)
        del seen
        tessera.tess_dtensor_release(byref(dtensor))

    def test_what_cannot_be_wrapped_is_named(self) -> None:
        for versioned in (False, True):
            with self.assertRaisesRegex(Refused, "not contiguous"):
                self.wrap(torch.zeros(2, 3).T, versioned)
            with self.assertRaisesRegex(Refused, "no dtype"):
                self.wrap(torch.zeros(2, dtype=torch.complex64), versioned)


if __name__ == "__main__":
    unittest.main()
