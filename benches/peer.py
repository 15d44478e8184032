"""What PyTorch's sides of the benchmarks share. Each takes the number of threads as its argument."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], object]
# Muon takes minutes on a CPU that has no bf16, and is then timed once.
LONGEST_REPEATED = 30.0


def median_seconds(budget: float, call: Call) -> float:
    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return time.perf_counter() - start

    if (first := batch(1)) > LONGEST_REPEATED:
        return first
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


def adamw_step(model: torch.nn.Module, loss: Callable[[], Tensor], lr: float = 1e-6) -> Call:
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr, fused=True)

    def step() -> None:
        optimiser.zero_grad()
        torch.autograd.backward(loss())
        optimiser.step()

    return step


@dataclass
class Prepared:
    """The ways to take a step, of which the fastest counts, and its operations in products."""

    steps: list[Call]
    operations: float = float("nan")


def serve_turns(prepare: Callable[[Any, Any], Prepared]) -> None:
    """The first line has the work and its variant, and each later one the seconds of a turn."""
    torch.set_num_threads(int(sys.argv[1]))
    torch.manual_seed(0)
    # The first optimiser imports much of PyTorch, which is no part of a step's memory.
    torch.optim.AdamW([torch.zeros(1)])
    request = json.loads(sys.stdin.readline())
    prepared = prepare(request["work"], request["variant"])
    print(prepared.operations, flush=True)
    for line in sys.stdin:
        clear_refs = Path("/proc/self/clear_refs")
        if clear_refs.exists():
            clear_refs.write_text("5")
        before = memory_mib("VmRSS")
        seconds = min(median_seconds(float(line), step) for step in prepared.steps)
        print(seconds, memory_mib("VmHWM") - before, flush=True)
