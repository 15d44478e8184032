"""Builds the PyTorch twin of a layer, a model or an initialiser from this crate's JSON."""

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


NOT_IN_PYTORCH = {
    "relu2": lambda: Function(lambda x: x.relu().square()),
    "quickgelu": lambda: Function(lambda x: x * torch.sigmoid(1.702 * x)),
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
    return (CLASSES | NOT_IN_PYTORCH)[name.replace("_", "")](**options)


def build_model(config):
    return nn.Sequential(*map(build_layer, config["layers"]))
