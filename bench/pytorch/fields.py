"""Memory-bound programs from outside transformers and CNNs: `compare.py --suite fields`.

These have been studied while tuning the compiler. Those that have not are in left_out.py.
"""

import math

import torch
import torch.nn.functional as F
from suite import BF16, MILLION, floats, indices, tensor, workload
from torch import Tensor

# Graphs


@workload("studied", floats(MILLION, 64), indices(MILLION, below=65536))
def add_rows(messages: Tensor, targets: Tensor) -> Tensor:
    return messages.new_zeros(65536, 64).index_add(0, targets, messages)


@workload("studied", floats(65536, 64), *[indices(2 * MILLION, below=65536)] * 2)
def edge_differences(nodes: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return torch.relu(nodes[sources] - nodes[targets])


@workload("studied", floats(MILLION, 96), floats(MILLION), indices(MILLION, below=40000))
def weighted_messages(messages: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
    return messages.new_zeros(40000, 96).index_add(0, targets, messages * weights.sigmoid()[:, None])


# Geometry


@workload("studied", floats(512, 300, 4), floats(512, 400, 4))
def box_overlaps(a: Tensor, b: Tensor) -> Tensor:
    a, b = (torch.cat([x[..., :2], x[..., :2] + x[..., 2:].abs() + 1], -1) for x in (a, b))
    first, second = ((x[..., 2:] - x[..., :2]).prod(-1) for x in (a, b))
    low, high = torch.maximum(a[:, :, None, :2], b[:, None, :, :2]), torch.minimum(a[:, :, None, 2:], b[:, None, :, 2:])
    common = (high - low).clamp(min=0).prod(-1)
    return common / (first[:, :, None] + second[:, None] - common)


@workload("studied", floats(4096, 128, 4), floats(4096, 128, 4))
def quaternion_distances(a: Tensor, b: Tensor) -> Tensor:
    return 1 - (F.normalize(a, dim=-1)[:, :, None] * F.normalize(b, dim=-1)[:, None]).sum(-1).abs()


@workload("studied", *[floats(8 * MILLION, 3)] * 3)
def face_normals(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return F.normalize(torch.linalg.cross(b - a, c - a), dim=-1)


@workload("studied", floats(MILLION, 3))
def frequency_encoding(points: Tensor) -> Tensor:
    angles = (points[:, :, None] * 2 ** torch.arange(8, device=points.device)).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], -1)


@workload("studied", floats(8 * MILLION, 4), floats(8 * MILLION, 3))
def rotate_points(q: Tensor, p: Tensor) -> Tensor:
    turn = 2 * torch.linalg.cross(q[:, 1:], p)
    return p + q[:, :1] * turn + torch.linalg.cross(q[:, 1:], turn)


@workload("studied", floats(64, 1024, 3), floats(64, 1024, 3))
def point_distances(a: Tensor, b: Tensor) -> Tensor:
    return (a[:, :, None] - b[:, None]).square().sum(-1).sqrt()


# Simulation


@workload("studied", floats(384, 384, 384))
def periodic_diffusion(u: Tensor) -> Tensor:
    return u + 0.1 * (sum(u.roll(step, axis) for axis in range(3) for step in (1, -1)) - 6 * u)


@workload("studied", floats(8192, 8192), floats(8192, 8192))
def wave_step(u: Tensor, before: Tensor) -> Tensor:
    p = F.pad(u, (1, 1, 1, 1))
    return 2 * u - before + 0.2 * (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u)


@workload("studied", *[floats(32 * MILLION)] * 2)
def pendulums(angle: Tensor, speed: Tensor) -> tuple[Tensor, ...]:
    speed = speed - 0.01 * angle.sin() + 0.002 * (3 * angle).cos()
    return angle + 0.01 * speed, speed


@workload("studied", *[floats(32, 1024, 1024, positive=True)] * 2)
def reaction_diffusion(u: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    du, dv = (x.roll(1, 1) + x.roll(-1, 1) + x.roll(1, 2) + x.roll(-1, 2) - 4 * x for x in (u, v))
    made = u * v * v
    return u + 0.16 * du - made + 0.035 * (1 - u), v + 0.08 * dv + made - 0.1 * v


# Images and audio


@workload("studied", tensor(32, 128, 96, 96))
def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2, mode="bilinear")


@workload("studied", floats(64, 3, 512, 512))
def gamma_and_grey(x: Tensor) -> Tensor:
    x = x.abs() ** 2.2
    return 0.5 * x + 0.5 * (0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:])


@workload("studied", floats(256, 160000), floats(400))
def frames(audio: Tensor, window: Tensor) -> Tensor:
    pieces = audio.unfold(1, 400, 160)
    return (pieces - pieces.mean(-1, keepdim=True)) * window


