"""PyTorch's side of the functions benchmark. It answers each line of JSON on standard input with a cell's seconds.

Usage: functions_peer.py THREADS
"""

import json
import math
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from peer import Call, median_seconds
from torch import Tensor

DRAWS = torch.rand((2 << 24) + 1024, generator=torch.Generator().manual_seed(0))
HALF = torch.tensor(0.5)

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "neg": torch.neg,
    "abs": torch.abs,
    "sqr": torch.square,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "recip": torch.reciprocal,
    "exp": torch.exp,
    "expm1": torch.expm1,
    "log": torch.log,
    "log1p": torch.log1p,
    "sin": torch.sin,
    "cos": torch.cos,
    "erf": torch.erf,
    "powf": lambda x: x.pow(1.7),
    # One kernel, where `x * 1.5 + 0.5` would be two.
    "affine": lambda x: torch.add(HALF, x, alpha=1.5),
    "to_dtype": Tensor.bfloat16,
    "contiguous": Tensor.contiguous,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "pow": torch.pow,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "clamp by numbers": lambda x: x.clamp(-1.0, 1.0),
    "clamp by tensors": torch.clamp,
    "where_cond": torch.where,
    "masked_fill": lambda x, mask: x.masked_fill(mask, 0.5),
    "matmul": torch.matmul,
    "linear": lambda weight, bias, x: F.linear(x, weight, bias),
    "einsum": lambda a, b: torch.einsum("ij,kj->ik" if a.dim() == 2 else "bij,bkj->bik", a, b),
    "sum": lambda x: x.sum(1),
    "sum_keepdim": lambda x: x.sum(0, keepdim=True),
    "sum_all": torch.sum,
    "mean": lambda x: x.mean(1),
    "mean_keepdim": lambda x: x.mean(0, keepdim=True),
    "mean_all": torch.mean,
    "max": lambda x: x.amax(1),
    "max_keepdim": lambda x: x.amax(0, keepdim=True),
    "max_all": torch.amax,
    "min": lambda x: x.amin(1),
    "min_keepdim": lambda x: x.amin(0, keepdim=True),
    "min_all": torch.amin,
    "var": lambda x: x.var(1),
    "var_keepdim": lambda x: x.var(0, keepdim=True),
    "norm": torch.linalg.vector_norm,
    "vector_norm": lambda x: torch.linalg.vector_norm(x, 2, 1),
    "vector_norm_keepdim": lambda x: torch.linalg.vector_norm(x, 2, 0, keepdim=True),
    "log_sum_exp": lambda x: x.logsumexp(1),
    "cumsum": lambda x: x.cumsum(1),
    "normalize": F.normalize,
    "cosine_similarity": torch.cosine_similarity,
    "gather": lambda ids, x: x.gather(1, ids),
    "index_select": lambda ids, x: x.index_select(0, ids),
    "scatter": lambda x, ids, source: x.scatter(1, ids, source),
    "scatter_add": lambda x, ids, source: x.scatter_add(1, ids, source),
    "index_add": lambda x, ids, source: x.index_add(0, ids, source),
    "sort_last_dim": lambda x: x.sort().values,
    "topk": lambda x: x.topk(8, 1).values,
    "cat": lambda *parts: torch.cat(parts, 1),
    "stack": lambda *parts: torch.stack(parts),
    "repeat": lambda x: x.repeat(2, 1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(5, 1),
    "unfold": lambda x: x.unfold(1, 4, 2),
    "tril": torch.tril,
    "triu": torch.triu,
    "pad, constant": lambda x: F.pad(x, (2, 2)),
    "pad, reflect": lambda x: F.pad(x, (2, 2), "reflect"),
    "pad, replicate": lambda x: F.pad(x, (2, 2), "replicate"),
    "pad, circular": lambda x: F.pad(x, (2, 2), "circular"),
    "sum over (1, 2), forward": lambda x: x.sum((1, 2)),
    "mul by channel, forward and backward": torch.mul,
}

VALUES: dict[str, Callable[[Tensor], Tensor]] = {
    "Signed": lambda uniform: 4 * uniform - 2,
    "Positive": lambda uniform: uniform + 0.5,
    "Mask": lambda uniform: uniform > 0.5,
    "Ids": lambda uniform: (uniform * uniform.shape[-1]).long(),
    "Permutations": Tensor.argsort,
}


def sample(values: str, shape: list[int], seed: int) -> Tensor:
    return VALUES[values](DRAWS[seed : seed + math.prod(shape)].view(shape))


def operand(values: str, shape: list[int], layout: str, seed: int, is_tracked: bool) -> tuple[Tensor, Tensor]:
    """The tensor that a gradient is due to, and the view of it that the function takes."""
    leaf = sample(values, shape[-1:] if layout == "Broadcast" else shape, seed)
    if layout == "Transposed":
        leaf = leaf.mT if leaf.is_floating_point() else leaf.mT.contiguous().mT
    leaf.requires_grad_(is_tracked and leaf.is_floating_point())
    return leaf, leaf.expand(shape) if layout == "Broadcast" else leaf


def step(name: str, operands: list[dict[str, Any]], has_backward: bool) -> Call:
    function = FUNCTIONS[name]
    pairs = [operand(**fields, seed=seed, is_tracked=has_backward) for seed, fields in enumerate(operands)]
    leaves, inputs = [leaf for leaf, _ in pairs if leaf.requires_grad], [view for _, view in pairs]
    if not has_backward:
        return lambda: function(*inputs)
    y = function(*inputs)
    upstream = sample("Signed", list(y.shape), len(inputs)).to(y.dtype)
    return lambda: torch.autograd.grad(function(*inputs), leaves, upstream)


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    print(flush=True)
    # A cell's turns come one after another, and share its operands.
    prepared = lru_cache(maxsize=1)(lambda cell: step(**json.loads(cell)))
    for line in sys.stdin:
        request = json.loads(line)
        print(median_seconds(request["budget"], prepared(json.dumps(request["cell"]))), flush=True)


if __name__ == "__main__":
    main()
