"""PyTorch's side of the training benchmark."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from peer import Call, Prepared, adamw_step, serve_turns


def network_step(work: dict[str, Any]) -> Call:
    batch, widths = work["batch"], work["widths"]
    model = torch.nn.Sequential()
    for inputs, outputs in pairwise(widths[:-1]):
        model.append(torch.nn.Linear(inputs, outputs))
        model.extend([torch.nn.LayerNorm(outputs), torch.nn.GELU()] if work["normalised"] else [torch.nn.SiLU()])
    model.append(torch.nn.Linear(*widths[-2:]))
    x, targets = torch.randn(batch, widths[0]), torch.arange(batch) % widths[-1]
    return adamw_step(model, lambda: F.cross_entropy(model(x), targets), work["lr"])


def chain_step(work: dict[str, Any]) -> Call:
    activation = getattr(F, work["activation"])
    x = torch.randn(work["elements"], requires_grad=True)

    def step() -> None:
        x.grad = None
        y = x
        for _ in range(work["depth"]):
            y = activation(y)
        torch.autograd.backward(y.sum())

    return step


if __name__ == "__main__":
    serve_turns(lambda work, _: Prepared([network_step(work) if "widths" in work else chain_step(work)]))
