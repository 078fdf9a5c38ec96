"""tessera.open gives what PyTorch saved, in every format, or raises."""

import os
import resource
import shutil
import subprocess
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tessera
import torch
from safetensors.torch import save_file

TYPES = "float32 bfloat16 float16 float64 float8_e4m3fn float8_e5m2 int8 int64 uint8 bool".split()
GRID = np.arange(40 * 6 * 5, dtype=np.float32).reshape(40, 6, 5)
STATE = {name: (torch.arange(35).reshape(7, 5) % 7).to(getattr(torch, name)) for name in TYPES}
STATE |= {"grid": torch.tensor(GRID), "scalar": torch.tensor(3.0), "empty": torch.zeros(0, 4)}
FORMATS = ("safetensors", "torch", "sharded", "full", "dcp")


def same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.dtype == b.dtype and torch.equal(a.double(), b.double()))


class Reader(unittest.TestCase):
    here: Path

    @classmethod
    def setUpClass(cls) -> None:
        cls.here = here = Path(tempfile.mkdtemp())
        cls.addClassCleanup(shutil.rmtree, here)
        save_file(STATE, here / "safetensors")
        torch.save({"model": STATE | {"tied": STATE["grid"]}, "step": 5, "lr": 0.5}, here / "torch")
        for name, flags in {"sharded": ["--mesh=dp=40"], "full": [], "dcp": []}.items():
            words = ["convert", "torch", name, f"--to={name}", "--quiet", *flags]
            subprocess.run([os.environ["TESSERA_TOOL"], *words], cwd=here, check=True)

    def test_every_type_reaches_torch_and_numpy(self) -> None:
        for name in FORMATS:
            with tessera.open(self.here / name) as saved:
                self.assertEqual(saved.format, name)
                for key, tensor in STATE.items():
                    array = saved[f"model/{key}"]
                    self.assertTrue(same(torch.from_dlpack(array), tensor), (name, key))
                    np.testing.assert_array_equal(np.asarray(array, float), tensor.double())
                for key in TYPES:
                    part = torch.from_dlpack(saved[f"model/{key}"][5:1:-1, 1::2])
                    self.assertTrue(same(part, STATE[key][[5, 4, 3, 2], 1::2]), (name, key))

    def test_indexing_is_numpys(self) -> None:
        array, s = tessera.open(self.here / "sharded")["model/grid"], np.s_
        for index in (
            *(s[3], s[-1, 2, 4], s[...], (), s[::7], s[30:2:-9, ..., ::2], s[5:5], s[99:], s[[]]),
            *(s[None, 2, :, None], s[[7, -2, 7]], s[[1, 3], :, [4, 0]], s[GRID[:, 0, 0] > 900]),
        ):
            np.testing.assert_array_equal(array[index], GRID[index], str(index), strict=True)
        for bad in (40, -41, 1.5, s[0, 0, 0, 0], [0, 40]):
            self.assertRaises(IndexError, array.__getitem__, bad)
        with ThreadPoolExecutor(4) as pool:
            np.testing.assert_array_equal(list(pool.map(array.__getitem__, range(40))), GRID)

    def test_values_ties_and_misuse(self) -> None:
        with tessera.open(self.here / "full") as saved:
            self.assertEqual(saved.attrs, {"step": 5, "lr": 0.5})
            self.assertEqual(saved["model/tied"].name, saved["model/grid"].name)
            self.assertEqual(len(saved), len(STATE) + 1)
            self.assertNotIn("grid", saved)
            array = saved["model/grid"]
        self.assertRaisesRegex(ValueError, "closed", array.__getitem__, 0)
        self.assertRaises(FileNotFoundError, tessera.open, self.here / "nothing")

    def test_damage_raises_even_for_a_slice(self) -> None:
        for name in ("full", "torch"):
            data, damaged = (self.here / name).read_bytes(), self.here / "damaged"
            damaged.write_bytes(data.replace(GRID[20, 0].tobytes(), bytes(20)))
            with self.assertRaisesRegex(OSError, "checksum"):
                tessera.open(damaged)["model/grid"][20]
            self.assertEqual(tessera.open(damaged, verify=False)["model/grid"][20, 0, 1], 0)

    def test_few_descriptors_give_the_tensor_or_an_error(self) -> None:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.addCleanup(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, limits[1]))
        with tessera.open(self.here / "sharded") as saved:
            np.testing.assert_array_equal(saved["model/grid"], GRID)
        with tessera.open(self.here / "sharded") as saved:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            self.assertRaisesRegex(OSError, "open files", saved["model/grid"].__getitem__, ...)


if __name__ == "__main__":
    unittest.main()
