"""Memory-bound programs from the same fields as fields.py: `compare.py --suite left_out`.

These programs have had no part in any fit or tuning, and must not get one.
"""

import math

import torch
import torch.nn.functional as F
from suite import BF16, floats, indices, tensor, workload
from torch import Tensor

# Graphs


@workload("left_out", floats(169_343, 256), *[indices(1_166_243, below=169_343)] * 2)
def gcn_propagate(nodes: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """GCN's symmetrically normalised aggregation with self-loops, at the size of ogbn-arxiv."""
    degree = nodes.new_ones(len(nodes)).index_add(0, targets, nodes.new_ones(len(targets)))
    scale = degree.rsqrt()
    messages = (scale[sources] * scale[targets])[:, None] * nodes[sources]
    return (nodes / degree[:, None]).index_add(0, targets, messages)


@workload("left_out", floats(800_000, 75), indices(800_000, below=100_000))
def neighbourhood_statistics(messages: Tensor, targets: Tensor) -> Tensor:
    """PNA's four aggregators: the mean, least, greatest and deviation of each node's messages."""
    zeros = messages.new_zeros(100_000, 75)
    index = targets[:, None].expand_as(messages)
    degree = messages.new_zeros(100_000).index_add(0, targets, messages.new_ones(len(targets))).clamp(min=1)[:, None]
    mean = zeros.index_add(0, targets, messages) / degree
    variance = zeros.index_add(0, targets, messages * messages) / degree - mean * mean
    low, high = (zeros.scatter_reduce(0, index, messages, how, include_self=False) for how in ("amin", "amax"))
    return torch.cat([mean, low, high, (variance.relu() + 1e-5).sqrt()], -1)


@workload("left_out", floats(600_000, 70), *[floats(60_000, 70)] * 2, *[indices(600_000, below=60_000)] * 2)
def gate_edges(edges: Tensor, keys: Tensor, values: Tensor, sources: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    """GatedGCN: new edge features, and the average of each node's neighbours under their gates."""
    edges = edges + keys[sources] + keys[targets]
    gates = edges.sigmoid()
    total = torch.zeros_like(values).index_add(0, targets, gates * values[sources])
    return total / (torch.zeros_like(values).index_add(0, targets, gates) + 1e-6), edges


# Geometry


@workload("left_out", floats(5_800_000, 4), floats(5_800_000, 3))
def splat_covariances(rotations: Tensor, log_scales: Tensor) -> Tensor:
    """The upper triangle of each 3D Gaussian's covariance, from its quaternion and scales."""
    w, x, y, z = F.normalize(rotations, dim=-1).unbind(-1)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
    axes = [torch.stack(row, -1) * log_scales.exp() for row in rows]
    return torch.stack([(axes[i] * axes[j]).sum(-1) for i in range(3) for j in range(i, 3)], -1)


@workload("left_out", floats(64, 480, 640, positive=True), floats(64, 2, positive=True))
def normals_from_depth(depth: Tensor, focal: Tensor) -> Tensor:
    """Depth maps lifted through a pinhole camera, and the unit normals of the surface they show."""
    _, height, width = depth.shape
    fx, fy = (525 * focal)[..., None, None].unbind(1)
    u = torch.arange(width, device=depth.device) - width / 2
    v = torch.arange(height, device=depth.device)[:, None] - height / 2
    points = torch.stack([u * depth / fx, v * depth / fy, depth], 1)
    points = F.pad(points, (1, 1, 1, 1), mode="replicate")
    across, down = points[..., 1:-1, 2:] - points[..., 1:-1, :-2], points[..., 2:, 1:-1] - points[..., :-2, 1:-1]
    return F.normalize(torch.linalg.cross(across, down, dim=1), dim=1)


# Simulation


@workload("left_out", floats(750_000, 3), floats(750_000, positive=True), indices(750_000, 48, below=750_000))
def particle_pressure(positions: Tensor, masses: Tensor, neighbours: Tensor) -> tuple[Tensor, ...]:
    """SPH density by a cubic spline over a neighbour list, and pressure by Tait's equation."""
    q = (positions[:, None] - positions[neighbours]).norm(dim=-1) / 1.2
    spline = torch.where(q < 1, 1 - 1.5 * q**2 + 0.75 * q**3, 0.25 * (2 - q).clamp(min=0) ** 3)
    density = (masses + (masses[neighbours] * spline).sum(1)) / (math.pi * 1.2**3)
    return density, 100 * (density**7 - 1)


@workload("left_out", floats(3600, 4800, positive=True), *[floats(3600, 4800)] * 2)
def shallow_water(h: Tensor, hu: Tensor, hv: Tensor) -> Tensor:
    """A finite-volume step of the interior cells, with Rusanov's fluxes."""
    state = torch.stack([h, hu, hv])
    u, v, celerity, pressure = hu / h, hv / h, (9.81 * h).sqrt(), 0.5 * 9.81 * h * h
    f, g = torch.stack([hu, hu * u + pressure, hv * u]), torch.stack([hv, hu * v, hv * v + pressure])
    a, b = u.abs() + celerity, v.abs() + celerity
    f = 0.5 * (f[..., 1:] + f[..., :-1] - torch.maximum(a[:, 1:], a[:, :-1]) * state.diff(dim=2))
    g = 0.5 * (g[:, 1:] + g[:, :-1] - torch.maximum(b[1:], b[:-1]) * state.diff(dim=1))
    return state[:, 1:-1, 1:-1] - 0.05 * (f[:, 1:-1].diff(dim=2) + g[..., 1:-1].diff(dim=1))


# Audio


@workload("left_out", floats(192, 128, 2000), indices(192, 2, 2, below=27 * 128), indices(192, 10, 2, below=2000))
def spec_augment(features: Tensor, bands: Tensor, spans: Tensor) -> Tensor:
    """Two masks in frequency and ten in time, each a start and a width, filled with the utterance's mean."""

    def covered(draws: Tensor, size: int, widest: int) -> Tensor:
        start, width = draws[..., :1] % size, draws[..., 1:] % widest
        places = torch.arange(size, device=draws.device)
        return ((places >= start) & (places < start + width)).any(1)

    masked = covered(bands, 128, 27)[:, :, None] | covered(spans, 2000, 50)[:, None]
    return torch.where(masked, features.mean((1, 2), keepdim=True), features)


@workload("left_out", floats(96, 862, 1024), floats(1024, positive=True))
def overlap_add(pieces: Tensor, window: Tensor) -> Tensor:
    """The end of an inverse STFT with a hop of a quarter frame, divided by the window's envelope."""

    def fold(x: Tensor) -> Tensor:
        return sum(F.pad(part, (0, 0, i, 3 - i)) for i, part in enumerate(x.chunk(4, -1))).flatten(-2)

    return fold(pieces * window) / fold(window.square().expand(pieces.shape[1:]))


@workload("left_out", floats(24, 64000, 60), floats(24, 64000, 1), floats(24, 64000, 1, positive=True))
def harmonic_synthesis(amplitudes: Tensor, phase: Tensor, pitch: Tensor) -> Tensor:
    """DDSP's additive synthesiser at 16 kHz, without the harmonics above the Nyquist frequency."""
    harmonics = torch.arange(1, 61, device=phase.device)
    amplitudes = (2 * amplitudes.sigmoid() ** math.log(10) + 1e-7) * (220 * pitch * harmonics < 8000)
    return (amplitudes / amplitudes.sum(-1, keepdim=True) * (phase * harmonics).sin()).sum(-1)


# Images


@workload("left_out", floats(16, 2, 55, 128), floats(16, 576, 55, 128))
def convex_upsample(flow: Tensor, mask: Tensor) -> Tensor:
    """RAFT's flow at eight times the resolution: each pixel a learned blend of nine coarse ones."""
    batch, _, height, width = flow.shape
    mask = mask.view(batch, 1, 9, 8, 8, height, width).softmax(2)
    padded = F.pad(8 * flow, (1, 1, 1, 1))
    near = torch.stack([padded[..., i : i + height, j : j + width] for i in range(3) for j in range(3)], 2)
    fine = (mask * near[:, :, :, None, None]).sum(2)
    return fine.permute(0, 1, 4, 2, 5, 3).reshape(batch, 2, 8 * height, 8 * width)


@workload("left_out", tensor(512, 3, 224, 224, dtype=torch.uint8, below=256), floats(512, 3, positive=True))
def colour_jitter(images: Tensor, factors: Tensor) -> Tensor:
    """Brightness, contrast and saturation, with factors of its own for each image."""

    def grey(x: Tensor) -> Tensor:
        red, green, blue = x.split(1, 1)
        return 0.2989 * red + 0.587 * green + 0.114 * blue

    brightness, contrast, saturation = factors[..., None, None].split(1, 1)
    x = (images / 255 * brightness).clamp(0, 1)
    x = (contrast * x + (1 - contrast) * grey(x).mean((2, 3), keepdim=True)).clamp(0, 1)
    return (saturation * x + (1 - saturation) * grey(x)).clamp(0, 1)


@workload("left_out", tensor(4, 3024, 4032, dtype=torch.int16, below=16384), floats(4, 2, positive=True))
def develop_raw(mosaic: Tensor, gains: Tensor) -> Tensor:
    """14-bit RGGB photographs at half size: black level, white balance and the sRGB curve."""
    x = (mosaic.float() - 512) / (16383 - 512)
    red, blue = x[:, ::2, ::2] * gains[:, 0, None, None], x[:, 1::2, 1::2] * gains[:, 1, None, None]
    linear = torch.stack([red, (x[:, ::2, 1::2] + x[:, 1::2, ::2]) / 2, blue], -1).clamp(0, 1)
    return torch.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


# Recommendation


@workload("left_out", floats(16384, 26, 16))
def pairwise_interactions(embeddings: Tensor) -> Tensor:
    """The product of every pair of fields, as an attentional factorisation machine takes them."""
    first, second = torch.triu_indices(26, 26, 1, device=embeddings.device)
    return embeddings[:, first] * embeddings[:, second]


@workload("left_out", floats(4096, 100, 80), floats(80))
def dice_activation(x: Tensor, slope: Tensor) -> Tensor:
    """Deep Interest Network's rectifier, whose gate is centred on the batch's statistics."""
    variance, mean = torch.var_mean(x, (0, 1), correction=0)
    gate = ((x - mean) / (variance + 1e-8).sqrt()).sigmoid()
    return gate * x + (1 - gate) * slope * x


@workload("left_out", floats(3072, 26744), tensor(3072, 26744, dtype=torch.bool), indices(3072, 1, below=26744))
def ranking_metrics(scores: Tensor, unseen: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """Hit rate, NDCG and reciprocal rank of each user's next film among those of MovieLens-20M."""
    rank = ((scores > scores.gather(1, target)) & unseen).sum(1).float() + 1
    hit = (rank <= 100).float()
    return hit.mean(), (hit / (rank + 1).log2()).mean(), rank.reciprocal().mean()


# State-space models


@workload("left_out", floats(96, 32, 128, 128), *[tensor(96, 32, 128)] * 3, *[floats(96, 32)] * 2)
def delta_rule_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, rate: Tensor) -> tuple[Tensor, ...]:
    """One token of Gated DeltaNet: decay the state, correct what it recalls for the key, then query it."""
    q, k = F.normalize(q.float(), dim=-1), F.normalize(k.float(), dim=-1)
    state = state * (-F.softplus(decay)).exp()[..., None, None]
    error = (v.float() - (state * k[..., None]).sum(-2)) * rate.sigmoid()[..., None]
    state = state + k[..., None] * error[..., None, :]
    return (state * q[..., None]).sum(-2).to(BF16), state


@workload("left_out", tensor(128, 512, 2 * 768))
def min_gru(projected: Tensor) -> Tensor:
    """minGRU's recurrence over a whole sequence, as a parallel scan in log space."""
    hidden, gate = projected.float().chunk(2, -1)
    log_values = torch.where(hidden >= 0, (hidden.relu() + 0.5).log(), -F.softplus(-hidden)) - F.softplus(-gate)
    log_kept = (-F.softplus(gate)).cumsum(1)
    return (log_kept + (log_values - log_kept).logcumsumexp(1)).exp().to(BF16)


# Losses


@workload("left_out", floats(100, 999, 5), *[floats(100, 999, 5, 64)] * 2, floats(100, 999, 64))
def mixture_density_loss(logits: Tensor, means: Tensor, log_scales: Tensor, target: Tensor) -> Tensor:
    """A world model's negative log likelihood of the next latent, under five diagonal Gaussians."""
    z = (target[:, :, None] - means) * (-log_scales).exp()
    log_density = (-0.5 * z * z - log_scales - 0.5 * math.log(2 * math.pi)).sum(-1)
    return -(logits.log_softmax(-1) + log_density).logsumexp(-1).mean()


@workload(
    "left_out", *[floats(512, 8400, 4, positive=True)] * 2, floats(512, 8400, positive=True), floats(512, 8400, 4)
)
def box_regression_loss(predicted: Tensor, target: Tensor, quality: Tensor, log_spread: Tensor) -> tuple[Tensor, ...]:
    """Generalised IoU of boxes given as distances from each anchor to four sides, and a Laplace likelihood."""

    def area(sides: Tensor) -> Tensor:
        return (sides[..., 0] + sides[..., 2]) * (sides[..., 1] + sides[..., 3])

    common, hull = area(torch.minimum(predicted, target)), area(torch.maximum(predicted, target))
    union = area(predicted) + area(target) - common
    overlap = 1 - common / union + (hull - union) / hull
    likelihood = ((predicted - target).abs() * (-log_spread).exp() + log_spread).sum(-1)
    return (overlap * quality).sum() / quality.sum(), (likelihood * quality).sum() / quality.sum()


# Optimisers


@workload("left_out", *[floats(2048, 5632)] * 5, floats(2048, 5632, positive=True))
def prodigy(p: Tensor, start: Tensor, g: Tensor, s: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Prodigy's first pass: Adam's moments, and the two sums from which it estimates its step size."""
    d, decay = 0.01, math.sqrt(0.999)
    s = decay * s + d * d * g
    m, v = 0.9 * m + 0.1 * d * g, 0.999 * v + 0.001 * d * d * g * g
    return s, m, v, d * d * (g * (start - p)).sum(), s.abs().sum()


@workload("left_out", *[floats(1280, 1280, 3, 3)] * 3)
def clipped_nesterov(p: Tensor, g: Tensor, momentum: Tensor) -> tuple[Tensor, ...]:
    """NFNet's adaptive clipping of each filter's gradient, then SGD with Nesterov momentum."""
    size, change = (torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True) for x in (p, g))
    limit = 0.01 * size.clamp(min=1e-3)
    g = torch.where(change < limit, g, g * limit / change.clamp(min=1e-6)) + 2e-5 * p
    momentum = 0.9 * momentum + g
    return p - 0.1 * (g + 0.9 * momentum), momentum
