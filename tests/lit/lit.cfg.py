"""Each .weft file below this folder is a test. `--param build=DIR` names another build than build/."""
# ruff: noqa: F821

import os
from pathlib import Path

import lit.formats

build = Path(lit_config.params.get("build", Path(__file__).parents[2] / "build")).absolute()

config.name = "Weft"
config.suffixes = [".weft"]
config.test_format = lit.formats.ShTest()
config.test_exec_root = str(build / "tests/lit")
config.environment["PATH"] = os.pathsep.join([str(build / "bin"), config.environment["PATH"]])
config.environment["WEFT_CACHE_DIR"] = ""
