"""weft-opt, weft-run and weft-bench, as a user meets them."""

import json
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from support import BENCH, BUILD, OPT, ROOT, RUN, decode, encode, run

SCALE = "func scale(x: f32[B, 3] order [1, 0], w: f32[3]) {\n  return x * w, sum(x)\n}\n"
X, W = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1, 2, 4], np.float32)
FILES = ("--inputs", "in", "--outputs", "out")


@pytest.fixture(autouse=True)
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    Path("scale.weft").write_text(SCALE)
    Path("in").write_bytes(encode({"x": X, "w": W}))


@pytest.mark.parametrize("tool", [OPT, RUN, BENCH], ids=lambda path: path.name)
def test_usage(tool: Path) -> None:
    assert f"EXAMPLE: {tool.name} " in run(tool, "--help").stdout
    assert run(tool, "--version").stdout.startswith("Weft ")
    for bad in (["--nonsense"], ["--dim", "B"], ["--dim", "B=-1"], ["--dim", "B=1", "--dim", "B=2"]):
        assert run(tool, "scale.weft", *bad, status=2).stderr
    assert run(tool, "missing.weft", status=1).stderr.startswith("missing.weft: error: cannot read")
    assert "has no size 'b'; it has B" in run(tool, "scale.weft", "--dim", "b=2", status=1).stderr
    assert "sm_7" in run(tool, "scale.weft", "--dim", "B=2", "--arch", "sm_7", status=1).stderr


@pytest.mark.parametrize(
    "command",
    [[OPT], [RUN], [OPT, "scale.weft", "--emit=asm"], [RUN, "scale.weft", "--device=tpu"], [BENCH, "--save", "x"]],
)
def test_bad_usage_exits_with_2(command: list[object]) -> None:
    assert run(*command, status=2).stderr


@pytest.mark.parametrize("tool", [OPT, RUN, BENCH], ids=lambda path: path.name)
def test_an_error_shows_its_line_and_a_caret(tool: Path) -> None:
    Path("bad.weft").write_bytes(b"func f(x: f32[2]) {\r\n\treturn x + y // \xc3\xa9\r\n}")
    first, line, caret = run(tool, "bad.weft", status=1).stderr.splitlines()
    assert first.startswith("bad.weft:2:13: error: ") and "'y'" in first
    assert (line, caret) == ("\treturn x + y // é", "\t           ^")


@pytest.mark.parametrize(
    "stage", ["graph", "idmodel", "segments", "schedule", "loops", "plan", "llvm", "ptx", "dot", "report"]
)
def test_every_stage_prints_without_a_size(stage: str) -> None:
    assert len(run(OPT, "-", f"--emit={stage}", "--arch", "sm_80", input=SCALE).stdout.splitlines()) > 1


def test_counters_need_only_shapes() -> None:
    counters = json.loads(
        run(OPT, "-", "--emit=counters", "--dim", "N=64", input="func f(x: f32[N]) { return -x }").stdout
    )
    assert (counters["launches"], counters["bytes_read"], counters["bytes_written"]) == (1, 256, 256)


@pytest.mark.parametrize(
    "contents",
    [
        encode({"x": X, "w": W}),
        encode({"w": W, "x": X}, {"__metadata__": {"format": "pt", "note": "[[{é"}}),
        encode({"odd": np.ones(3, np.bool_), "x": X, "w": W}, {"other": {"dtype": "C64"}}),
        *(encode({"x": X, "w": W}, padding=padding) for padding in (1, 2, 4099)),
    ],
    ids=["plain", "metadata", "extra", "padded1", "padded2", "padded4099"],
)
def test_files_are_in_logical_order_whatever_else_they_hold(contents: bytes) -> None:
    Path("in").write_bytes(contents)
    run(RUN, "scale.weft", *FILES, "--check")
    assert {name: y.tolist() for name, y in decode(Path("out")).items()} == {"0": (X * W).tolist(), "1": 15}


def test_empty_tensors() -> None:
    Path("in").write_bytes(encode({"x": X[:0], "w": W}))
    run(RUN, "scale.weft", *FILES, "--check")
    assert decode(Path("out"))["0"].shape == (0, 3) and decode(Path("out"))["1"] == 0


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "cut off"),
        (encode({"x": X, "w": W})[:-1], "cut off"),
        (encode({"x": X, "w": W})[:20], "cut off"),
        (b"\x93NUMPY\x01\x00v\x00", "not a safetensors file"),
        (encode({"x": X}), "no tensor 'w'"),
        (encode({"x": X, "w": W.astype(np.float64)}), "'w'"),
        (encode({"x": X.T, "w": W}), "'x'"),
    ],
    ids=["empty", "data", "header", "npy", "missing", "type", "shape"],
)
def test_a_bad_tensor_file_gets_one_message_and_no_output(contents: bytes, cause: str) -> None:
    Path("in").write_bytes(contents)
    [message] = run(RUN, "scale.weft", *FILES, status=1).stderr.splitlines()
    assert message.startswith("in: error: ") and cause in message
    assert sorted(os.listdir()) == ["in", "scale.weft"]


