"""PyTorch's side of the networks benchmark."""

from typing import Any

import networks_twins
import torch
from peer import Call, Prepared, adamw_step, serve_turns
from torch import Tensor


def sample(shape: list[int], below: int | None = None, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return torch.randint(below, shape) if below else torch.normal(mean, std, shape)


def training_step(work: dict[str, Any], memory_format: torch.memory_format) -> Call:
    network = getattr(networks_twins, work["network"])(**work["size"]).to(memory_format=memory_format)
    batch = {name: sample(**fields) for name, fields in work["inputs"].items()}
    batch = {name: x.to(memory_format=memory_format) if x.dim() == 4 else x for name, x in batch.items()}
    return adamw_step(network, lambda: network(**batch))


def prepare(work: dict[str, Any], variant: str | None) -> Prepared:
    memory_format = torch.channels_last if variant == "channels last" else torch.contiguous_format
    return Prepared([training_step(work, memory_format)])


if __name__ == "__main__":
    serve_turns(prepare)
