"""Memory-bound programs from outside transformers and CNNs: `compare.py --suite fields`.

These have been studied while tuning the compiler. Those that have not are in left_out.py.
"""

import math

import torch
import torch.nn.functional as F
from suite import BF16, F32, MILLION, floats, indices, tensor, workload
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


@workload("studied", floats(4_000_000, 8), indices(4_000_000, below=170_000))
def edge_softmax(scores: Tensor, targets: Tensor) -> Tensor:
    """Graph attention's weights: a softmax over the edges into each node."""
    scores = F.leaky_relu(scores, 0.2)
    index = targets[:, None].expand_as(scores)
    largest = scores.new_full((170_000, 8), -math.inf).scatter_reduce(0, index, scores, "amax")
    weights = (scores - largest[targets]).exp()
    return weights / (scores.new_zeros(170_000, 8).index_add(0, targets, weights)[targets] + 1e-16)


@workload("studied", floats(60_000, 3), *[indices(1_500_000, below=60_000)] * 2)
def radial_basis(positions: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Edge features of a molecule: Gaussians of the distance under a cosine cutoff."""
    distance = (positions[sources] - positions[targets]).norm(dim=-1, keepdim=True)
    centres = torch.linspace(0, 5, 50, device=positions.device)
    cutoff = 0.5 * (torch.cos(distance * math.pi / 5) + 1) * (distance < 5)
    return cutoff * torch.exp(-0.5 / (5 / 49) ** 2 * (distance - centres) ** 2)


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


@workload("studied", floats(65536, 192), floats(65536, 192, 3), floats(65536, 192, positive=True))
def composite_rays(density: Tensor, colours: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
    """NeRF's volume rendering on a white background."""
    alpha = 1 - torch.exp(-F.relu(density) * steps * 0.03)
    light = torch.cumprod(torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha + 1e-10], -1), -1)[:, :-1]
    weights = alpha * light
    return (weights[..., None] * colours.sigmoid()).sum(-2) + (1 - weights.sum(-1, keepdim=True)), weights


@workload("studied", floats(32, 201_600, 4), floats(201_600, 4, positive=True))
def decode_boxes(deltas: Tensor, anchors: Tensor) -> Tensor:
    """A detector's offsets from anchors (centre and size), as clipped corners."""
    x, y, width, height = anchors.unbind(-1)
    dx, dy, dw, dh = deltas.unbind(-1)
    x, y = x + 0.1 * dx * width, y + 0.1 * dy * height
    width = width * (0.2 * dw).clamp(max=math.log(1000 / 16)).exp()
    height = height * (0.2 * dh).clamp(max=math.log(1000 / 16)).exp()
    return torch.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2], -1).clamp(0, 1)


@workload("studied", floats(1024, 10475, 3), floats(1024, 55, 3, 4), indices(10475, 4, below=55), floats(10475, 4))
def skin_vertices(vertices: Tensor, bones: Tensor, joints: Tensor, weights: Tensor) -> Tensor:
    """Linear blend skinning of a batch of SMPL-X bodies, with four bones a vertex."""
    blended = (bones[:, joints] * weights.softmax(-1)[..., None, None]).sum(2)
    return (blended[..., :3] * vertices[:, :, None]).sum(-1) + blended[..., 3]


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


@workload("studied", floats(9, 1500, 3000, positive=True))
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


@workload("studied", *[floats(200, 200, 200, 3)] * 2, floats(200, 200, 200, 1, positive=True))
def maxwell_step(e: Tensor, h: Tensor, inverse_permittivity: Tensor) -> Tensor:
    """The electric half of an FDTD step on a Yee grid."""
    dx = F.pad(h[1:] - h[:-1], (0, 0, 0, 0, 0, 0, 1, 0))
    dy = F.pad(h[:, 1:] - h[:, :-1], (0, 0, 0, 0, 1, 0))
    dz = F.pad(h[:, :, 1:] - h[:, :, :-1], (0, 0, 1, 0))
    curl = torch.stack([dy[..., 2] - dz[..., 1], dz[..., 0] - dx[..., 2], dx[..., 1] - dy[..., 0]], -1)
    return e + 0.57 * inverse_permittivity * curl


@workload("studied", *[floats(37, 721, 1440, positive=True)] * 2, floats(721, 1440), floats(37, positive=True))
def geopotential(temperature: Tensor, humidity: Tensor, surface: Tensor, log_thickness: Tensor) -> Tensor:
    """The hydrostatic equation, integrated up from the last level of a quarter-degree atmosphere."""
    layers = 287.06 * temperature * (1 + 0.6078 * humidity) * log_thickness[:, None, None]
    return surface + layers.flip(0).cumsum(0).flip(0) - 0.5 * layers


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


@workload("studied", floats(256, 3000, 80), indices(256, below=2000))
def normalize_utterances(features: Tensor, padding: Tensor) -> Tensor:
    """Mean and variance of each mel band over the frames that are not padding."""
    lengths = (3000 - padding)[:, None, None]
    valid = torch.arange(3000, device=features.device)[:, None] < lengths
    centred = (features - (features * valid).sum(1, keepdim=True) / lengths) * valid
    return centred / ((centred.square().sum(1, keepdim=True) / (lengths - 1)).sqrt() + 1e-5)