def test_sizes_must_be_known_and_agree() -> None:
    assert "'B' has no value; give it one with --dim B=" in run(RUN, "scale.weft", status=1).stderr
    assert "'x'" in run(RUN, "scale.weft", *FILES, "--dim", "B=5", status=1).stderr
    assert "error: " in run(RUN, "scale.weft", "--dim", f"B={2**50}", status=1).stderr


def test_a_failed_run_keeps_the_old_output() -> None:
    Path("take.weft").write_text("func f(w: f32[3], i: i64[1]) { return take(w, i) }")
    Path("in").write_bytes(encode({"w": W, "i": np.array([3])}))
    Path("out").write_text("old")
    assert "out of range" in run(RUN, "take.weft", *FILES, status=1).stderr
    assert Path("out").read_text() == "old"


def test_a_write_that_fails_leaves_nothing() -> None:
    def limit_file_size() -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    command = (RUN, "scale.weft", "--dim", "B=1000", "--device", "sim", "--outputs")
    uncached = os.environ | {"WEFT_CACHE_DIR": ""}
    assert run(*command, "out", status=None, preexec_fn=limit_file_size, env=uncached).returncode != 0
    assert "cannot write" in run("sh", "-c", '"$@" - >/dev/full', "sh", *command, status=1).stderr
    assert "cannot write" in run(*command, "no/out", status=1).stderr
    assert sorted(os.listdir()) == ["in", "scale.weft"]


def test_output_goes_through_links_and_pipes() -> None:
    command = (OPT, "scale.weft", "--emit=graph", "-o")
    text = run(*command, "-").stdout
    Path("private").touch(0o600)
    Path("link").symlink_to("private")
    run(*command, "link")
    assert Path("link").is_symlink() and Path("private").read_text() == text
    assert Path("private").stat().st_mode & 0o777 == 0o600
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        run(*command, "pipe")
        assert pipe.read() == text


def test_says_which_device_it_used() -> None:
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "on the simulator (sm_90)" in run(RUN, "scale.weft", *FILES, env=hidden).stdout
    assert run(RUN, "scale.weft", *FILES, "--device", "cuda", status=1, env=hidden).stderr.count("error: ") == 1


@pytest.mark.parametrize(
    "command",
    [(RUN, ROOT / "examples/rmsnorm.weft", *FILES), (BUILD / "bin/example-rmsnorm", "in", "out")],
    ids=["weft-run", "jit"],
)
def test_pytorch_agrees_with_the_rmsnorm_examples(command: tuple[object, ...]) -> None:
    torch.manual_seed(0)
    x, weight = torch.randn(64, 4096).bfloat16(), torch.randn(4096).bfloat16()
    Path("in").write_bytes(encode({"x": x.view(torch.uint16).numpy(), "weight": weight.view(torch.uint16).numpy()}))
    run(*command)
    want = torch.nn.functional.rms_norm(x.float(), [4096], weight.float(), 1e-6).bfloat16()
    torch.testing.assert_close(torch.tensor(decode(Path("out"))["0"]).view(torch.bfloat16), want)


def test_bench_has_its_suites_built_in() -> None:
    assert len(run(BENCH, "--benchmark_list_tests").stdout.split()) == len(list(ROOT.glob("bench/*.weft"))) == 35
    assert len(run(BENCH, "--suite=cliffs", "--benchmark_list_tests").stdout.split()) == 5 * 2 * 50
    assert "--benchmark_list_tests" in run(BENCH, "sofmax", status=1).stderr
    assert "decode_qkv_rope " in run(BENCH, "decode_qkv_rope", "--check", "--l2=warm").stdout


def test_bench_sweeps_sizes() -> None:
    rows = json.loads(run(BENCH, "scale.weft", "--dim", "B=2,64", "--benchmark_format=json").stdout)["benchmarks"]
    assert [row["name"].split("/")[1] for row in rows] == ["B=2", "B=64"]
    for row, size in zip(rows, (2, 64)):
        assert row["GB/s"] * row["real_time"] * 1e3 == pytest.approx(24 * size + 16)
        assert row["kernels"] >= 1


def test_bench_sweeps_candidates_and_saves_the_winner() -> None:
    Path("norm.weft").write_text("func norm(x: f32[8, 2048]) { return x / sum(abs(x), axis=1, keepdims=true) }")
    candidates = json.loads(run(OPT, "norm.weft", "--emit=report").stdout)["candidates"]
    table = run(BENCH, "norm.weft", "--sweep", "--check", "--save", "tuned").stdout
    assert table.count("\nnorm#") == candidates > 1 and "slower than the best" in table
    assert "schedule {" in Path("tuned/norm.weft").read_text()
    run(RUN, "tuned/norm.weft", "--check")


@pytest.mark.parametrize(("suite", "name"), [("calls", "call/changing_batch"), ("compile", "to_ptx/slices/1000/")])
def test_bench_times_the_host(suite: str, name: str) -> None:
    done = run(BENCH, f"--suite={suite}", f"--benchmark_filter={name}", "--benchmark_format=json")
    [row] = json.loads(done.stdout)["benchmarks"]
    assert row["real_time"] > 0
