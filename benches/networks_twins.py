"""PyTorch's twins of the networks in networks/models/, op for op and with the same names.

Each takes a width and a depth, and maps the tensors of a batch to its loss.
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES = 10


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


class GlobalResponseNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma = parameter(channels)
        self.beta = parameter(channels)

    def forward(self, x: Tensor) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
        shares = norms / (norms.mean(-1, keepdim=True) + 1e-6)
        return x * shares * self.gamma + self.beta + x


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.response = GlobalResponseNorm(4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.depthwise(x).permute(0, 2, 3, 1))
        y = self.down(self.response(F.gelu(self.up(y))))
        return y.permute(0, 3, 1, 2) + x


class ConvNeXt(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 4, stride=4)
        self.blocks = nn.Sequential(*(ConvNeXtBlock(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.norm(self.blocks(self.stem(images)).mean((2, 3)))), labels)


class Expert(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(F.silu(self.up(x)))
        return y


class ExpertsBlock(nn.Module):
    EXPERTS = 8
    CHOSEN = 2

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.router = nn.Linear(width, self.EXPERTS)
        self.experts = nn.ModuleList(Expert(width) for _ in range(self.EXPERTS))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.norm(x)
        probabilities = self.router(tokens).softmax(1)
        gates, choices = probabilities.topk(self.CHOSEN, 1)
        gates = (gates / gates.sum(1, keepdim=True)).reshape(-1, 1)

        mixed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            (slots,) = torch.where(choices.flatten() == index)
            if len(slots):
                rows = slots // self.CHOSEN
                mixed.index_add_(0, rows, expert(tokens.index_select(0, rows)) * gates.index_select(0, slots))

        load = F.one_hot(choices, self.EXPERTS).to(x.dtype).mean((0, 1))
        return x + mixed, (probabilities.mean(0) * load).sum() * self.EXPERTS


class Experts(nn.Module):
    BALANCE_WEIGHT = 0.01

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ExpertsBlock(width) for _ in range(depth))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        imbalances = []
        for block in self.blocks:
            tokens, imbalance = block(tokens)
            imbalances.append(imbalance)
        return F.cross_entropy(self.head(tokens), labels) + torch.stack(imbalances).sum() * self.BALANCE_WEIGHT


def sum_by_target(values: Tensor, targets: Tensor, nodes: int) -> Tensor:
    return values.new_zeros(nodes, *values.shape[1:]).index_add_(0, targets, values)


class GraphAttentionBlock(nn.Module):
    HEADS = 8

    def __init__(self, width: int) -> None:
        super().__init__()
        self.as_source = parameter(self.HEADS, width // self.HEADS)
        self.as_target = parameter(self.HEADS, width // self.HEADS)
        self.project = nn.Linear(width, width)

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        nodes = len(x)
        features = self.project(x).reshape(nodes, self.HEADS, -1)
        from_ = (features * self.as_source).sum(2).index_select(0, sources)
        to = (features * self.as_target).sum(2).index_select(0, targets)
        scores = F.leaky_relu(from_ + to, 0.2)

        weights = (scores - scores.detach().amax(0, keepdim=True)).exp()
        weights = weights / sum_by_target(weights, targets, nodes).index_select(0, targets)

        messages = features.index_select(0, sources) * weights.unsqueeze(2)
        return F.elu(sum_by_target(messages, targets, nodes).flatten(1)) + x


class GraphAttention(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(GraphAttentionBlock(width) for _ in range(depth))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, nodes: Tensor, sources: Tensor, targets: Tensor, labels: Tensor) -> Tensor:
        for block in self.blocks:
            nodes = block(nodes, sources, targets)
        return F.cross_entropy(self.head(nodes), labels)


TIME_WIDTH = 64


def sinusoids(times: Tensor) -> Tensor:
    count = TIME_WIDTH // 2
    frequencies = (torch.arange(count, dtype=times.dtype) * (-math.log(1e4) / count)).exp()
    angles = times.unsqueeze(1) * frequencies
    return torch.cat([angles.sin(), angles.cos()], 1)


class UNetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(8, inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.film = nn.Linear(TIME_WIDTH, 2 * outputs)
        self.norm2 = nn.GroupNorm(8, outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.film(time).reshape(len(x), -1, 1, 1).chunk(2, 1)
        y: Tensor = self.norm2(self.conv1(F.silu(self.norm1(x))))
        y = self.conv2(F.silu(y * (scale + 1) + shift)) + self.shortcut(x)
        return y


class UNetAttention(nn.Module):
    HEADS = 4

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(8, channels)
        self.qkv = nn.Conv2d(channels, 3 * channels, 1)
        self.out = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        head_width = x.shape[1] // self.HEADS
        query, key, value = self.qkv(self.norm(x)).reshape(len(x), 3 * self.HEADS, head_width, -1).chunk(3, 1)
        weights = (torch.einsum("bhci,bhcj->bhij", query, key) / math.sqrt(head_width)).softmax(3)
        y: Tensor = self.out(torch.einsum("bhij,bhcj->bhci", weights, value).reshape(x.shape))
        # The sum takes the memory format of its first term.
        return x + y


def unet_level(channels: int) -> nn.ModuleDict:
    layers = {
        "down": UNetBlock(channels, channels),
        "shrink": nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1),
        "grow": nn.Conv2d(2 * channels, channels, 3, padding=1),
        "up": UNetBlock(2 * channels, channels),
    }
    return nn.ModuleDict(layers)


class UNet(nn.Module):
    TIMES = 1000

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.time = nn.Linear(TIME_WIDTH, TIME_WIDTH)
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.levels = nn.ModuleList(unet_level(width << level) for level in range(depth))
        self.middle = UNetBlock(width << depth, width << depth)
        self.attention = UNetAttention(width << depth)
        self.norm = nn.GroupNorm(8, width)
        self.head = nn.Conv2d(width, 3, 3, padding=1)

    def predict(self, noisy: Tensor, times: Tensor) -> Tensor:
        levels: list[Any] = list(self.levels)
        time = F.silu(self.time(sinusoids(times).to(noisy.dtype)))
        x: Tensor = self.stem(noisy)
        skips = []
        for level in levels:
            skips.append(level.down(x, time))
            x = level.shrink(skips[-1])
        x = self.attention(self.middle(x, time))
        for level in reversed(levels):
            x = level.grow(F.interpolate(x, scale_factor=2))
            x = torch.cat([x, skips.pop()], 1)
            x = level.up(x, time)
        x = self.head(F.silu(self.norm(x)))
        return x

    def forward(self, images: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        times = times.to(torch.promote_types(images.dtype, torch.float32))
        angles = (times * (math.pi / 2 / self.TIMES)).to(images.dtype).reshape(-1, 1, 1, 1)
        return F.mse_loss(self.predict(images * angles.cos() + noise * angles.sin(), times), noise)


class Policy(nn.Module):
    FEATURES = 64
    ACTIONS = 18
    CLIP = 0.2
    VALUE_WEIGHT = 0.5
    ENTROPY_WEIGHT = 0.01

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.trunk = nn.ModuleList(nn.Linear(width if index else self.FEATURES, width) for index in range(depth))
        self.actor = nn.Linear(width, self.ACTIONS)
        self.critic = nn.Linear(width, 1)

    def forward(
        self, states: Tensor, actions: Tensor, old_log_probs: Tensor, advantages: Tensor, returns: Tensor
    ) -> Tensor:
        x = states
        for layer in self.trunk:
            x = layer(x).tanh()
        log_probs: Tensor = self.actor(x).log_softmax(1)

        advantages = (advantages - advantages.mean(0)) / (advantages.var(0).sqrt() + 1e-8)

        ratios = (log_probs.gather(1, actions) - old_log_probs).exp()
        clipped = ratios.clamp(1 - self.CLIP, 1 + self.CLIP) * advantages
        gain = torch.minimum(ratios * advantages, clipped).mean()
        entropy = -(log_probs.exp() * log_probs).sum(1).mean()
        value_error: Tensor = (self.critic(x) - returns).square().mean()
        return value_error * self.VALUE_WEIGHT - gain - entropy * self.ENTROPY_WEIGHT


class TransformerBlock(nn.Module):
    HEADS = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        qkv = self.qkv(self.norm1(x)).reshape(batch, tokens, 3 * self.HEADS, -1).transpose(1, 2).chunk(3, 1)
        x = self.out(F.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)) + x
        x = self.down(F.gelu(self.up(self.norm2(x)))) + x
        return x


class VisionTransformer(nn.Module):
    PATCH = 8
    PATCHES = 64
    PROTOTYPES = 1024

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.class_token = parameter(1, 1, width)
        self.positions = parameter(1 + self.PATCHES, width)
        self.prototypes = parameter(self.PROTOTYPES, width)
        self.patches = nn.Conv2d(3, width, self.PATCH, stride=self.PATCH)
        self.blocks = nn.Sequential(*(TransformerBlock(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, width)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        x = self.blocks(torch.cat([self.class_token.expand(len(images), 1, -1), patches], 1) + self.positions)
        features = F.normalize(self.head(self.norm(x[:, 0])), dim=1)
        return F.linear(features, F.normalize(self.prototypes, dim=1))


class Dino(nn.Module):
    STUDENT_TEMPERATURE = 0.1
    TEACHER_TEMPERATURE = 0.04

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.student = VisionTransformer(width, depth)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            cosines = self.teacher(images)
            targets = ((cosines - cosines.mean(0)) / self.TEACHER_TEMPERATURE).softmax(1).roll(len(images) // 2, 0)
        log_shares = (self.student(images) / self.STUDENT_TEMPERATURE).log_softmax(1)
        loss: Tensor = -(log_shares * targets).sum(1).mean()
        return loss
