"""PyTorch's side of the benchmarks. It answers each line of JSON on standard input with a line of figures.

Usage: peer.py THREADS
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
Call = Callable[[], object]


def median_seconds(budget: float, call: Call) -> float:
    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return time.perf_counter() - start

    batch(1)
    calls = 1
    while batch(calls) < 1e-3:
        calls *= 2
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        times.append(batch(calls))
    return statistics.median_high(times) / calls


def memory_mib(key: str) -> float:
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(key)), float("nan"))


def forward_call(op: str, x: Tensor) -> Call:
    """Goes straight to the C++ bindings, which leaves out as much of Python as can be."""
    if op == "swiglu":
        up = torch.randn_like(x)
        return lambda: F.silu(x) * up
    if op in ("layer_norm", "rms_norm"):
        parameters = [torch.randn(x.shape[-1]) for _ in range(2 if op == "layer_norm" else 1)]
        return partial(getattr(torch, op), x, x.shape[-1:], *parameters, eps=1e-5)
    if op == "softmax":
        return partial(torch.softmax, x, -1)
    if op == "rrelu":
        return partial(torch.rrelu, x, training=True)
    return partial(getattr(torch._C._nn, op, None) or getattr(torch, op), x)


def backward_call(op: str, x: Tensor) -> Call:
    grad, weight = torch.randn_like(x), torch.randn(x.shape[-1])
    if op == "swiglu":
        up, gate = torch.randn_like(x), F.silu(x)
        return lambda: (aten.silu_backward.default(grad * up, x), grad * gate)
    if op == "layer_norm":
        _, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, weight, 1e-5)
        kernel = aten.native_layer_norm_backward.default
        return partial(kernel, grad, x, weight.shape, mean, rstd, weight, weight, [True] * 3)
    if op == "rms_norm":
        # On the CPU, PyTorch has no one kernel for this.
        y = F.rms_norm(x.requires_grad_(), weight.shape, weight.requires_grad_(), 1e-5)
        return partial(torch.autograd.grad, y, [x, weight], grad, retain_graph=True)
    if op == "softmax":
        return partial(torch._softmax_backward_data, grad, x.softmax(-1), -1, x.dtype)
    extra = {"leaky_relu": (0.01, False), "hardtanh": (-1.0, 1.0)}.get(op, ())
    return partial(getattr(aten, f"{op}_backward").default._op, grad, x.tanh() if op == "tanh" else x, *extra)


def kernel(request: dict[str, Any]) -> list[float]:
    op, mode = request["op"], request["mode"]
    x = torch.randn(request["shape"]).to(
        {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[request["dtype"]]
    )
    if mode == "Backward":
        call = backward_call(op, x)
    elif mode in ("Autograd", "StockAutograd"):
        forward: Any = forward_call(op, x.requires_grad_())

        def call() -> object:
            y = forward()
            return torch.autograd.grad(y, x, torch.ones_like(y))

    else:
        call = forward_call(op, x.t() if mode == "Transposed" else x)
    return [median_seconds(request["budget"], call)]


def adamw_step(model: torch.nn.Module, loss: Callable[[], Tensor], lr: float = 1e-6) -> Call:
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr, fused=True)

    def step() -> None:
        optimiser.zero_grad()
        torch.autograd.backward(loss())
        optimiser.step()

    return step


def network_step(request: dict[str, Any]) -> Call:
    batch, widths = request["batch"], request["widths"]
    model = torch.nn.Sequential()
    for inputs, outputs in pairwise(widths[:-1]):
        model.append(torch.nn.Linear(inputs, outputs))
        model.extend([torch.nn.LayerNorm(outputs), torch.nn.GELU()] if request["normalised"] else [torch.nn.SiLU()])
    model.append(torch.nn.Linear(*widths[-2:]))
    x, targets = torch.randn(batch, widths[0]), torch.arange(batch) % widths[-1]
    return adamw_step(model, lambda: F.cross_entropy(model(x), targets), request["lr"])


def chain_step(request: dict[str, Any]) -> Call:
    activation = getattr(F, request["activation"])
    x = torch.randn(request["elements"], requires_grad=True)

    def step() -> None:
        x.grad = None
        y = x
        for _ in range(request["depth"]):
            y = activation(y)
        torch.autograd.backward(y.sum())

    return step


def training(request: dict[str, Any]) -> list[float]:
    return seconds_and_memory(request["budget"], network_step(request) if "widths" in request else chain_step(request))


def seconds_and_memory(budget: float, step: Call) -> list[float]:
    """The seconds of a step, and the MiB that the peak has grown by since model and data were made."""
    clear_refs = Path("/proc/self/clear_refs")
    if clear_refs.exists():
        clear_refs.write_text("5")
    before = memory_mib("VmRSS")
    return [median_seconds(budget, step), memory_mib("VmHWM") - before]


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    # The first optimiser imports much of PyTorch, which is no part of a step's memory.
    torch.optim.AdamW([torch.zeros(1)])
    for line in sys.stdin:
        request = json.loads(line)
        print(*(training if "contender" in request else kernel)(request), flush=True)


if __name__ == "__main__":
    main()
