"""The package installs from a wheel and from a git URL, and runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import tiny_tokenizer

ROOT = Path(__file__).resolve().parents[2]
READ = """import sys, tessera
assert tessera.open(sys.argv[1])["model/down.weight"][1:].shape == (6, 6)
print(open("/proc/self/maps").read())"""


class Install(unittest.TestCase):
    def setUp(self) -> None:
        self.here = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.here)
        ignored = shutil.ignore_patterns("__pycache__")
        for folder in ("checkpoint", "cmake", "dtensor", "include"):
            shutil.copytree(ROOT / folder, self.here / "clone" / folder, ignore=ignored)
        shutil.copy(ROOT / "CMakeLists.txt", self.here / "clone")

    def call(self, *words: str) -> str:
        environment = os.environ | {"PYTHONPATH": str(self.here / "site"), "TESSERA_READER": ""}
        return subprocess.check_output(words, cwd=self.here, env=environment, text=True)

    def pip(self, *words: str) -> None:
        self.call(sys.executable, "-m", "pip", *words, "--quiet", "--no-deps")

    def install(self, source: str) -> None:
        self.pip("install", "--target", "site", source)
        shutil.rmtree(self.here / "clone")
        self.assertTrue((self.here / "site/tessera/py.typed").exists())
        self.assertIn("--once", self.call("site/bin/tessera-tensorboard", "--help"))
        loaded = self.call(sys.executable, "-c", READ, str(ROOT / "tests/formats/fixtures/dcp"))
        self.assertIn("site/tessera/libtessera_reader.so", loaded)
        self.assertNotIn("libmpi", loaded)
        # Without site-packages: importing needs none of the dependencies.
        self.assertIn("--val-out", self.call(sys.executable, "-S", "-m", "tessera.prepare", "-h"))

    def test_wheel(self) -> None:
        self.pip("wheel", "clone/checkpoint/python")
        self.install(str(next(self.here.glob("tessera-*.whl"))))
        tiny_tokenizer.save(self.here / "model")
        (self.here / "a.txt").write_text("hello")
        printed = self.call("site/bin/tessera-prepare", "--model=model", "--out=a.h5", "a.txt")
        self.assertIn("<s>[[hello</s>]]", printed)

    def test_git_url(self) -> None:
        git = ("git", "-C", "clone", "-c", "user.name=test", "-c", "user.email=test@localhost")
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add the package"]):
            self.call(*git, *words)
        self.install(f"git+{(self.here / 'clone').as_uri()}#subdirectory=checkpoint/python")


if __name__ == "__main__":
    unittest.main()
