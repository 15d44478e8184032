"""PyTorch's side of the recipe benchmark."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from peer import Call, Prepared, serve_turns
from torch import nn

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
    optimiser = getattr(torch.optim, work["optimiser"]["type"])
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


def prepare(work: dict[str, Any], _variant: None) -> Prepared:
    if "optimiser" in work:
        return Prepared(optimiser_steps(work))
    return Prepared([loss_step(work) if "loss" in work else recurrent_step(work)])


if __name__ == "__main__":
    serve_turns(prepare)
