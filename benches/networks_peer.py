"""PyTorch's side of the networks benchmark. It answers one line of JSON on standard input with a line of figures.

Usage: networks_peer.py THREADS
"""

import json
import sys
from typing import Any

import networks_twins
import torch
from peer import Call, adamw_step, seconds_and_memory
from torch import Tensor


def sample(shape: list[int], below: int | None = None, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return torch.randint(below, shape) if below else torch.normal(mean, std, shape)


def training_step(work: dict[str, Any], memory_format: torch.memory_format) -> Call:
    network = getattr(networks_twins, work["network"])(**work["size"]).to(memory_format=memory_format)
    batch = {name: sample(**fields) for name, fields in work["inputs"].items()}
    batch = {name: x.to(memory_format=memory_format) if x.dim() == 4 else x for name, x in batch.items()}
    return adamw_step(network, lambda: network(**batch))


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    torch.manual_seed(0)
    request = json.loads(sys.stdin.readline())
    memory_format = torch.channels_last if request["variant"] == "channels last" else torch.contiguous_format
    print(*seconds_and_memory(request["budget"], training_step(request["work"], memory_format)), flush=True)


if __name__ == "__main__":
    main()
