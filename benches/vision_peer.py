"""PyTorch's side of the vision benchmark."""

from typing import Any

import torch
import torch.nn.functional as F
from peer import Call, Prepared, serve_turns
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

CLASSES = 10


def unit(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


def plain() -> list[nn.Module]:
    layers = unit(3, 32, 3)
    for inputs, outputs in [(32, 64), (64, 128), (128, 128)]:
        layers += [*unit(inputs, outputs, 3), nn.MaxPool2d(2)]
    return [*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, CLASSES)]


def separable() -> list[nn.Module]:
    layers = unit(3, 32, 3, 2)
    for inputs, outputs, stride in [(32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2)]:
        layers += unit(inputs, inputs, 3, stride, inputs) + unit(inputs, outputs, 1)
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, CLASSES)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.main = nn.Sequential(*unit(inputs, outputs, 3, outputs // inputs), *unit(outputs, outputs, 3)[:2])
        self.shortcut = nn.Sequential(*(unit(inputs, outputs, 1, 2)[:2] if outputs > inputs else []))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.main(x)
        return y.add_(self.shortcut(x)).relu_()


def resnet() -> list[nn.Module]:
    layers = [*unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]:
        layers += [Block(inputs, outputs), Block(outputs, outputs)]
    return [*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]


def arranged(x: Tensor, channels_last: bool) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def arrange_weights(model: nn.Module, channels_last: bool) -> None:
    for parameter in model.parameters():
        parameter.data = arranged(parameter.data, channels_last and parameter.dim() > 2)


def network_step(work: dict[str, Any], channels_last: bool) -> tuple[Call, float]:
    """With the step comes the number of operations in its products."""
    model = nn.Sequential(*{"Plain": plain, "Separable": separable, "ResNet": resnet}[work["network"]]())
    arrange_weights(model.train(work["training"]), channels_last)
    x = arranged(torch.randn(work["batch"], 3, work["size"], work["size"]), channels_last)
    targets = torch.arange(work["batch"]) % CLASSES
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step() -> None:
        optimiser.zero_grad()
        torch.autograd.backward(F.cross_entropy(model(x), targets))
        optimiser.step()

    def forward_operations(part: nn.Module) -> float:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            part(x[:1])
        return float(counter.get_total_flops() * len(x))

    forward = forward_operations(model)
    if not work["training"]:
        return torch.inference_mode()(lambda: model(x)), forward
    # Each gradient takes as many, and the images need none.
    return step, 3 * forward - forward_operations(model[0])


def critic_step(work: dict[str, Any], channels_last: bool) -> tuple[Call, float]:
    critic = nn.Sequential(*(getattr(nn, layer.pop("type"))(**layer) for layer in work["critic"]["layers"]))
    for layer in critic:
        if isinstance(layer, nn.Conv2d):
            arrange_weights(layer, channels_last)
    real, fake = (arranged(torch.randn(work["batch"], 3, 32, 32), channels_last) for _ in range(2))
    optimiser = torch.optim.AdamW(critic.parameters(), lr=1e-6, fused=True)

    def step() -> None:
        optimiser.zero_grad()
        between = torch.lerp(fake, real, torch.rand(work["batch"], 1, 1, 1)).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slopes.flatten(1).norm(dim=1) - 1).square().mean()
        torch.autograd.backward((critic(fake) - critic(real)).mean() + 10 * penalty)
        optimiser.step()

    return step, float("nan")


def layer_step(work: dict[str, Any], channels_last: bool) -> tuple[Call, float]:
    dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[work["dtype"]]
    layer = getattr(nn, work["layer"].pop("type"))(**work["layer"]).to(dtype)
    arrange_weights(layer, channels_last)
    x = arranged(torch.randn(work["shape"], dtype=dtype), channels_last).requires_grad_()
    upstream = arranged(torch.randn(layer(x).shape, dtype=dtype), channels_last)
    return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], upstream), float("nan")


def prepare(work: dict[str, Any], variant: str) -> Prepared:
    make = network_step if "network" in work else critic_step if "critic" in work else layer_step
    step, operations = make(work, variant == "channels last")
    return Prepared([step], operations)


if __name__ == "__main__":
    serve_turns(prepare)
