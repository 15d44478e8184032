"""Builds the PyTorch twin of a layer, a model or an initialiser from this crate's JSON, and of each op in its table."""

import json
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = {name.lower(): getattr(nn, name) for name in nn.modules.__all__}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def gated(function, dim=-1, gate_first=True, **options):
    def forward(x):
        gate, up = x.chunk(2, dim)[:: 1 if gate_first else -1]
        return function(gate, **options) * up

    return Function(forward)


def xielu(**options):
    # transformers takes seconds to import.
    from transformers.activations import XIELUActivation

    return XIELUActivation(**options, dtype=torch.float32)


NOT_IN_PYTORCH = {
    "xielu": xielu,
    "relu2": lambda: Function(lambda x: x.relu().square()),
    "quickgelu": lambda: Function(lambda x: x * torch.sigmoid(1.702 * x)),
    "gelu10": lambda: Function(lambda x: F.gelu(x).clip(-10, 10)),
    "laplace": lambda: Function(lambda x: 0.5 * torch.erfc((0.707107 - x) / (0.282095 * 2**0.5))),
    "sqrtsoftplus": lambda: Function(lambda x: F.softplus(x).sqrt()),
    "swiglu": lambda **options: gated(F.silu, **options),
    "reglu": lambda **options: gated(F.relu, **options),
    "geglu": lambda **options: gated(F.gelu, **options),
}


def split(config):
    options = {"type": config} if isinstance(config, str) else dict(config)
    return options.pop("type"), options


def initialise(tensor, config):
    name, options = split(config)
    return getattr(nn.init, f"{name}_")(tensor, **options)


def build_layer(config):
    name, options = split(config)
    if name == "sequential":
        return build_model(options)
    if name == "linear" and (init := options.pop("init", None)):
        layer = nn.utils.skip_init(nn.Linear, **options)
        initialise(layer.weight, init)
        if layer.bias is not None:
            nn.init.uniform_(layer.bias, -(layer.in_features**-0.5), layer.in_features**-0.5)
        return layer
    options = {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
    return (CLASSES | NOT_IN_PYTORCH)[name.replace("_", "").lower()](**options)


def build_model(config):
    return nn.Sequential(*map(build_layer, config["layers"]))


@cache
def targets(shape, device):
    batch, classes, width = shape
    return (torch.arange(batch * width, device=device) % classes).reshape(batch, width)


def cross_entropy(**options):
    return lambda x: F.cross_entropy(x, targets(x.shape, x.device), **options)


def views(x):
    turned = x.transpose(0, 1)
    return torch.cat([turned[1:], turned])


def rotary(x, dim, base=10000, interleaved=False, offset=0):
    """PyTorch has none. Each pair is turned as a complex number is."""
    wide = torch.float32 if x.device.type == "mps" else torch.float64
    speeds = base ** (-torch.arange(0, dim, 2, dtype=wide) / dim)
    angles = torch.outer(torch.arange(offset, offset + x.shape[-2], dtype=wide), speeds)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    real, imaginary = (
        (x[..., 0:dim:2], x[..., 1:dim:2]) if interleaved else (x[..., : dim // 2], x[..., dim // 2 : dim])
    )
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., dim:]], -1)


def medley(x):
    x = x.clamp(-8, 8)
    fraction = F.softplus(x).log1p() / (x.exp() + x.sigmoid() + 1)
    return (1.5 * x).sin() * x.cos() + (x * x + 1).sqrt().log() + fraction - x.tanh() * x.erfc() + (x / 4).expm1()


# The ops whose names in tests/common/table.rs are not JSON.
OPS = {
    "prelu": F.prelu,
    "prelu, shared": F.prelu,
    "glu pair": lambda gate, up: gate.sigmoid() * up,
    "swiglu pair": lambda gate, up: F.silu(gate) * up,
    "reglu pair": lambda gate, up: gate.relu() * up,
    "geglu pair": lambda gate, up: F.gelu(gate) * up,
    "layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    "layer_norm, no bias": lambda x, w: F.layer_norm(x, w.shape, w, eps=0.5),
    "layer_norm, two dimensions": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
    "cross_entropy": cross_entropy(),
    "cross_entropy, smoothed": cross_entropy(ignore_index=1, label_smoothing=0.25),
    "cross_entropy, sum": cross_entropy(reduction="sum"),
    "cross_entropy, none": cross_entropy(ignore_index=0, reduction="none"),
    "bce": F.binary_cross_entropy_with_logits,
    "bce, none": lambda x, t: F.binary_cross_entropy_with_logits(x, t, reduction="none"),
    "huber": F.huber_loss,
    "nll": lambda x: F.nll_loss(x, targets(x.shape, x.device)),
    "linear": F.linear,
    "linear, no bias": F.linear,
    "linear, silu, linear, tanh": lambda x, w, b, v, c: F.linear(F.silu(F.linear(x, w, b)), v, c).tanh(),
    "add": torch.add,
    "add, broadcast": torch.add,
    "mul": torch.mul,
    "mul, broadcast": torch.mul,
    "cat": lambda a, b: torch.cat([a, b], 2),
    "views": views,
    "fuse": lambda a, b, gate: (a * a + 1) ** 0.25 * gate.sigmoid() + b * a,
    "sum": lambda x: x.sum((0, 2)),
    "index_add": lambda x, source: x.index_add(1, torch.arange(x.shape[1], device=x.device) // 2, source),
    "cumsum": lambda x: x.cumsum(2),
    "sort": lambda x: x.sort(descending=True, stable=True).values,
    "matmul, stacks": lambda a, b: a @ b.mT,
    "conv1d": lambda x, w, b: F.conv1d(x, w, b, padding=1),
    "conv1d, depthwise": lambda x, w: F.conv1d(x, w, padding=1, groups=len(w)),
    "max_pool1d": lambda x: F.max_pool1d(x, 3, 2),
    "avg_pool1d": lambda x: F.avg_pool1d(x, 2),
    "batch_norm": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "group_norm": lambda x, w, b: F.group_norm(x, 1, w, b),
    "attention": lambda q, k, v: F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0],
    "rotary": lambda x: rotary(x, x.shape[-1]),
    "adaptive_max_pool1d": nn.AdaptiveMaxPool1d(3),
    "replication_pad1d": nn.ReplicationPad1d(1),
    "local_response_norm": nn.LocalResponseNorm(3, 0.5),
    "pairwise_distance": nn.PairwiseDistance(eps=0),
    "dropout2d": lambda x: F.dropout1d(x, 0.3),
    "rrelu, training": lambda x: F.rrelu(x, training=True),
    "dropout": lambda x: F.dropout(x, 0.3),
    "custom": medley,
}


def build_op(name):
    return OPS[name] if name in OPS else build_layer(json.loads(name)).eval()
