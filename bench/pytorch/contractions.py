"""Matmuls with their neighbours, attention and selection, in plain ops: `compare.py --suite contractions`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from suite import BF16, F32, Input, tensor, workload
from torch import Tensor


def rms(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], gain.float(), 1e-6)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-high, low], -1) * sin).to(BF16)


def weight(rows: int, columns: int) -> Input:
    return tensor(rows, columns, scale=columns**-0.5)


def four_bit(rows: int, columns: int) -> tuple[Input, Input]:
    """Two values a byte, low nibble first, and a scale for each 128 columns."""
    return tensor(rows, columns // 2, dtype=torch.uint8, below=256), tensor(rows, columns // 128, scale=0.003)


def dequantize(packed: Tensor, scales: Tensor) -> Tensor:
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).unflatten(-1, (-1, 128))
    return ((nibbles.to(BF16) - 8) * scales.unsqueeze(-1)).flatten(-2)


def attend(q: Tensor, k: Tensor, v: Tensor, change: Callable = lambda scores: scores) -> Tensor:
    """Each head of k and v serves a group of q's heads."""
    q = q.unflatten(1, (k.shape[1], -1))
    scores = (q @ k.unsqueeze(2).mT).float() * q.shape[-1] ** -0.5
    return (torch.softmax(change(scores), -1).to(v.dtype) @ v.unsqueeze(2)).flatten(1, 2)


def distance(scores: Tensor) -> Tensor:
    rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
    return rows[:, None] - columns


# Bound by the tensor cores


@workload("matmul", tensor(8192, 4096), weight(4096, 4096), flops=2 * 8192 * 4096 * 4096)
@workload("matmul", tensor(512, 4096), weight(6144, 4096), flops=2 * 512 * 4096 * 6144, name="linear_512")
def linear(x: Tensor, w: Tensor) -> Tensor:
    return x @ w.T


@workload("matmul", tensor(37824, 768), weight(3072, 768), tensor(3072), flops=2 * 37824 * 768 * 3072)
def linear_bias_gelu(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, w, bias))


@workload("matmul", tensor(8192, 8192), weight(2048, 8192), tensor(8192, 2048), flops=2 * 8192 * 8192 * 2048)
def linear_residual(x: Tensor, w: Tensor, residual: Tensor) -> Tensor:
    return residual + x @ w.T


