"""PyTorch's side of the kernels benchmark. It answers each line of JSON on standard input with a time."""

import json
import sys
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peer import Call, median_seconds
from torch import Tensor

aten = torch.ops.aten
SOFTMAX_DIMS = {"softmax": -1, "softmax down columns": 0}


def forward_call(op: str, x: Tensor) -> Call:
    """Goes straight to the C++ bindings, which leaves out as much of Python as can be."""
    if op == "swiglu":
        up = torch.randn_like(x)
        return lambda: F.silu(x) * up
    if op in ("layer_norm", "rms_norm"):
        parameters = [torch.randn(x.shape[-1]) for _ in range(2 if op == "layer_norm" else 1)]
        return partial(getattr(torch, op), x, x.shape[-1:], *parameters, eps=1e-5)
    if op in SOFTMAX_DIMS:
        return partial(torch.softmax, x, SOFTMAX_DIMS[op])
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
    if op in SOFTMAX_DIMS:
        return partial(torch._softmax_backward_data, grad, x.softmax(SOFTMAX_DIMS[op]), SOFTMAX_DIMS[op], x.dtype)
    extra = {"leaky_relu": (0.01, False), "hardtanh": (-1.0, 1.0)}.get(op, ())
    return partial(getattr(aten, f"{op}_backward").default._op, grad, x.tanh() if op == "tanh" else x, *extra)


def kernel(request: dict[str, Any]) -> float:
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
    return median_seconds(request["budget"], call)


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    print(flush=True)
    for line in sys.stdin:
        print(kernel(json.loads(line)), flush=True)
