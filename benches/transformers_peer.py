"""PyTorch's side of the transformers benchmark."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from peer import Call, Prepared, serve_turns
from torch import Tensor, nn

WIDTH = 256
CLASSES = 10


def encoder_step(work: dict[str, Any], wrap: Callable[[nn.Module], nn.Module] = lambda model: model) -> Call:
    options = {"dropout": work["dropout"], "activation": "gelu", "batch_first": True, "norm_first": True}
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 1024, **options) for _ in range(4)]
    model = wrap(nn.Sequential(*layers, nn.Linear(WIDTH, CLASSES)))
    x = torch.randn(work["batch"], work["length"], WIDTH)
    targets = torch.arange(work["batch"] * work["length"]) % CLASSES
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step() -> None:
        optimiser.zero_grad()
        torch.autograd.backward(F.cross_entropy(model(x).flatten(0, 1), targets))
        optimiser.step()

    return step


def make_mask(kind: str | None, heads: int, keys: int) -> Tensor | None:
    match kind:
        case "padding":
            return (torch.arange(keys) < keys * 3 // 4).reshape(1, 1, 1, keys)
        case "causal":
            return torch.ones(keys, keys, dtype=torch.bool).tril()
        case "learnt":
            return torch.randn(1, heads, keys, keys, requires_grad=True)
    return None


def attention_step(work: dict[str, Any]) -> Call:
    batch, heads, queries, size = work["shape"]
    keys = work["cached_keys"] or queries
    dtype = {None: torch.float32, "bf16": torch.bfloat16, "f64": torch.float64}[work["dtype"]]
    query, key, value = (
        torch.randn(batch, heads, n, size, dtype=dtype).requires_grad_() for n in (queries, keys, keys)
    )
    upstream = torch.randn_like(query)
    mask = make_mask(work["mask"], heads, keys)
    tracked = [x for x in (query, key, value, mask) if x is not None and x.requires_grad]
    options = work["options"]

    def forward() -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, mask, options["dropout_p"], options["is_causal"])

    if work["cached_keys"]:
        return torch.inference_mode()(forward)
    return lambda: torch.autograd.grad(forward(), tracked, upstream)


if __name__ == "__main__":
    serve_turns(lambda work, _: Prepared([attention_step(work) if "shape" in work else encoder_step(work)]))
