"""Checks the programs of tests/programs against NumPy and their EXPECT line, and that those of bench/ compile.

EXPECT holds `name=value` and `name<=value` terms. `reads` and `writes` are the global bytes moved on the simulator,
over the bytes of the inputs and of the outputs. `order(0)` is output 0's axes, outermost first. `error_line` means
that the file is refused at that line.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from support import OPT, ROOT, RUN, decode, encode, run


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


def facts_of(report: dict[str, Any]) -> dict[str, Any]:
    facts: dict[str, Any] = {"kernels": len(report["kernels"])}
    for kernel in report["kernels"]:
        facts |= {key: kernel[key] for key in ("grid", "block", "shared_bytes", "barriers")}
        for name, tensor in kernel["tensors"].items():
            facts |= {f"{key}({name})": value for key, value in tensor.items()}
    for index, output in enumerate(report["outputs"]):
        facts[f"order({index})"] = ",".join(map(str, np.argsort([-s for s in output["strides"]])))
    return facts


def check_printed_schedule(path: Path, scratch: Path) -> None:
    printed = scratch / path.name
    run(OPT, path, "--emit=schedule", "-o", printed)
    assert run(OPT, printed, "--emit=ptx").stdout == run(OPT, path, "--emit=ptx").stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/programs/*/*.weft")), ids=lambda path: path.stem)
def test_program(path: Path, tmp_path: Path) -> None:
    text = path.read_text()
    terms = re.findall(r"(\S+?)(<?=)(\S+)", re.findall(r"// EXPECT (.*)", text)[0])
    if terms[0][0] == "error_line":
        assert re.search(rf"{path.name}:{terms[0][2]}:\d+: error: ", run(OPT, path, status=1).stderr)
        return

    inputs, expected = evaluate(text)
    (tmp_path / "in").write_bytes(encode(inputs))
    for device in ("auto", "sim"):
        run(RUN, path, "--device", device, "--inputs", "in", "--outputs", "out", "--stats", "stats", cwd=tmp_path)
        results = decode(tmp_path / "out")
        for index, want in enumerate(expected):
            assert results[str(index)].shape == want.shape
            np.testing.assert_allclose(results[str(index)], want, rtol=1e-4, atol=1e-5 * np.abs(want).max())
        stats = json.loads((tmp_path / "stats").read_text())
        if "bytes_read" in stats:
            break

    facts = facts_of(json.loads(run(OPT, path, "--emit=report").stdout))
    facts["reads"] = stats["bytes_read"] / sum(x.nbytes for x in inputs.values())
    facts["writes"] = stats["bytes_written"] / sum(4 * x.size for x in expected)
    for name, relation, value in terms:
        assert str(facts[name]) == value if relation == "=" else facts[name] <= float(value), name
    check_printed_schedule(path, tmp_path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("bench/*.weft")), ids=lambda path: path.stem)
def test_workload_gives_the_same_ptx_from_its_printed_schedule(path: Path, tmp_path: Path) -> None:
    check_printed_schedule(path, tmp_path)
