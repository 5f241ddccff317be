#!/usr/bin/env python3
"""Checks and times one decode step of whole language models, written in plain ops, on one GPU.

    python3 llm.py --backends inductor,tuned,weft --only 1b --json results.json

A step takes one token for each sequence, writes its keys and values into a static cache, and gives
the logits. The cache has room for 4,096 tokens and holds about 1,024. The floor is the weights and
the cache's used part, read once at copy bandwidth. One layer is compiled and called for each layer's
weights, and the step is timed as a CUDA graph replay. The peers get scaled_dot_product_attention, or
the plain form with `--plain`. `tuned` is Inductor with coordinate descent, which turns a matrix-vector
product into its own kernel. Logits may be off from float32 by three times what eager is.
"""

import argparse
import importlib
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from compare import copy_bytes_per_us, replay_us
from torch import Tensor

BF16, ROOM, USED = torch.bfloat16, 4096, 1024
Weight = Tensor | tuple[Tensor, Tensor]  # a matrix, or nibbles and a scale for each 128


def matrix(rows: int, columns: int, four_bit: bool = False) -> Weight:
    if not four_bit:
        return (torch.randn(rows, columns) * columns**-0.5).to(BF16)
    scales = torch.randn(rows, columns // 128) * columns**-0.5 / 4.6
    return torch.randint(256, (rows, columns // 2), dtype=torch.uint8), scales.to(BF16)


def gain(*shape: int) -> Tensor:
    return (1 + 0.1 * torch.randn(shape)).to(BF16)


def linear(x: Tensor, w: Weight) -> Tensor:
    if isinstance(w, tuple):
        nibbles = torch.stack([w[0] & 15, w[0] >> 4], -1).flatten(-2).unflatten(-1, (-1, 128))
        w = ((nibbles.to(BF16) - 8) * w[1].unsqueeze(-1)).flatten(-2)
    return x @ w.to(x.dtype).T


def rms(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    (cos, sin), (low, high) = turns[:, None].chunk(2, -1), x.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, position: Tensor, library: bool) -> Tensor:
    """Writes k and v at each sequence's position, and attends up to there. q is [batch, heads, width]."""
    batch = torch.arange(q.shape[0], device=q.device)
    keys[batch, :, position], values[batch, :, position] = k, v
    visible = (torch.arange(keys.shape[2], device=q.device) <= position[:, None])[:, None, None]
    q = q.unflatten(1, (keys.shape[1], -1))
    if library:
        return F.scaled_dot_product_attention(q, keys, values, visible).flatten(1)
    scores = (q @ keys.mT).float() * q.shape[-1] ** -0.5
    return (torch.softmax(scores.masked_fill(~visible, -torch.inf), -1).to(q.dtype) @ values).flatten(1)


def llama_weights(m: "Model") -> dict[str, Weight]:
    shapes = {"qkv": ((m.heads + 2 * m.groups) * m.head, m.width), "out": (m.width, m.heads * m.head)}
    shapes |= {"gate": (m.inner, m.width), "up": (m.inner, m.width), "down": (m.width, m.inner)}
    return {k: matrix(*s, m.four_bit) for k, s in shapes.items()} | {"first": gain(m.width), "second": gain(m.width)}


def llama_layer(
    x: Tensor, w: dict, keys: Tensor, values: Tensor, position: Tensor, turns: Tensor, library: bool
) -> Tensor:
    groups, head = keys.shape[1], keys.shape[3]
    qkv = linear(rms(x, w["first"]), w["qkv"]).unflatten(1, (-1, head))
    q, k, v = qkv[:, : -2 * groups], qkv[:, -2 * groups : -groups], qkv[:, -groups:]
    turns = turns[position]
    x = x + linear(attend(rotate(q, turns), rotate(k, turns), v, keys, values, position, library), w["out"])
    normed = rms(x, w["second"])
    return x + linear(F.silu(linear(normed, w["gate"])) * linear(normed, w["up"]), w["down"])


@dataclass(frozen=True)
class Model:
    layers: int
    width: int
    inner: int
    heads: int
    groups: int
    head: int
    vocabulary: int = 128256
    batch: int = 1
    four_bit: bool = False


MODELS = {
    "llama_1b": Model(16, 2048, 8192, 32, 8, 64),
    "llama_8b": Model(32, 4096, 14336, 32, 8, 128),
    "llama_8b_batch_16": Model(32, 4096, 14336, 32, 8, 128, batch=16),
    "llama_8b_four_bit": Model(32, 4096, 14336, 32, 8, 128, four_bit=True),
}


def compiled(function: Callable, backend: str) -> Callable:
    if backend == "eager":
        return function
    if backend == "weft":
        importlib.import_module("weft.torch")
    options = {"coordinate_descent_tuning": True} if backend == "tuned" else None
    return torch.compile(function, backend=backend.replace("tuned", "inductor"), options=options, dynamic=False)


def measure(m: Model, backends: list[str], plain: bool, bandwidth: float) -> dict:
    with torch.device("cuda"):
        weights = [llama_weights(m) for _ in range(m.layers)]
        caches = [[torch.randn(m.batch, m.groups, ROOM, m.head, dtype=BF16) for _ in "kv"] for _ in weights]
        table, last = matrix(m.vocabulary, m.width), gain(m.width)
        angles = torch.arange(ROOM)[:, None] * 5e5 ** -torch.linspace(0, 1, m.head // 2)
        turns, position = torch.cat([angles.cos(), angles.sin()], -1), USED - torch.arange(m.batch)
        x = torch.randn(m.batch, m.width, dtype=BF16)

    def stepper(backend: str, dtype: torch.dtype = BF16) -> Callable:
        torch.compiler.reset()
        layer, head = compiled(llama_layer, backend), compiled(lambda x: linear(rms(x, last), table), backend)

        def step(_: int = 0) -> Tensor:
            y = x.to(dtype)
            for w, (keys, values) in zip(weights, caches):
                y = layer(y, w, keys.to(dtype), values.to(dtype), position, turns, backend != "weft" and not plain)
            return head(y)

        return step

    def error(step: Callable) -> float:
        for cache in (c for pair in caches for c in pair):
            cache[torch.arange(m.batch), :, position] = 9  # so that a lost write shows
        return ((step().float() - exact).norm() / exact.norm()).item()

    exact = stepper("eager", torch.float32)()
    noise = error(stepper("eager"))
    moved = sum(t.nbytes for t in torch.utils._pytree.tree_leaves(weights)) + table.nbytes
    row = {"floor_us": (moved + sum(c.nbytes for pair in caches for c in pair) * USED / ROOM) / bandwidth}
    for backend in backends:
        try:
            step, began = stepper(backend), time.perf_counter()
            off, first_call = error(step), time.perf_counter() - began
            assert off <= 3 * noise, f"the logits are off by {off:.1e}, and eager's by {noise:.1e}"
            row[backend] = {"us": replay_us(step), "first_call_s": first_call}
        except Exception as failure:
            row[backend] = {"error": f"{type(failure).__name__}: {failure}"[:300]}
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backends", default="inductor,tuned,weft", help="of eager, inductor, tuned, weft")
    parser.add_argument("--only", default="", help="regular expression over the models' names")
    parser.add_argument("--plain", action="store_true", help="give the peers plain attention too")
    parser.add_argument("--json", help="file for the full results")
    options = parser.parse_args()
    backends, bandwidth, rows = options.backends.split(","), copy_bytes_per_us(), []
    print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e3:.0f} GB/s; us a step (share of the floor's speed)")
    for name in [name for name in MODELS if re.search(options.only, name)]:
        with torch.no_grad():
            rows.append(row := {"name": name} | measure(MODELS[name], backends, options.plain, bandwidth))
        cells = [row[b].get("error") or f"{row[b]['us']:.0f} ({row['floor_us'] / row[b]['us']:.0%})" for b in backends]
        print(f"{name:20} floor {row['floor_us']:.0f}", *(f"{b} {c}" for b, c in zip(backends, cells)), sep=", ")
        torch.cuda.empty_cache()
        if options.json:
            with open(options.json, "w") as file:
                json.dump(rows, file, indent=1)
    return int(any("error" in row[b] for row in rows for b in backends))


if __name__ == "__main__":
    raise SystemExit(main())
