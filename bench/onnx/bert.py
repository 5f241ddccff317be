"""Times BERT-base in f16 on the provider for ONNX Runtime, and under Inductor with CUDA graphs.

    python3 bench/onnx/bert.py            # 1 x 128 and 32 x 512 tokens
    python3 bench/onnx/bert.py --check    # four models against the CPU provider, with their speed

A time is the median of runs that are each waited for, with inputs and outputs on the GPU. The cold time runs from
loading the provider to the end of the first run, in a process that has imported PyTorch, but has no CUDA context and no
cached kernel.
"""

import argparse
import ctypes
import multiprocessing
import os
import site
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from models import MODELS, largest_error

LIBRARY = Path(os.environ.get("WEFT_BUILD_DIR", Path(__file__).parents[2] / "build")) / "lib/libWeftONNX.so"
SIMULATED = os.environ.get("WEFT_SIMULATE") == "1"  # The models are then tiny, and the times mean nothing.
SHAPES = [(1, 8), (3, 16)] if SIMULATED else [(1, 128), (32, 512)]
NVIDIA = 0x10DE
F32_TOLERANCE, F16_TOLERANCE = 1e-4, 2e-2  # relative to an output's largest element

# Each worker process prepares one thing while the others do too, and is timed when all are idle.
_prepared: Callable[[], Any]


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _milliseconds() -> float:
    times: list[float] = []
    while len(times) < (5 if SIMULATED else 20) or (sum(times) < 1 and not SIMULATED):
        start = time.perf_counter()
        _prepared()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def _open_session(path: Path) -> Any:
    # Weft opens cuBLASLt by its name, which finds the copy in PyTorch's wheels once that is loaded.
    for folder in site.getsitepackages():
        for library in Path(folder).glob("nvidia/*/lib/libcublasLt.so.*"):
            ctypes.CDLL(str(library))
    ort.register_execution_provider_library("weft", str(LIBRARY.absolute()))
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == "WeftExecutionProvider"][:1], {})
    return ort.InferenceSession(path, options, enable_fallback=False)


def _on_device(array: Any) -> Any:
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type, "gpu", 0, NVIDIA)
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [value])
    return value


def _bind(session: Any, feed: dict[str, Any], outputs: list[Any]) -> None:
    global _prepared
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, _on_device(array))
    for output, array in zip(session.get_outputs(), outputs):
        binding.bind_ortvalue_output(output.name, _on_device(array))

    def run() -> None:
        session.run_with_iobinding(binding)

    _prepared = run


def _bert() -> Any:
    torch.manual_seed(0)
    model = MODELS["bert"](SIMULATED)
    model.module.half()
    return model


def _export_bert(path: Path) -> None:
    _bert().export(path, dynamo=True)


def _prepare_inductor(shape: tuple[int, int]) -> tuple[dict[str, Any], Any]:
    """Gives the inputs, and the first output as eager computes it in f32."""
    global _prepared
    model, device = _bert(), "cpu" if SIMULATED else "cuda"
    feed = model.feed(*shape)
    inputs = [tensor.to(device) for tensor in feed.values()]
    wanted = model.module.to(device).float()(*inputs)[0].cpu().numpy()
    how: dict[str, Any] = {"backend": "eager"} if SIMULATED else {"mode": "reduce-overhead"}
    compiled = torch.compile(model.module.half(), dynamic=False, fullgraph=True, **how)

    @torch.no_grad()
    def run() -> None:
        compiled(*inputs)
        if not SIMULATED:
            torch.cuda.synchronize()

    _prepared = run
    for _ in range(3):
        run()
    if torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        print(f"At {shape} Inductor has NOT used CUDA graphs, so its time is too high.", flush=True)
    return {name: tensor.numpy() for name, tensor in feed.items()}, wanted


def _prepare_weft(path: Path, feed: dict[str, Any]) -> tuple[float, float, Any]:
    """Gives the seconds until the session is open and until its first run has ended, and the first output."""
    os.environ |= {"WEFT_CACHE_DIR": "", "CUDA_CACHE_DISABLE": "1"}
    start = time.perf_counter()
    session = _open_session(path)
    opened = time.perf_counter()
    outputs = session.run(None, feed)
    ended = time.perf_counter()
    _bind(session, feed, outputs)
    return opened - start, ended - start, outputs[0]


def benchmark(folder: Path) -> bool:
    path, exporter, is_right = folder / "bert.onnx", _worker(), True
    peers, ours = [_worker() for _ in SHAPES], [_worker() for _ in SHAPES]
    started = [exporter.submit(_export_bert, path), *(worker.submit(os.getpid) for worker in ours)]
    compiling = [peer.submit(_prepare_inductor, shape) for peer, shape in zip(peers, SHAPES)]
    for task in started + compiling:
        task.result()
    print(
        "| Tokens | Weft, ms | Inductor, ms | Speedup | Session, s | Cold, s | Error |\n|---|---|---|---|---|---|---|"
    )
    for (batch, length), peer, worker, task in zip(SHAPES, peers, ours, compiling):
        feed, wanted = task.result()
        opened, cold, got = worker.submit(_prepare_weft, path, feed).result()
        weft, inductor = (side.submit(_milliseconds).result() for side in (worker, peer))
        error = np.abs(got - wanted).max() / np.abs(wanted).max()
        is_right &= bool(error < F16_TOLERANCE)
        figures = f"{weft:.3f} | {inductor:.3f} | {inductor / weft:.2f} | {opened:.1f} | {cold:.1f} | {error:.1e}"
        print(f"| {batch} x {length} | {figures} |", flush=True)
    return is_right


def _check(name: str, path: Path, dynamo: bool) -> tuple[float, tuple[int, ...]]:
    torch.manual_seed(0)
    model = MODELS[name](SIMULATED)
    model.export(path, dynamo)
    session = _open_session(path)
    error = largest_error(model, session, path)
    feed = {name: tensor.numpy() for name, tensor in model.feed(*model.sizes[-1]).items()}
    _bind(session, feed, session.run(None, feed))
    return error, model.sizes[-1]


def check(folder: Path, dynamo: bool) -> bool:
    workers = {name: _worker() for name in MODELS}
    tasks = {name: worker.submit(_check, name, folder / f"{name}.onnx", dynamo) for name, worker in workers.items()}
    failures = {name: task.exception() for name, task in tasks.items()}
    print("| Model, in f32 | Error | Sizes | ms |\n|---|---|---|---|")
    for name, task in tasks.items():
        if failures[name]:
            print(f"| {name} | {failures[name]!r} | | |")
        else:
            error, sizes = task.result()
            print(
                f"| {name} | {error:.1e} | {sizes} | {workers[name].submit(_milliseconds).result():.3f} |", flush=True
            )
    return not any(failures.values()) and all(task.result()[0] < F32_TOLERANCE for task in tasks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="compares BERT, ViT, ResNet and Llama with the CPU")
    parser.add_argument("--torchscript", action="store_true", help="lets --check use PyTorch's older exporter")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not (check(Path(folder), not arguments.torchscript) if arguments.check else benchmark(Path(folder))):
            sys.exit("an output is wrong")


if __name__ == "__main__":
    main()
