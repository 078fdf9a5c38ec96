"""Compiles the tool's library into the wheel, and puts its sources into the sdist."""

import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = ("CMakeLists.txt", "checkpoint", "cmake", "dtensor", "include")
LIBRARY = "libtessera_reader.so"
# Without the last option CMake takes the HDF5 of any conda environment on PATH.
OPTIONS = "TESSERA_READER_ONLY=ON TESSERA_CUDA=OFF TESSERA_TESTS=OFF"
OPTIONS += " HDF5_NO_FIND_PACKAGE_CONFIG_FILE=ON"


class Hook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root)
        root = package / "native" if (package / "PKG-INFO").exists() else package.parents[1]
        if self.target_name == "sdist":
            for name in SOURCES:
                for path in (root / name, *(root / name).rglob("*")):
                    if path.is_file() and not path.is_relative_to(root / "checkpoint/python"):
                        build_data["force_include"][str(path)] = f"native/{path.relative_to(root)}"
            return
        self.scratch = tempfile.TemporaryDirectory()
        build = self.scratch.name
        options = [f"-D{option}" for option in OPTIONS.split()]
        subprocess.run(["cmake", "-S", str(root), "-B", build, *options], check=True)
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        subprocess.run(["cmake", "--build", build, "-t", "tessera_reader", jobs], check=True)
        build_data["force_include"][f"{build}/lib/{LIBRARY}"] = f"tessera/{LIBRARY}"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.target_name != "sdist":
            self.scratch.cleanup()
