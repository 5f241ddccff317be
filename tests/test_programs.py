"""Checks the lit tests of layouts, inlining and resizes against NumPy, and that printed schedules read back."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import OPT, ROOT, RUN, decode, encode, run

NUMPY_PROGRAMS = sorted(
    path for folder in ("allocation", "inlining", "resize") for path in ROOT.glob(f"tests/lit/{folder}/*.weft")
)


def pad(x: np.ndarray, pad_width: list[list[int]], constant_values: float = 0.0) -> np.ndarray:
    kept = tuple(slice(max(-lo, 0), n - max(-hi, 0)) for n, (lo, hi) in zip(x.shape, pad_width))
    return np.pad(x[kept], np.maximum(pad_width, 0), constant_values=constant_values)


def evaluate(text: str) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Draws inputs and runs the function's body as NumPy code, in f64."""
    [(header, body)] = re.findall(r"func \w+\((.*?)\) \{\n(.*?)\n\}", text, re.DOTALL)
    random = np.random.default_rng(0)
    inputs = {
        name: random.standard_normal(json.loads(shape)).astype(np.float32)
        for name, shape in re.findall(r"(\w+): f32(\[.*?\])", header)
    }
    scope = vars(np) | {"true": True, "pad": pad, "rsqrt": lambda x: x**-0.5, "layout": lambda x, order: x}
    scope["reshape"] = lambda x, shape: x.reshape(shape)
    body = re.sub(r"axis=\[(.*?)\]", r"axis=(\1,)", body)
    exec(f"def program({', '.join(inputs)}):\n{body}", scope)
    results = scope["program"](*(x.astype(np.float64) for x in inputs.values()))
    return inputs, list(results) if isinstance(results, tuple) else [results]


@pytest.mark.parametrize("path", NUMPY_PROGRAMS, ids=lambda path: path.stem)
def test_program_matches_numpy(path: Path, tmp_path: Path) -> None:
    """The interpreter shares the tracer with the compiler, and NumPy does not."""
    inputs, expected = evaluate(path.read_text())
    (tmp_path / "in").write_bytes(encode(inputs))
    run(RUN, path, "--inputs", "in", "--outputs", "out", cwd=tmp_path)
    results = decode(tmp_path / "out")
    for index, want in enumerate(expected):
        assert results[str(index)].shape == want.shape
        np.testing.assert_allclose(results[str(index)], want, rtol=1e-4, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("path", NUMPY_PROGRAMS + sorted(ROOT.glob("bench/*.weft")), ids=lambda path: path.stem)
def test_printed_schedule_gives_the_same_ptx(path: Path, tmp_path: Path) -> None:
    printed = tmp_path / path.name
    run(OPT, path, "--emit=schedule", "-o", printed)
    assert run(OPT, printed, "--emit=ptx").stdout == run(OPT, path, "--emit=ptx").stdout