@workload("matmul", tensor(8192, 2048), *[weight(8192, 2048)] * 2, flops=4 * 8192 * 2048 * 8192)
def gated_linear(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(x @ gate.T) * (x @ up.T)


@workload("matmul", tensor(37824, 768), weight(768, 3072), tensor(37824, 3072), flops=2 * 37824 * 768 * 3072)
def input_grad_gelu_bwd(grad: Tensor, w: Tensor, before: Tensor) -> tuple[Tensor, ...]:
    dx = torch.ops.aten.gelu_backward(grad @ w, before)
    return dx, dx.sum(0)


@workload("matmul", tensor(37824, 3072), tensor(37824, 768), flops=2 * 37824 * 768 * 3072, tolerance=8e-3)
def weight_grad(grad: Tensor, x: Tensor) -> Tensor:
    return (grad.T @ x).float()


@workload(
    "matmul",
    tensor(4, 2048, 2048),
    weight(4096, 2048),
    *[tensor(2048, 1, 128, dtype=F32)] * 2,
    flops=2 * 8192 * 2048 * 4096,
)
def linear_rope_heads(x: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate((x @ w.T).unflatten(-1, (32, 128)), cos, sin).transpose(1, 2).contiguous()


@workload("matmul", tensor(8192, 768), weight(50257, 768), flops=2 * 8192 * 768 * 50257)
def linear_logsumexp(x: Tensor, w: Tensor) -> Tensor:
    return (x @ w.T).float().logsumexp(-1)


# Bound by the weights' bytes


@workload("skinny", tensor(1, 8192), tensor(8192), weight(10240, 8192))
def norm_linear_1(x: Tensor, gain: Tensor, w: Tensor) -> Tensor:
    return rms(x, gain).to(BF16) @ w.T


@workload("skinny", tensor(1, 4096), tensor(4096), *[weight(14336, 4096)] * 2, name="norm_gated_1")
@workload("skinny", tensor(16, 4096), tensor(4096), *[weight(14336, 4096)] * 2)
def norm_gated_16(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    x = rms(x, gain).to(BF16)
    return F.silu(x @ gate.T) * (x @ up.T)


@workload("skinny", tensor(4, 14336), weight(4096, 14336), tensor(4, 4096), name="linear_residual_4")
@workload("skinny", tensor(64, 14336), weight(4096, 14336), tensor(64, 4096))
def linear_residual_64(x: Tensor, w: Tensor, residual: Tensor) -> Tensor:
    return residual + x @ w.T


@workload("skinny", tensor(1, 8192), *four_bit(28672, 8192), name="four_bit_1")
@workload("skinny", tensor(16, 8192), *four_bit(28672, 8192))
def four_bit_16(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    return x @ dequantize(packed, scales).T


@workload("skinny", tensor(8, 8192), tensor(14336, 8192, dtype=torch.float8_e4m3fn), tensor(14336, scale=0.01))
def fp8_weights_8(x: Tensor, w: Tensor, scales: Tensor) -> Tensor:
    return (x @ w.to(BF16).T) * scales


# Attention. The flops count only the scores that the mask keeps.


def sdpa(**options: Any) -> Callable:
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def flex_softcap_window() -> Callable:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    state = {}

    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not state:
            state["mask"] = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 1024), None, None, 4096, 4096)
            state["flex"] = torch.compile(flex_attention)
        return state["flex"](q, k, v, lambda s, *_: torch.tanh(s / 50) * 50, state["mask"], enable_gqa=True)

    return call


PREFILL = tensor(2, 32, 4096, 128), *[tensor(2, 8, 4096, 128)] * 2
ATTENTION = {"tolerance": 2e-2}


@workload("attention", *PREFILL, flops=2 * 64 * 4096 * 4096 * 128, library=sdpa(is_causal=True), **ATTENTION)
def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q, k, v, lambda s: s.masked_fill(distance(s) < 0, -torch.inf))


@workload("attention", *PREFILL, flops=4 * 64 * 3584 * 1024 * 128, library=flex_softcap_window(), **ATTENTION)
def softcap_window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    def change(s: Tensor) -> Tensor:
        return (torch.tanh(s / 50) * 50).masked_fill((distance(s) < 0) | (distance(s) >= 1024), -torch.inf)

    return attend(q, k, v, change)


@workload("attention", *[tensor(192, 12, 197, 64)] * 3, flops=4 * 2304 * 197 * 197 * 64, library=sdpa(), **ATTENTION)
def patches(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q, k, v)


@workload("attention", tensor(32, 32, 1, 128), *[tensor(32, 8, 2048, 128)] * 2, library=sdpa(), **ATTENTION)
@workload(
    "attention", tensor(1, 32, 1, 128), *[tensor(1, 8, 32768, 128)] * 2, library=sdpa(), name="decode_long", **ATTENTION
)
def decode_batch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q, k, v)


# Selection. Only values are returned where a tie would leave the indices open.


@workload("select", tensor(256, 128256, dtype=F32))
def top_50(logits: Tensor) -> Tensor:
    return logits.topk(50).values


@workload("select", tensor(131072, 256, dtype=F32))
def route_top_8(logits: Tensor) -> tuple[Tensor, ...]:
    gates, experts = logits.topk(8)
    return gates.softmax(-1), experts


@workload("select", tensor(16384, 1024, dtype=F32))
def sort_rows(x: Tensor) -> tuple[Tensor, ...]:
    return x.sort(dim=-1, descending=True, stable=True)
