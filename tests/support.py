"""Runs the programs of a build, by default build/, and reads and writes their tensor files."""

import json
import os
import struct
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parent.parent
BUILD = Path(os.environ.get("WEFT_BUILD_DIR", ROOT / "build")).absolute()
OPT, RUN, BENCH, FIT = (BUILD / "bin" / f"weft-{tool}" for tool in ("opt", "run", "bench", "fit"))
# NumPy has no bfloat16, so its bits stand in a uint16.
TYPES = {"F32": np.float32, "F64": np.float64, "I64": np.int64, "BOOL": np.bool_, "BF16": np.uint16}


def run(*command: object, status: int | None = 0, **options: Any) -> subprocess.CompletedProcess[str]:
    options.setdefault("timeout", 900)
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", check=False, **options
    )
    assert status in (None, done.returncode), f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def encode(tensors: dict[str, np.ndarray], extra: dict[str, Any] | None = None, padding: int = 0) -> bytes:
    header, data = dict(extra or {}), b""
    for name, x in tensors.items():
        dtype = next(key for key, value in TYPES.items() if value == x.dtype)
        header[name] = {"dtype": dtype, "shape": x.shape, "data_offsets": [len(data), len(data) + x.nbytes]}
        data += x.tobytes()
    text = json.dumps(header).encode() + b" " * padding
    return struct.pack("<Q", len(text)) + text + data


def decode(path: Path) -> dict[str, np.ndarray]:
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    return {
        name: np.frombuffer(raw[start:][slice(*entry["data_offsets"])], TYPES[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(raw[8:start]).items()
    }