@workload("studied", floats(8, 4, 1025, 862), floats(8, 1025, 862, 2))
def separate_sources(magnitudes: Tensor, mixture: Tensor) -> Tensor:
    """Wiener masks for four stems, applied to the real and imaginary parts of a spectrogram."""
    power = F.softplus(magnitudes).square()
    return (power / (power.sum(1, keepdim=True) + 1e-10))[..., None] * mixture[:, None]


@workload(
    "studied",
    tensor(24, 1080, 1920, dtype=torch.uint8, below=256),
    tensor(24, 540, 960, 2, dtype=torch.uint8, below=256),
)
def nv12_to_rgb(luma: Tensor, chroma: Tensor) -> Tensor:
    """Decoded video frames as a network's input, by BT.709."""
    y = (luma.float() - 16) / 219
    u, v = ((chroma.float() - 128) / 224).repeat_interleave(2, 1).repeat_interleave(2, 2).unbind(-1)
    return torch.stack([y + 1.5748 * v, y - 0.1873 * u - 0.4681 * v, y + 1.8556 * u], 1).clamp(0, 1).to(BF16)


@workload("studied", floats(4, 192, 256, 512))
def soft_disparity(cost: Tensor) -> tuple[Tensor, ...]:
    """Stereo matching's soft argmin over a cost volume, and its spread."""
    chance = F.softmax(-cost, 1)
    levels = torch.arange(192, dtype=cost.dtype, device=cost.device).view(1, -1, 1, 1)
    disparity = (chance * levels).sum(1, keepdim=True)
    return disparity, (chance * (levels - disparity) ** 2).sum(1, keepdim=True).sqrt()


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


@workload("studied", *[floats(65536, 429)] * 2, *[floats(429)] * 2)
def cross_layer(first: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Deep & Cross on Criteo's 26 embeddings of 16 and 13 dense features."""
    return first * (x * weight).sum(1, keepdim=True) + bias + x


@workload("studied", tensor(131072, 26, 32), floats(131072, 26), floats(26, 32))
def reweight_fields(embeddings: Tensor, gates: Tensor, missing: Tensor) -> Tensor:
    """Each field's embedding at unit length, blended with a learned default by its gate."""
    gate = gates.sigmoid()[..., None]
    return (gate * F.normalize(embeddings.float(), dim=-1) + (1 - gate) * missing).flatten(1).to(BF16)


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


@workload(
    "studied",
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


@workload("studied", floats(1024, 32, positive=True), *[floats(1024, 32)] * 3, floats(1024, positive=True))
def damped_modes(damping: Tensor, frequency: Tensor, real: Tensor, imaginary: Tensor, step: Tensor) -> Tensor:
    """The basis of an S4D kernel of 2048 steps: each mode's weighted response, in real arithmetic."""
    time = 0.01 * step[:, None, None] * torch.arange(2048, device=step.device)
    phase = frequency[..., None] * time
    return 2 * (-damping[..., None] * time).exp() * (real[..., None] * phase.cos() - imaginary[..., None] * phase.sin())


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


@workload("studied", floats(8, 14, 96, 96, 96), indices(8, 96, 96, 96, below=14))
def dice_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Soft Dice over the organs of a batch of CT patches."""
    chance = logits.softmax(1)
    truth = (labels[:, None] == torch.arange(14, device=labels.device).view(1, -1, 1, 1, 1)).float()
    axes = (2, 3, 4)
    return 1 - ((2 * (chance * truth).sum(axes) + 1e-5) / (chance.sum(axes) + truth.sum(axes) + 1e-5)).mean()


@workload("studied", floats(64, 1, 320, 1024), floats(64, 3, 320, 1024))
def edge_aware_smoothness(disparity: Tensor, image: Tensor) -> Tensor:
    """Self-supervised depth's penalty on gradients that the image does not share."""
    across = (disparity[..., :-1] - disparity[..., 1:]).abs()
    down = (disparity[..., :-1, :] - disparity[..., 1:, :]).abs()
    across = across * torch.exp(-(image[..., :-1] - image[..., 1:]).abs().mean(1, keepdim=True))
    down = down * torch.exp(-(image[..., :-1, :] - image[..., 1:, :]).abs().mean(1, keepdim=True))
    return across.mean() + down.mean()


@workload("studied", tensor(1024, 85742, dtype=F32, scale=0.05), indices(1024, below=85742))
def arcface_loss(cosines: Tensor, labels: Tensor) -> Tensor:
    """Cross entropy over the identities of MS1MV2, with an angular margin on the true one."""
    angle = cosines.gather(1, labels[:, None]).clamp(-1 + 1e-7, 1 - 1e-7).acos()
    return F.cross_entropy(64 * cosines.scatter(1, labels[:, None], (angle + 0.5).cos()), labels)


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


@workload("studied", *[floats(11008, 2048)] * 3)
def lars(p: Tensor, g: Tensor, momentum: Tensor) -> tuple[Tensor, ...]:
    """Momentum, with the step scaled by the ratio of the layer's norm to its update's."""
    update = g + 1e-4 * p
    size, change = p.norm(), update.norm()
    trust = torch.where((size > 0) & (change > 0), 0.02 * size / change, 1.0)
    momentum = 0.9 * momentum + trust * update
    return p - 0.3 * momentum, momentum
