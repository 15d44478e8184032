"""PyTorch's side of the recipe benchmark."""

import inspect
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from peer import Call, Prepared, serve_turns
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

CLASSES = 10


def options_of(config: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in config.items() if key != "type"}
    return {key: torch.tensor(value) if isinstance(value, list) else value for key, value in fields.items()}


def module_of(config: dict[str, Any]) -> nn.Module:
    module: nn.Module = getattr(nn, config["type"])(**options_of(config))
    return module


def optimiser_steps(work: dict[str, Any]) -> list[Call]:
    """One for each form that the optimiser has."""
    dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[work["dtype"]]
    weights = [torch.randn(work["side"], work["side"], dtype=dtype, requires_grad=True) for _ in range(work["tensors"])]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimiser = getattr(torch.optim, work["optimiser"]["type"].removesuffix("8bit"))
    forms = [{}, *({form: True} for form in ("foreach", "fused") if form in inspect.signature(optimiser).parameters)]
    return [optimiser(weights, **options_of(work["optimiser"]), **form).step for form in forms]


def loss_step(work: dict[str, Any]) -> Call:
    loss = module_of(work["loss"])
    samples, classes = work["shape"]
    x = torch.randn(samples, classes).sigmoid().requires_grad_()
    target = torch.arange(samples) % classes if work["has_indices"] else torch.randn(samples, classes).sigmoid()
    return lambda: torch.autograd.grad(loss(x, target), x)


def recurrent_step(work: dict[str, Any]) -> Call:
    layer = module_of(work["layer"])
    head = nn.Linear(work["outputs"], CLASSES)
    x = torch.randn(work["length"], work["batch"], work["width"])
    targets = torch.arange(work["length"] * work["batch"]) % CLASSES
    optimiser = torch.optim.AdamW([*layer.parameters(), *head.parameters()], lr=1e-6, fused=True)

    def step() -> None:
        optimiser.zero_grad()
        torch.autograd.backward(F.cross_entropy(head(layer(x)[0]).flatten(0, 1), targets))
        optimiser.step()

    return step


def composed_forward(work: dict[str, Any], layer: nn.Module, x: list[Tensor]) -> Callable[[], Tensor]:
    shape = work.get("ids", [])

    def ids_below(count: int) -> Tensor:
        return (torch.arange(math.prod(shape)) * 7919 % count).reshape(shape)

    match work["name"]:
        case "MaxUnpool2d":
            return lambda: layer(*F.max_pool2d(x[0], **work["options"], return_indices=True))
        case "RNN":
            return lambda: layer(x[0])[0]
        case "LSTMCell":
            sequence = x[0].detach()
            return lambda: reduce(lambda state, step: layer(step, state), sequence[1:], layer(sequence[0]))[0]
        case "LSTM":
            lengths = len(x[0]) - 2 * torch.arange(x[0].shape[1])
            return lambda: pad_packed_sequence(layer(pack_padded_sequence(x[0], lengths))[0])[0]
        case "CTCLoss":
            steps, batch, classes = x[0].shape
            targets = ids_below(classes - 1) + 1
            return lambda: layer(x[0].log_softmax(-1), targets, [steps] * batch, [shape[1]] * batch)
        case "EmbeddingBag":
            rest = [ids_below(work["options"]["num_embeddings"])]
        case "MultiMarginLoss":
            rest = [ids_below(x[0].shape[1])]
        case _:
            rest = [ids_below(2) * 2.0 - 1] if shape else []
    return lambda: layer(*x, *rest)


def composed_step(work: dict[str, Any]) -> Call:
    layer = getattr(nn, work["name"])(**work["options"])
    inputs = [torch.randn(shape).sigmoid().requires_grad_() for shape in work["inputs"]]
    forward = composed_forward(work, layer, inputs)
    upstream = torch.randn(forward().shape)
    tracked = [*inputs, *layer.parameters()]
    return lambda: torch.autograd.grad((forward() * upstream).sum(), tracked, allow_unused=True)


def prepare(work: dict[str, Any], _variant: None) -> Prepared:
    if "optimiser" in work:
        return Prepared(optimiser_steps(work))
    make = composed_step if "name" in work else loss_step if "loss" in work else recurrent_step
    return Prepared([make(work)])


if __name__ == "__main__":
    serve_turns(prepare)
