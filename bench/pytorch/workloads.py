"""The benchmark suite: the memory-bound parts of transformer, diffusion and vision models."""

import torch
import torch.nn.functional as F
from suite import BF16, F32, tensor, workload
from torch import Tensor

NHWC = (0, 2, 3, 1)


def rms(x: Tensor, weight: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight.float()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-high, low], -1) * sin).to(BF16)


# Pointwise


@workload("pointwise", tensor(16384, 8192), tensor(8192))
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x.float() + bias.float()).to(BF16)


@workload("pointwise", *[tensor(1 << 25, dtype=F32)] * 3, tensor(1 << 25, dtype=F32, positive=True))
def adamw(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p * 0.9999 - 1e-3 * m / (v.sqrt() + 1e-8), m, v


@workload("pointwise", tensor(8191, 12289), tensor(12289), tensor(8191, 1))
def odd_broadcast(x: Tensor, row: Tensor, column: Tensor) -> Tensor:
    return torch.relu(x.float() * row.float() + column.float()).to(BF16)


# Reductions


@workload("reduction", tensor(16384, 8192, dtype=F32))
def sum_inner(x: Tensor) -> Tensor:
    return x.sum(1)


@workload("reduction", tensor(65536, 4096))
def sum_outer(x: Tensor) -> Tensor:
    return x.float().sum(0)


@workload("reduction", tensor(256, 1024, 512, dtype=F32))
def sum_middle(x: Tensor) -> Tensor:
    return x.sum(1)


@workload("reduction", tensor(1 << 27))
def global_norm(x: Tensor) -> Tensor:
    return (x.float() * x.float()).sum().sqrt()


@workload("reduction", tensor(2048, 50257, dtype=F32))
def argmax_vocab(x: Tensor) -> Tensor:
    return x.argmax(-1)


@workload("reduction", tensor(16384, 4096), tensor(16384, 4096))
def relu_bwd_bias_grad(grad: Tensor, x: Tensor) -> tuple[Tensor, ...]:
    dx = torch.where(x > 0, grad.float(), 0.0)
    return dx.to(BF16), dx.sum(0)


# Normalisations


@workload("norm", tensor(32768, 4096), tensor(4096))
def rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    return rms(x, weight).to(BF16)


@workload("small", tensor(8, 4096), tensor(8, 4096), tensor(4096), name="decode_add_rmsnorm")
@workload("norm", tensor(8192, 8192), tensor(8192, 8192), tensor(8192))
def add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    total = x.float() + residual.float()
    return rms(total, weight).to(BF16), total.to(BF16)


@workload("norm", tensor(131072, 768), tensor(768), tensor(768))
def layernorm(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    var, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    rstd = torch.rsqrt(var + 1e-5)
    return ((x.float() - mean) * rstd * weight.float() + bias.float()).to(BF16), mean, rstd


@workload("small", tensor(4, 128256), name="decode_softmax")
@workload("norm", tensor(1024, 131072), name="softmax_long")
@workload("norm", tensor(32768, 4096))
def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x.float(), -1).to(BF16)


@workload("norm", tensor(32, 16, 512, 512), tensor(32, 1, 1, 512, dtype=torch.bool))
def masked_softmax(scores: Tensor, keep: Tensor) -> Tensor:
    return torch.softmax(torch.where(keep, scores.float() * 0.125, -1e9), -1).to(BF16)


@workload("norm", tensor(2048, 128256), tensor(2048, 1, dtype=torch.int64, below=128256))
def cross_entropy_grad(logits: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    logp = torch.log_softmax(logits.float(), -1)
    hit = torch.arange(logits.shape[1], device=logits.device) == target
    return -logp.gather(1, target), (logp.exp() - hit.float()).to(BF16)


@workload(
    "norm",
    *[tensor(32768, 4096)] * 2,
    tensor(4096),
    tensor(32768, 1, dtype=F32),
    tensor(32768, 1, dtype=F32, positive=True),
)
def layernorm_bwd(grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor) -> tuple[Tensor, ...]:
    grad, normed = grad.float(), (x.float() - mean) * rstd
    scaled = grad * weight.float()
    dx = scaled - scaled.mean(-1, keepdim=True) - normed * (scaled * normed).mean(-1, keepdim=True)
    return (dx * rstd).to(BF16), (grad * normed).sum(0), grad.sum(0)


@workload("norm", *[tensor(16384, 8192)] * 2, tensor(8192), tensor(16384, 1, dtype=F32, positive=True))
def rmsnorm_bwd(grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> tuple[Tensor, ...]:
    grad, normed = grad.float(), x.float() * rstd
    scaled = grad * weight.float()
    dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * rstd
    return dx.to(BF16), (grad * normed).sum(0)


@workload("norm", tensor(32, 640, 64, 64, order=NHWC), tensor(640, 1, 1), tensor(640, 1, 1))
def groupnorm_silu_nhwc(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    n, c, h, w = x.shape
    groups = x.float().reshape(n, 32, c // 32, h, w)
    var, mean = torch.var_mean(groups, (2, 3, 4), correction=0, keepdim=True)
    normed = ((groups - mean) * torch.rsqrt(var + 1e-5)).reshape(n, c, h, w)
    return F.silu(normed * weight.float() + bias.float()).to(BF16)


@workload("norm", tensor(128, 256, 56, 56, order=NHWC), tensor(256, 1, 1), tensor(256, 1, 1))
def batchnorm_relu_nhwc(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    var, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0, keepdim=True)
    normed = (x.float() - mean) * torch.rsqrt(var + 1e-5)
    return torch.relu(normed * weight.float() + bias.float()).to(BF16), mean, var


@workload("norm", tensor(32768, dtype=torch.int64, below=32768), tensor(32768, 4096), tensor(4096))
def embedding_rmsnorm(tokens: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    return rms(F.embedding(tokens, table), weight).to(BF16)


# Slice, pad and concatenate


@workload("resize", tensor(8192, 28672))
def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate) * up).to(BF16)


@workload("resize", tensor(4096, 14336), tensor(4096, 28672))
def swiglu_bwd(grad: Tensor, x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    grad, s = grad.float(), torch.sigmoid(gate)
    return torch.cat([grad * up * s * (1 + gate * (1 - s)), grad * gate * s], -1).to(BF16)


@workload("resize", tensor(4, 32, 4096, 128), tensor(4, 8, 4096, 128), *[tensor(4096, 128, dtype=F32)] * 2)
def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return rotate(q, cos, sin), rotate(k, cos, sin)


@workload("small", tensor(8, 1, 6144), *[tensor(1, 128, dtype=F32)] * 2, name="decode_qkv_rope")
@workload("resize", tensor(4, 4096, 6144), *[tensor(4096, 128, dtype=F32)] * 2)
def qkv_rope(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    heads = qkv.unflatten(-1, (48, 128)).transpose(1, 2)
    q, k, v = heads.split([32, 8, 8], 1)
    return (
        rotate(q, cos, sin).contiguous(),
        rotate(k, cos, sin).contiguous(),
        v.clone(memory_format=torch.contiguous_format),
    )


@workload("resize", tensor(4, 4096, 32, 128), tensor(128), *[tensor(4096, 1, 128, dtype=F32)] * 2)
def qk_norm_rope(q: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate(rms(q, weight), cos, sin)


@workload("resize", tensor(4, 4096, 32, 128), *[tensor(4096, 1, 64, dtype=F32)] * 2)
def rope_interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(BF16)


@workload("resize", tensor(16384, 1000), tensor(16384, 3000), tensor(16384, 2120))
def cat_three(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.cat([torch.relu(a), b * 2, torch.tanh(c)], -1)


@workload("resize", tensor(8, 4096, 4096), tensor(4, 4096))
def causal_conv_silu(x: Tensor, taps: Tensor) -> Tensor:
    length = x.shape[1]
    padded = F.pad(x.float(), (0, 0, 3, 0))
    return F.silu(sum(padded[:, i : i + length] * taps[i].float() for i in range(4))).to(BF16)


# Layout


@workload("layout", tensor(8192, 8192), tensor(8192, 8192))
def transpose_add(x: Tensor, y: Tensor) -> Tensor:
    return x + y.t()


@workload("layout", tensor(128, 192, 56, 56, dtype=F32))
def nchw_to_nhwc(x: Tensor) -> Tensor:
    return x.to(BF16).contiguous(memory_format=torch.channels_last)


@workload("layout", tensor(64, 384, 56, 56, order=NHWC), tensor(64, 384, 3136), tensor(384, 1))
def reshape_mixed_layouts(x: Tensor, y: Tensor, scale: Tensor) -> Tensor:
    return (x.flatten(2).float() * scale.float() + y.float()).to(BF16)
