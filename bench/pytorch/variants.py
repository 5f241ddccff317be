"""More programs, types and sizes in the families of workloads.py: `compare.py --suite variants`."""

import torch
import torch.nn.functional as F
from suite import BF16, F32, tensor, workload
from torch import Tensor

F16, FP8 = torch.float16, torch.float8_e4m3fn
NHWC = (0, 2, 3, 1)
Tensors = tuple[Tensor, ...]


def rms(x: Tensor, weight: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight.float()


def standardize(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    var, mean = torch.var_mean(x.float(), axes, correction=0, keepdim=True)
    return (x.float() - mean) * torch.rsqrt(var + 1e-5)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, -1)
    return (x.float() * cos + torch.cat([-high, low], -1) * sin).to(x.dtype)


# Pointwise


@workload("pointwise", tensor(20000, 5120, dtype=F16), tensor(5120, dtype=F16))
def bias_gelu_tanh(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x.float() + bias.float(), approximate="tanh").to(x.dtype)


@workload("pointwise", *[tensor(16384, 4096)] * 2)
def gelu_bwd(grad: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.gelu_backward(grad.float(), x.float()).to(BF16)


@workload("pointwise", tensor(100_000_007))
def mish(x: Tensor) -> Tensor:
    return F.mish(x.float()).to(BF16)


@workload("pointwise", tensor(30_000_001, dtype=F32), tensor(30_000_001), tensor(30_000_001, dtype=F32))
def lion(p: Tensor, g: Tensor, m: Tensor) -> Tensors:
    p = p * 0.999 - 1e-4 * torch.sign(0.9 * m + 0.1 * g.float())
    return p, p.to(BF16), 0.99 * m + 0.01 * g.float()


@workload("pointwise", tensor(16, 4096, 1152), tensor(16, 4096, 1152), *[tensor(16, 1, 1152)] * 2)
def modulate(x: Tensor, y: Tensor, gate: Tensor, shift: Tensor) -> Tensor:
    return (x.float() + gate.float() * y.float() + shift.float()).to(BF16)


@workload("pointwise", tensor(256, 1001, 197, dtype=F16), tensor(1001, 1, dtype=F32), tensor(197, dtype=F16))
def odd_scale(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return torch.sigmoid(x.float() * scale + bias.float()).to(F16)


@workload("pointwise", tensor(28672, 4096, dtype=torch.int8, below=127), tensor(28672, 32, 1, dtype=F32))
def dequantize(q: Tensor, scale: Tensor) -> Tensor:
    return (q.unflatten(1, (32, 128)).float() * scale).to(BF16).flatten(1)


@workload("pointwise", tensor(16384, 8192))
def softcap(x: Tensor) -> Tensor:
    return (torch.tanh(x.float() / 30) * 30).to(BF16)


# Reductions


@workload("reduction", tensor(1 << 21, 64, dtype=F16))
def amax_short(x: Tensor) -> Tensor:
    return x.abs().amax(1)


@workload("reduction", tensor(48, 3_000_017))
def mean_few_rows(x: Tensor) -> Tensor:
    return x.float().mean(1)


@workload("reduction", tensor(1_000_003, 96, dtype=F32))
def sum_tall(x: Tensor) -> Tensor:
    return x.sum(0)


@workload("reduction", tensor(1500, 100_003, dtype=F16))
def sum_wide(x: Tensor) -> Tensor:
    return x.float().sum(0)


@workload("reduction", tensor(8192, 8, 2048), tensor(8192, 8, 1, dtype=F32))
def combine_experts(x: Tensor, weight: Tensor) -> Tensor:
    return (x.float() * weight).sum(1).to(BF16)


@workload("reduction", tensor(256, 512, 28, 28))
def channel_moments(x: Tensor) -> Tensors:
    return torch.var_mean(x.float(), (0, 2, 3))


@workload("reduction", tensor(1024, 2048, 7, 7), name="pool_nchw")
@workload("reduction", tensor(512, 1280, 14, 14, order=NHWC))
def pool_nhwc(x: Tensor) -> Tensor:
    return x.float().mean((2, 3)).to(BF16)


@workload("reduction", *[tensor(40_000_000, dtype=F32)] * 2)
def squared_error(x: Tensor, y: Tensor) -> Tensor:
    return ((x - y) ** 2).mean()


@workload("reduction", tensor(1024, 151936))
def argmax_logits(x: Tensor) -> Tensors:
    return tuple(x.max(-1))


@workload("reduction", tensor(4096, 32000))
def logsumexp(x: Tensor) -> Tensor:
    return torch.logsumexp(x.float(), -1)


@workload("reduction", *[tensor(25216, 3072, dtype=F16)] * 2)
def gelu_bwd_bias_grad(grad: Tensor, x: Tensor) -> Tensors:
    dx = torch.ops.aten.gelu_backward(grad.float(), x.float(), approximate="tanh")
    return dx.to(F16), dx.sum(0)


@workload("reduction", *[tensor(8, 32, 2048, 128)] * 2)
def attention_delta(out: Tensor, grad: Tensor) -> Tensor:
    return (out.float() * grad.float()).sum(-1)


@workload("reduction", tensor(8192, 12288, dtype=F32))
def row_and_column_sums(x: Tensor) -> Tensors:
    return (x * x).mean(0), (x * x).mean(1)


@workload("reduction", tensor(16384, 4096, dtype=F32))
def cumsum(x: Tensor) -> Tensor:
    return x.cumsum(1)


# Normalisations


@workload("norm", tensor(1 << 20, 128), tensor(128), name="rmsnorm_128")
@workload("norm", tensor(6000, 18432, dtype=F16), tensor(18432, dtype=F16), name="rmsnorm_18432")
@workload("norm", tensor(24000, 2880, dtype=F32), tensor(2880, dtype=F32))
def rmsnorm_2880(x: Tensor, weight: Tensor) -> Tensor:
    return rms(x, weight).to(x.dtype)


@workload("norm", *[tensor(100864, 384, dtype=F32)] * 2, *[tensor(384, dtype=F32)] * 2, name="add_layernorm_384")
@workload("norm", *[tensor(16384, 5120, dtype=F16)] * 2, *[tensor(5120, dtype=F16)] * 2)
def add_layernorm_5120(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensors:
    total = x + residual
    return F.layer_norm(total, weight.shape, weight, bias), total


@workload("norm", tensor(16, 4096, 1536), *[tensor(16, 1, 1536)] * 2)
def adaptive_layernorm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (standardize(x, (2,)) * (1 + scale.float()) + shift.float()).to(BF16)


@workload("norm", tensor(20000, 7168), tensor(7168))
def rmsnorm_quantize(x: Tensor, weight: Tensor) -> Tensors:
    y = rms(x, weight)
    scale = y.abs().amax(-1, keepdim=True) / 448
    return (y / scale).to(FP8), scale


@workload("norm", tensor(20000, 56, 128))
def quantize_groups(x: Tensor) -> Tensors:
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return (x.float() / scale).to(FP8), scale


@workload("norm", tensor(256, 12, 197, 197), name="softmax_197")
@workload("norm", tensor(1 << 20, 64, dtype=F32), name="softmax_64")
@workload("norm", tensor(2048, 50257, dtype=F16), name="softmax_50257")
@workload("norm", tensor(256, 262144, dtype=F32))
def softmax_262144(x: Tensor) -> Tensor:
    return torch.softmax(x.float(), -1).to(x.dtype)


@workload("norm", tensor(64, 1000, 1024, dtype=F32))
def softmax_middle(x: Tensor) -> Tensor:
    return torch.softmax(x, 1)


@workload("norm", tensor(2, 16, 2048, 2048, dtype=F16))
def causal_softmax(scores: Tensor) -> Tensor:
    position = torch.arange(2048, device=scores.device)
    return torch.softmax((scores.float() * 0.09).masked_fill(position > position[:, None], -torch.inf), -1).to(F16)


@workload("norm", tensor(4096, 12, 49, 49), tensor(12, 49, 49, dtype=F32))
def window_softmax(scores: Tensor, bias: Tensor) -> Tensor:
    return torch.softmax(scores.float() + bias, -1).to(BF16)


@workload("norm", *[tensor(65536, 1024)] * 2)
def softmax_bwd(grad: Tensor, y: Tensor) -> Tensor:
    product = grad.float() * y.float()
    return (product - y.float() * product.sum(-1, keepdim=True)).to(BF16)


@workload("norm", tensor(2048, 50257), tensor(2048, 1, dtype=torch.int64, below=50257), name="cross_entropy_50257")
@workload("norm", tensor(2048, 32000, dtype=F32), tensor(2048, 1, dtype=torch.int64, below=32000))
def cross_entropy_32000(logits: Tensor, target: Tensor) -> Tensors:
    logp = torch.log_softmax(logits.float(), -1)
    hit = torch.arange(logits.shape[1], device=logits.device) == target
    return -logp.gather(1, target), (logp.exp() - hit.float()).to(logits.dtype)


def layernorm_bwd(grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, rstd: Tensor) -> Tensors:
    grad, normed = grad.float(), (x.float() - mean) * rstd
    scaled = grad * weight.float()
    dx = scaled - scaled.mean(-1, keepdim=True) - normed * (scaled * normed).mean(-1, keepdim=True)
    return (dx * rstd).to(x.dtype), (grad * normed).sum(0), grad.sum(0)


for rows, length, dtype in ((100864, 768, BF16), (32768, 1024, F32), (16384, 5120, F16), (6144, 12288, BF16)):
    matrix, statistic = tensor(rows, length, dtype=dtype), tensor(rows, 1, dtype=F32, positive=True)
    inputs = matrix, matrix, tensor(length, dtype=dtype), statistic, statistic
    workload("norm", *inputs, name=f"layernorm_bwd_{length}")(layernorm_bwd)


@workload("norm", tensor(32, 320, 64, 64, dtype=F16), *[tensor(320, dtype=F16)] * 2, name="groupnorm_nchw")
@workload("norm", tensor(64, 1280, 32, 32, order=NHWC), *[tensor(1280)] * 2, name="groupnorm_1280")
@workload("norm", tensor(32, 512, 64, 64, dtype=F16, order=NHWC), *[tensor(512, dtype=F16)] * 2)
def groupnorm_512(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(x.float(), 32, weight.float(), bias.float())).to(x.dtype)


@workload("norm", tensor(64, 128, 96, 96, dtype=F32))
def instancenorm(x: Tensor) -> Tensor:
    return standardize(x, (2, 3))


@workload("norm", tensor(128, 512, 28, 28), *[tensor(512, 1, 1)] * 2)
def batchnorm_nchw(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.relu(standardize(x, (0, 2, 3)) * weight.float() + bias.float()).to(BF16)


@workload("norm", tensor(128, 192, 56, 56), *[tensor(192, 1, 1)] * 2)
def channel_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (standardize(x, (1,)) * weight.float() + bias.float()).to(BF16)


@workload("norm", tensor(128, 512, dtype=torch.int64, below=65536), tensor(65536, 1024), tensor(512, 1024))
def embedding_layernorm(tokens: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    return standardize(F.embedding(tokens, table).float() + positions.float(), (2,)).to(BF16)


# Slice, pad and concatenate


@workload("resize", tensor(8192, 22016, dtype=F16))
def geglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return (F.gelu(gate) * up).to(F16)


@workload("resize", tensor(32768, 5760))
def swiglu_interleaved(x: Tensor) -> Tensor:
    gate, up = x[:, ::2].float().clamp(max=7), x[:, 1::2].float().clamp(-7, 7)
    return (gate * torch.sigmoid(1.702 * gate) * (up + 1)).to(BF16)


@workload("resize", tensor(8, 4096, 32, 80, dtype=F16), *[tensor(4096, 1, 32, dtype=F32)] * 2)
def partial_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.cat([rotate(x[..., :32], cos, sin), x[..., 32:]], -1)


@workload("resize", tensor(8, 24, 4096, 96), *[tensor(4096, 96)] * 2)
def rope_bwd(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = (grad.float() * sin.float()).chunk(2, -1)
    return (grad.float() * cos.float() + torch.cat([high, -low], -1)).to(BF16)


@workload("resize", tensor(16384, 32, 128), tensor(16384, 1, 64))
def join_keys(own: Tensor, shared: Tensor) -> Tensor:
    return torch.cat([own, shared.expand(-1, 32, -1)], -1)


@workload("resize", tensor(32768, 1001), tensor(32768, 2047))
def cat_odd(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a + 1, b * 2], -1)


@workload("resize", tensor(32, 320, 64, 64, order=NHWC), tensor(32, 640, 64, 64, order=NHWC))
def cat_channels(skip: Tensor, x: Tensor) -> Tensor:
    return F.silu(torch.cat([skip, x], 1))


@workload("resize", tensor(64, 128, 112, 112))
def pad_image(x: Tensor) -> Tensor:
    return F.pad(torch.relu(x), (1, 1, 1, 1))


@workload("resize", tensor(16, 4096, 2048), tensor(2048))
def token_shift(x: Tensor, mix: Tensor) -> Tensor:
    return torch.lerp(x.float(), F.pad(x, (0, 0, 1, -1)).float(), mix.float()).to(BF16)


@workload("resize", tensor(8, 4096, 4096), tensor(4096, 4, 1))
def conv_along_rows(x: Tensor, taps: Tensor) -> Tensor:
    padded = F.pad(x.float(), (3, 0))
    first, *others = (padded[..., i : i + 4096] * taps[:, i].float() for i in range(4))
    return F.silu(sum(others, first)).to(BF16)


@workload("resize", tensor(8194, 8194, dtype=F32))
def stencil(x: Tensor) -> Tensor:
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


@workload("resize", tensor(256, 56, 56, 128))
def shift_windows(x: Tensor) -> Tensor:
    return x.roll((-3, -3), (1, 2)).reshape(256, 8, 7, 8, 7, 128).transpose(2, 3).contiguous()


# Layout


@workload("layout", tensor(10000, 7000, dtype=F32), name="transpose_f32")
@workload("layout", tensor(512, 197, 1001), name="transpose_odd")
@workload("layout", tensor(512, 4096, 64, dtype=F16))
def transpose_keys(x: Tensor) -> Tensor:
    return x.transpose(-1, -2).contiguous()


@workload("layout", tensor(16384, 8192), tensor(dtype=F32, positive=True))
def cast_and_transpose(x: Tensor, scale: Tensor) -> Tensors:
    y = (x.float() * scale).to(FP8)
    return y, y.t().contiguous()


@workload("layout", tensor(16, 32, 2048, 96))
def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous()


@workload("layout", tensor(256, 256, 28, 28, order=NHWC), tensor(256, 256, 28, 28, dtype=F32))
def nhwc_to_nchw(x: Tensor, y: Tensor) -> Tensor:
    return (y + x).contiguous()


@workload("layout", tensor(512, 224, 224, 3, dtype=torch.uint8, below=255), *[tensor(3, 1, 1, dtype=F32)] * 2)
def normalize_images(x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    return ((x.permute(0, 3, 1, 2).float() - mean) * scale).contiguous()


@workload("layout", tensor(768, 3, 224, 224))
def patchify(x: Tensor) -> Tensor:
    return x.reshape(768, 3, 14, 16, 14, 16).permute(0, 2, 4, 3, 5, 1).contiguous()


@workload("layout", tensor(32, 256, 128, 128, dtype=F16))
def pixel_shuffle(x: Tensor) -> Tensor:
    return F.pixel_shuffle(x, 2)


@workload("layout", tensor(32, 320, 64, 64))
def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0)


# Reductions over conflicting layouts


@workload("layout", tensor(16, 96, 224, 224), *[tensor(96)] * 2)
def layernorm_to_nhwc(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (standardize(x.permute(0, 2, 3, 1), (-1,)) * weight + bias).to(BF16).contiguous()


@workload("layout", tensor(64, 3136, 384), *[tensor(384)] * 2)
def layernorm_to_nchw(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (standardize(x, (-1,)) * weight + bias).to(BF16).transpose(1, 2).contiguous()


@workload("layout", tensor(64, 768, 1024), tensor(1024, 768), *[tensor(768)] * 2)
def patch_layernorm(x: Tensor, position: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (standardize(x.float().transpose(1, 2) + position, (-1,)) * weight + bias).to(BF16).contiguous()


@workload("layout", tensor(16384, 4096))
def transpose_bias_grad(x: Tensor) -> Tensors:
    return x.t().contiguous(), x.float().sum(0)


@workload("layout", tensor(16384, 4096), tensor(1, dtype=F32, positive=True))
def cast_transpose_amax(x: Tensor, scale: Tensor) -> Tensors:
    y = (x.float() * scale).clamp(-448, 448).to(FP8)
    return y, y.t().contiguous(), x.float().abs().amax()


@workload("layout", tensor(16384, 4096))
def quantize_columns(x: Tensor) -> Tensors:
    groups = x.float().reshape(128, 128, 4096)
    scale = groups.abs().amax(1, keepdim=True) / 448
    return (groups / scale).to(FP8).reshape(x.shape).t().contiguous(), scale


@workload("layout", tensor(8, 8, 1024, 1024), tensor(8, 1024, 1024, 8))
def pair_bias_softmax(scores: Tensor, bias: Tensor) -> Tensor:
    return torch.softmax(scores.float() + bias.permute(0, 3, 1, 2), -1).to(BF16)


# Decoding


@workload("small", tensor(16, 5120, dtype=F16), *[tensor(5120, dtype=F16)] * 2)
def decode_layernorm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


@workload("small", tensor(8, 151936))
def decode_argmax(x: Tensor) -> Tensor:
    return x.argmax(-1)
