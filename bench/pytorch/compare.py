#!/usr/bin/env python3
"""Checks and times the workloads under several compilers, side by side on one GPU.

    python3 compare.py --backends inductor,xla,weft --only 'rope|norm' --json results.json

`weft` is `torch.compile(backend="weft")` after `import weft.torch`; `tuned` is Inductor with
max-autotune; `library` is the expert's call where a workload names one, and else eager. The floor
is the larger of two times, at rates of the same run: each input read once and each output written
once at copy bandwidth, and the products at a large cuBLAS matmul's rate. PyTorch backends are timed as CUDA
graph replays over two alternating input sets. XLA is timed as the sum of its kernel durations,
which leaves out the gaps between its kernels and so favours it. The host can take longer to replay
a small workload than the GPU to run it, so those get a second line with that sum for every backend.
Their first column is the replay of a kernel on one element, in place of the floor.
"""

import argparse
import importlib
import json
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from suite import WORKLOADS, Workload
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_leaves

CALLS = 10
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 8e-3, torch.float16: 1e-3}  # else 0.01


def replay_us(call: Callable) -> float:
    graph, alive = torch.cuda.CUDAGraph(), {}
    with torch.cuda.graph(graph):
        for i in range(CALLS):
            alive[i % 2] = call(i % 2)
    times = []
    time.sleep(0.5)  # sustained load lowers the clock, which would penalise whichever backend compiles fastest
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the queue busy, so that the timed replay starts without a gap
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / CALLS)
    return statistics.median(times)


def profile_kernels(call: Callable, wait: Callable) -> dict:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for i in range(CALLS):
            results = call(i % 2)
        wait(results)
    durations = [e.device_time for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return {"in_kernels_us": sum(durations) / CALLS, "kernels": len(durations) / CALLS}


def verify(work: Workload, results: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
    for index, (got, want) in enumerate(zip(results, expected, strict=True)):
        assert got.shape == want.shape, f"output {index} has shape {got.shape}, not {want.shape}"
        error = (got.float() - want.float()).norm() / want.float().norm()
        assert error <= (work.tolerance or TOLERANCE.get(want.dtype, 0.01)), f"output {index} is off by {error:.1e}"


def compiled(function: Callable, backend: str) -> Callable:
    if backend in ("eager", "library"):
        return function
    if backend == "tuned":
        return torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)
    if backend == "weft":
        importlib.import_module("weft.torch")
    return torch.compile(function, backend=backend, dynamic=False, fullgraph=True)


def measure_torch(work: Workload, backend: str, sets: list[list[torch.Tensor]], expected: list[torch.Tensor]) -> dict:
    torch.compiler.reset()
    function = compiled(work.library if backend == "library" and work.library else work.function, backend)
    began = time.perf_counter()
    results = tree_leaves(function(*sets[0]))
    torch.cuda.synchronize()
    first_call = time.perf_counter() - began
    verify(work, results, expected)

    def call(i: int) -> Any:
        return function(*sets[i])

    profiled = profile_kernels(call, lambda _: torch.cuda.synchronize())
    return {"us": replay_us(call), "first_call_s": first_call} | profiled


def measure_xla(work: Workload, sets: list[list[torch.Tensor]], expected: list[torch.Tensor]) -> dict:
    from xla_peer import jax, to_jax, to_torch, translate

    function = translate(work.function, sets[0], expected)
    arrays = [[to_jax(t) for t in inputs] for inputs in sets]
    began = time.perf_counter()
    results = jax.block_until_ready(function(*arrays[0]))
    first_call = time.perf_counter() - began
    verify(work, [to_torch(r, e) for r, e in zip(results, expected)], expected)
    profiled = profile_kernels(lambda i: function(*arrays[i]), jax.block_until_ready)
    return {"us": profiled["in_kernels_us"], "first_call_s": first_call} | profiled


def copy_bytes_per_us() -> float:
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    copies = (lambda _: target.copy_(source), lambda _: torch.neg(source, out=target))
    return 2 * source.nbytes / min(map(replay_us, copies))


def flops_per_us() -> float:
    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    a @ b.T  # cuBLAS cannot start inside a capture
    return 2 * 8192**3 / replay_us(lambda _: a @ b.T)


def measure(work: Workload, backends: list[str], bandwidth: float, rate: float) -> dict:
    sets = [[spec.make("cuda") for spec in work.inputs] for _ in range(2)]
    expected = tree_leaves(work.function(*sets[0]))
    row = {"name": work.name, "family": work.family}
    row["floor_us"] = max(sum(t.nbytes for t in sets[0] + expected) / bandwidth, work.flops / rate)
    for backend in backends:
        try:
            is_xla = backend == "xla"
            row[backend] = measure_xla(work, sets, expected) if is_xla else measure_torch(work, backend, sets, expected)
        except Exception as error:
            row[backend] = {"error": f"{type(error).__name__}: {error}"[:300]}
    if work.family == "small":
        element = torch.ones(1, device="cuda")
        row["floor_us"] = replay_us(lambda _: element.neg_())
    torch.cuda.empty_cache()
    return row


def cell(result: dict, key: str = "us") -> str:
    return f"{result[key]:9.1f} ({result['kernels']:2.0f})" if "us" in result else f"{'FAILED':>14}"


def summarise(rows: list[dict], backends: list[str]) -> None:
    for backend in backends:
        done = [r for r in rows if "us" in r[backend]]
        large = [r["floor_us"] / r[backend]["us"] for r in done if r["family"] != "small"]
        if large:
            first_call = statistics.median(r[backend]["first_call_s"] for r in done)
            print(
                f"{backend}: {len(done)}/{len(rows)} correct, geomean {statistics.geometric_mean(large):.1%}"
                f" of the floor's speed, median first call {first_call:.2f} s"
            )
        for row in rows:
            if "error" in row[backend]:
                print(f"{backend} {row['name']}: {row[backend]['error']}")
    for peer in [b for b in backends if b != "weft" and "weft" in backends]:
        ratios = [r[peer]["us"] / r["weft"]["us"] for r in rows if "us" in r[peer] and "us" in r["weft"]]
        if ratios:
            print(f"weft over {peer}: geomean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backends", default="inductor,xla,weft", help="of eager, library, inductor, tuned, xla, weft")
    parser.add_argument("--only", default="", help="regular expression over family/name")
    parser.add_argument("--suite", default="workloads", help="modules that declare the workloads")
    parser.add_argument("--json", help="file for the full results")
    options = parser.parse_args()
    for module in options.suite.split(","):
        importlib.import_module(module)
    backends, bandwidth, rows = options.backends.split(","), copy_bytes_per_us(), []
    rate = flops_per_us() if any(work.flops for work in WORKLOADS) else 1
    print(f"{torch.cuda.get_device_name()}, copy {bandwidth / 1e3:.0f} GB/s; microseconds (kernels)")
    print(f"{'':24}{'floor':>8}" + "".join(f"{b:>14}" for b in backends))
    for work in WORKLOADS:
        if re.search(options.only, f"{work.family}/{work.name}"):
            rows.append(row := measure(work, backends, bandwidth, rate))
            print(f"{work.name:24}{row['floor_us']:8.1f}" + "".join(cell(row[b]) for b in backends), flush=True)
            if work.family == "small":
                print(f"{'  in kernels':32}" + "".join(cell(row[b], "in_kernels_us") for b in backends))
            if options.json:
                with open(options.json, "w") as file:
                    json.dump(rows, file, indent=1)
    summarise(rows, backends)
    return int(any("error" in row[b] for row in rows for b in backends))


if __name__ == "__main__":
    raise SystemExit(main())