@workload("studied", floats(128, 257, 1000, 2))
def log_power(spectrum: Tensor) -> Tensor:
    return (spectrum.square().sum(-1) + 1e-6).log10()


@workload("studied", tensor(32, 256, 16384), floats(256, 1, positive=True))
def snake(x: Tensor, rate: Tensor) -> Tensor:
    return (x.float() + (x.float() * rate).sin().square() / rate).to(BF16)


@workload("studied", floats(16, 64, 128, 128))
def upsample_with_corners(x: Tensor) -> Tensor:
    return F.interpolate(x, (256, 256), mode="bilinear", align_corners=True)


# Recommendation and matching


@workload("studied", floats(65536, 39, 16))
def factorisation_machine(e: Tensor) -> Tensor:
    return 0.5 * (e.sum(1).square() - e.square().sum(1)).sum(-1)


@workload("studied", floats(262144, 16, 16, positive=True))
def sinkhorn(x: Tensor) -> Tensor:
    for _ in range(3):
        x = x / x.sum(2, keepdim=True)
        x = x / x.sum(1, keepdim=True)
    return x


@workload("studied", tensor(32768, 50, 64), floats(32768, 50), indices(32768, below=50))
def pool_history(items: Tensor, scores: Tensor, last: Tensor) -> Tensor:
    seen = torch.arange(50, device=items.device) <= last[:, None]
    return (items.float() * scores.masked_fill(~seen, -math.inf).softmax(-1)[..., None]).sum(1).to(BF16)


@workload("studied", floats(49152, 32, 32))
def dual_softmax(x: Tensor) -> Tensor:
    return x.softmax(1) * x.softmax(2)


# State-space models


@workload(
    "studied", floats(256, 64, 64, 64), tensor(256, 64, 64), *[tensor(256, 64)] * 2, floats(256, 64, positive=True)
)
def state_step(state: Tensor, x: Tensor, b: Tensor, c: Tensor, step: Tensor) -> tuple[Tensor, ...]:
    state = state * (-step).exp()[..., None, None] + (step[..., None] * x)[..., None] * b[:, None, None]
    return state, (state * c[:, None, None]).sum(-1).to(BF16)


@workload("studied", floats(16384, 64, positive=True))
def decay_matrix(rate: Tensor) -> Tensor:
    total = -rate.cumsum(-1)
    return (total[:, :, None] - total[:, None]).clamp(max=0).exp().tril()


@workload("studied", *[tensor(16, 2048, 1024)] * 2)
def gated_recurrence(gate: Tensor, x: Tensor) -> Tensor:
    return ((gate.float().sigmoid() * x).cumsum(1) / torch.arange(1, 2049, device=x.device)[:, None]).to(BF16)


# Losses and gradients


@workload("studied", *[tensor(4096, 32000)] * 2)
def divergence(student: Tensor, teacher: Tensor) -> Tensor:
    p, q = (teacher.float() / 2).log_softmax(-1), (student.float() / 2).log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)


@workload("studied", tensor(2048, 65536))
def capped_log_softmax(logits: Tensor) -> Tensor:
    return ((logits.float() / 30).tanh() * 30).log_softmax(-1).to(BF16)


@workload("studied", tensor(4, 32, 4096, 128), *[floats(4096, 128)] * 2)
def shared_key_rope_grad(grad: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    grad = grad.unflatten(1, (8, 4)).float().sum(2)
    low, high = (grad * sin).chunk(2, -1)
    return (grad * cos + torch.cat([high, -low], -1)).to(BF16)


@workload("studied", floats(32 * MILLION), tensor(32 * MILLION, dtype=torch.bool))
def focal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    signed = torch.where(labels, logits, -logits)
    return ((-signed).sigmoid().square() * F.softplus(-signed)).mean()


# Optimisers


@workload("studied", *[floats(8192, 4096)] * 2)
def adafactor(p: Tensor, g: Tensor) -> Tensor:
    squares = g * g + 1e-30
    rows, columns = squares.mean(1, keepdim=True), squares.mean(0, keepdim=True)
    return p - 0.01 * g * (rows / rows.mean()).rsqrt() * columns.rsqrt()


@workload("studied", *[floats(32 * MILLION)] * 3)
def lion(p: Tensor, g: Tensor, m: Tensor) -> tuple[Tensor, ...]:
    return p * 0.999 - 1e-4 * m.lerp(g, 0.1).sign(), m.lerp(g, 0.01)


@workload("studied", *[floats(32768, 1024)] * 2, floats(32768, positive=True))
def rowwise_adagrad(p: Tensor, g: Tensor, total: Tensor) -> tuple[Tensor, ...]:
    total = total + g.square().mean(1)
    return p - 0.01 * g / (total.sqrt() + 1e-8)[:, None], total
