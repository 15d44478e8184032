"""An epoch of LoRA on SmolLM2-135M-Instruct in candle-tune, TRL and mlx-lm, one after another. Linux only.

Usage: tune.py THE_PROGRAM [--no-mlx]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, HELD_OUT = 400, 100
BATCH, RATE, WARMUP, RANK, ALPHA = 8, 2e-3, 2, 8, 16
# By default PyTorch spends much of its time on the page faults of fresh tensors.
KEEP_FREED_MEMORY = ["env", f"MALLOC_MMAP_THRESHOLD_={1 << 32}", f"MALLOC_TRIM_THRESHOLD_={1 << 34}"]
PEERS = [sys.executable, str(Path(__file__).with_name("tune_peers.py"))]


@dataclass
class Usage:
    step_seconds: float
    whole_seconds: float
    mib: int


def measure(command: list[str]) -> Usage:
    """This process stays small, so it adds nothing to the child's peak."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    steps = re.search(r"the steps took ([\d.]+) s", printed)
    return Usage(float(steps[1] if steps else "nan"), time.perf_counter() - start, usage.ru_maxrss // 1024)


def write_chats(path: Path, count: int, seed: int) -> str:
    path.write_bytes(subprocess.check_output(["scripts/write-dates", str(count), str(seed)]))
    return str(path)


def in_order_of(metrics: Path, data: str, path: Path) -> str:
    """The records in the order in which a run took them."""
    records = Path(data).read_text().splitlines(keepends=True)
    steps = map(json.loads, metrics.read_text().splitlines())
    path.write_text("".join(records[line - 1] for step in steps for line in step["lines"]))
    return str(path)


def main(program: str, scratch: Path, has_mlx: bool) -> None:
    data = write_chats(scratch / "train.jsonl", CHATS, 1)
    held_out = write_chats(scratch / "held-out.jsonl", HELD_OUT, 2)
    print("| Program | Steps, s | Whole command, s | Peak, MiB | Held-out loss | Exactly right |")
    print("|---|---:|---:|---:|---:|---:|")

    def row(name: str, before_out: list[str], after_out: list[str]) -> Path:
        out = tempfile.mkdtemp(dir=scratch)
        usage = measure([*before_out, out, *after_out])
        score = subprocess.check_output([program, "eval", MODEL, held_out, "--adapter", out, "--accuracy"], text=True)
        loss, right = re.findall(r"loss ([\d.]+).*accuracy ([\d.]+%)", score, re.DOTALL)[0]
        times = f"{usage.step_seconds:.0f} | {usage.whole_seconds:.0f}"
        print(f"| {name} | {times} | {usage.mib:,} | {loss} | {right} |", flush=True)
        return Path(out)

    settings = {"batch": BATCH, "lr": RATE, "warmup": WARMUP, "lora-rank": RANK, "lora-alpha": ALPHA, "epochs": 1}
    ours = [
        program,
        "train",
        MODEL,
        data,
        "--lora",
        *(f"--{name}={value}" for name, value in settings.items()),
        "--out",
    ]
    batches = in_order_of(row("candle-tune", ours, []) / "metrics.jsonl", data, scratch / "ordered.jsonl")
    trl = [*PEERS, "trl", MODEL, batches]
    row("TRL", trl, ["same-batches"])
    row("TRL, with glibc told to keep freed memory", [*KEEP_FREED_MEMORY, *trl], ["same-batches"])
    row("TRL, with checkpointing", trl, ["same-batches", "recompute"])
    row("candle-tune, `--recompute`", ours, ["--recompute"])
    row("candle-tune, `--dtype bf16`", ours, ["--dtype=bf16"])
    row("TRL's defaults: bf16, checkpointing, its own order", [*PEERS, "trl", MODEL, data], ["recompute", "bf16"])
    if has_mlx:
        row("mlx-lm", [*PEERS, "mlx", MODEL, data], [str(CHATS // BATCH)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder), "--no-mlx" not in sys.argv)
