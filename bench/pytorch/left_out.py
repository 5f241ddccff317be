"""Memory-bound programs from the same fields as fields.py: `compare.py --suite left_out`.

These programs have had no part in any fit or tuning, and must not get one.
"""

import math

import torch
import torch.nn.functional as F
from suite import BF16, floats, indices, tensor, workload
from torch import Tensor

# Graphs


@workload("left_out", floats(4_000_000, 8), indices(4_000_000, below=170_000))
def edge_softmax(scores: Tensor, targets: Tensor) -> Tensor:
    """Graph attention's weights: a softmax over the edges into each node."""
    scores = F.leaky_relu(scores, 0.2)
    index = targets[:, None].expand_as(scores)
    largest = scores.new_full((170_000, 8), -math.inf).scatter_reduce(0, index, scores, "amax")
    weights = (scores - largest[targets]).exp()
    return weights / (scores.new_zeros(170_000, 8).index_add(0, targets, weights)[targets] + 1e-16)


@workload("left_out", floats(60_000, 3), *[indices(1_500_000, below=60_000)] * 2)
def radial_basis(positions: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Edge features of a molecule: Gaussians of the distance under a cosine cutoff."""
    distance = (positions[sources] - positions[targets]).norm(dim=-1, keepdim=True)
    centres = torch.linspace(0, 5, 50, device=positions.device)
    cutoff = 0.5 * (torch.cos(distance * math.pi / 5) + 1) * (distance < 5)
    return cutoff * torch.exp(-0.5 / (5 / 49) ** 2 * (distance - centres) ** 2)


# Geometry


@workload("left_out", floats(65536, 192), floats(65536, 192, 3), floats(65536, 192, positive=True))
def composite_rays(density: Tensor, colours: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
    """NeRF's volume rendering on a white background."""
    alpha = 1 - torch.exp(-F.relu(density) * steps * 0.03)
    light = torch.cumprod(torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha + 1e-10], -1), -1)[:, :-1]
    weights = alpha * light
    return (weights[..., None] * colours.sigmoid()).sum(-2) + (1 - weights.sum(-1, keepdim=True)), weights


@workload("left_out", floats(32, 201_600, 4), floats(201_600, 4, positive=True))
def decode_boxes(deltas: Tensor, anchors: Tensor) -> Tensor:
    """A detector's offsets from anchors (centre and size), as clipped corners."""
    x, y, width, height = anchors.unbind(-1)
    dx, dy, dw, dh = deltas.unbind(-1)
    x, y = x + 0.1 * dx * width, y + 0.1 * dy * height
    width = width * (0.2 * dw).clamp(max=math.log(1000 / 16)).exp()
    height = height * (0.2 * dh).clamp(max=math.log(1000 / 16)).exp()
    return torch.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2], -1).clamp(0, 1)


# Simulation


@workload("left_out", floats(9, 1500, 3000, positive=True))
def lattice_boltzmann(f: Tensor) -> Tensor:
    """One D2Q9 step: BGK collision, then periodic streaming."""
    directions = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    weights = [4 / 9] + [1 / 9] * 4 + [1 / 36] * 4
    density = f.sum(0)
    ux = (f[1] + f[5] + f[8] - f[3] - f[6] - f[7]) / density
    uy = (f[2] + f[5] + f[6] - f[4] - f[7] - f[8]) / density
    streamed = []
    for i, (cx, cy) in enumerate(directions):
        along = cx * ux + cy * uy
        equilibrium = weights[i] * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * (ux**2 + uy**2))
        streamed.append((f[i] + (equilibrium - f[i]) / 0.6).roll((cy, cx), (0, 1)))
    return torch.stack(streamed)


@workload("left_out", *[floats(200, 200, 200, 3)] * 2, floats(200, 200, 200, 1, positive=True))
def maxwell_step(e: Tensor, h: Tensor, inverse_permittivity: Tensor) -> Tensor:
    """The electric half of an FDTD step on a Yee grid."""
    dx = F.pad(h[1:] - h[:-1], (0, 0, 0, 0, 0, 0, 1, 0))
    dy = F.pad(h[:, 1:] - h[:, :-1], (0, 0, 0, 0, 1, 0))
    dz = F.pad(h[:, :, 1:] - h[:, :, :-1], (0, 0, 1, 0))
    curl = torch.stack([dy[..., 2] - dz[..., 1], dz[..., 0] - dx[..., 2], dx[..., 1] - dy[..., 0]], -1)
    return e + 0.57 * inverse_permittivity * curl


# Audio


@workload("left_out", floats(256, 3000, 80), indices(256, below=2000))
def normalize_utterances(features: Tensor, padding: Tensor) -> Tensor:
    """Mean and variance of each mel band over the frames that are not padding."""
    lengths = (3000 - padding)[:, None, None]
    valid = torch.arange(3000, device=features.device)[:, None] < lengths
    centred = (features - (features * valid).sum(1, keepdim=True) / lengths) * valid
    return centred / ((centred.square().sum(1, keepdim=True) / (lengths - 1)).sqrt() + 1e-5)


@workload("left_out", floats(8, 4, 1025, 862), floats(8, 1025, 862, 2))
def separate_sources(magnitudes: Tensor, mixture: Tensor) -> Tensor:
    """Wiener masks for four stems, applied to the real and imaginary parts of a spectrogram."""
    power = F.softplus(magnitudes).square()
    return (power / (power.sum(1, keepdim=True) + 1e-10))[..., None] * mixture[:, None]


