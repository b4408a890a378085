"""The build hook that compiles the shared libraries with cargo and puts them in the wheel."""

import json
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUILD = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", "--package=tidegate-python"]
# The words of cust's build script.
NO_TOOLKIT = "Could not find a cuda installation"


class BuildLibraries(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not shutil.which("cargo"):
            raise RuntimeError("building tidegate needs Rust's cargo on the PATH; install Rust, or a built wheel")
        self.folder = tempfile.TemporaryDirectory()
        with_cuda = {"libtidegate_python.so": "_native_cuda.so", "libtidegate_capi.so": "libtidegate_capi.so"}
        if not self.build(with_cuda, "--package=tidegate-capi", "--features=cuda"):
            self.app.display_warning("There is no CUDA toolkit, so tidegate will have only its simulated device.")
        self.build({"libtidegate_python.so": "_native_simulated.so"})

        build_data["force_include"].update({str(it): f"tidegate/{it.name}" for it in Path(self.folder.name).iterdir()})
        build_data["pure_python"] = False
        # The extension uses only Python's stable interface.
        build_data["tag"] = "cp310-abi3-" + sysconfig.get_platform().replace("-", "_")

    def build(self, names: dict[str, str], *arguments: str) -> bool:
        """Keeps each of the libraries under its new name, unless they need a toolkit and there is none."""
        outcome = subprocess.run([*BUILD, *arguments], cwd=self.root, capture_output=True, text=True)
        if outcome.returncode != 0:
            if NO_TOOLKIT in outcome.stderr:
                return False
            raise RuntimeError(f"cargo could not build tidegate:\n{outcome.stderr}")
        built = (Path(path) for line in outcome.stdout.splitlines() for path in json.loads(line).get("filenames", []))
        for library in (path for path in built if path.name in names):
            shutil.copy(library, Path(self.folder.name, names[library.name]))
        return True