# Images


@workload(
    "left_out",
    tensor(24, 1080, 1920, dtype=torch.uint8, below=256),
    tensor(24, 540, 960, 2, dtype=torch.uint8, below=256),
)
def nv12_to_rgb(luma: Tensor, chroma: Tensor) -> Tensor:
    """Decoded video frames as a network's input, by BT.709."""
    y = (luma.float() - 16) / 219
    u, v = ((chroma.float() - 128) / 224).repeat_interleave(2, 1).repeat_interleave(2, 2).unbind(-1)
    return torch.stack([y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u], 1).clamp(0, 1).to(BF16)


@workload("left_out", floats(4, 192, 256, 512))
def soft_disparity(cost: Tensor) -> tuple[Tensor, ...]:
    """Stereo matching's soft argmin over a cost volume, and its spread."""
    chance = F.softmax(-cost, 1)
    levels = torch.arange(192, dtype=cost.dtype, device=cost.device).view(1, -1, 1, 1)
    disparity = (chance * levels).sum(1, keepdim=True)
    return disparity, (chance * (levels - disparity) ** 2).sum(1, keepdim=True).sqrt()


# Recommendation


@workload("left_out", *[floats(65536, 429)] * 2, *[floats(429)] * 2)
def cross_layer(first: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Deep & Cross on Criteo's 26 embeddings of 16 and 13 dense features."""
    return first * (x * weight).sum(1, keepdim=True) + bias + x


@workload("left_out", tensor(131072, 26, 32), floats(131072, 26), floats(26, 32))
def reweight_fields(embeddings: Tensor, gates: Tensor, missing: Tensor) -> Tensor:
    """Each field's embedding at unit length, blended with a learned default by its gate."""
    gate = gates.sigmoid()[..., None]
    return (gate * F.normalize(embeddings.float(), dim=-1) + (1 - gate) * missing).flatten(1).to(BF16)


# State-space models


@workload(
    "left_out",
    *[tensor(2048, 4096)] * 3,
    floats(2048, 4096),
    floats(2048, 4096, positive=True),
    floats(2048, 4096),
    *[floats(4096)] * 2,
)
def wkv_step(
    r: Tensor, k: Tensor, v: Tensor, numerator: Tensor, denominator: Tensor, shift: Tensor, bonus: Tensor, decay: Tensor
) -> tuple[Tensor, ...]:
    """One token of RWKV-4's recurrence, whose state is kept relative to a running maximum."""
    k, v = k.float(), v.float()
    top = torch.maximum(shift, bonus + k)
    old, new = (shift - top).exp(), (bonus + k - top).exp()
    out = r.float().sigmoid() * (old * numerator + new * v) / (old * denominator + new)
    decayed = shift - decay.exp()
    top = torch.maximum(decayed, k)
    old, new = (decayed - top).exp(), (k - top).exp()
    return out.to(BF16), old * numerator + new * v, old * denominator + new, top


@workload("left_out", floats(1024, 32, positive=True), *[floats(1024, 32)] * 3, floats(1024, positive=True))
def damped_modes(damping: Tensor, frequency: Tensor, real: Tensor, imaginary: Tensor, step: Tensor) -> Tensor:
    """The basis of an S4D kernel of 2048 steps: each mode's weighted response, in real arithmetic."""
    time = 0.01 * step[:, None, None] * torch.arange(2048, device=step.device)
    phase = frequency[..., None] * time
    return 2 * (-damping[..., None] * time).exp() * (real[..., None] * phase.cos() - imaginary[..., None] * phase.sin())


# Losses


@workload("left_out", floats(8, 14, 96, 96, 96), indices(8, 96, 96, 96, below=14))
def dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Soft Dice over the organs of a batch of CT patches."""
    chance = logits.softmax(1)
    truth = (labels[:, None] == torch.arange(14, device=labels.device).view(1, -1, 1, 1, 1)).float()
    axes = (2, 3, 4)
    return 1 - ((2 * (chance * truth).sum(axes) + 1e-5) / (chance.sum(axes) + truth.sum(axes) + 1e-5)).mean()


@workload("left_out", floats(64, 1, 320, 1024), floats(64, 3, 320, 1024))
def edge_aware_smoothness(disparity: Tensor, image: Tensor) -> Tensor:
    """Self-supervised depth's penalty on gradients that the image does not share."""
    across = (disparity[..., :-1] - disparity[..., 1:]).abs()
    down = (disparity[..., :-1, :] - disparity[..., 1:, :]).abs()
    across = across * torch.exp(-(image[..., :-1] - image[..., 1:]).abs().mean(1, keepdim=True))
    down = down * torch.exp(-(image[..., :-1, :] - image[..., 1:, :]).abs().mean(1, keepdim=True))
    return across.mean() + down.mean()


# Optimisers


@workload("left_out", *[floats(11008, 2048)] * 3)
def lars(p: Tensor, g: Tensor, momentum: Tensor) -> tuple[Tensor, ...]:
    """Momentum, with the step scaled by the ratio of the layer's norm to its update's."""
    update = g + 1e-4 * p
    size, change = p.norm(), update.norm()
    trust = torch.where((size > 0) & (change > 0), 0.02 * size / change, 1.0)
    momentum = 0.9 * momentum + trust * update
    return p - 0.3 * momentum, momentum
