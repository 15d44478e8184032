"""An epoch of LoRA on SmolLM2-135M-Instruct in candle-tune, TRL and mlx-lm, one after another.

Usage: tune.py THE_PROGRAM
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from programs import KEEP_FREED_MEMORY, SETS, Simd, Table, Usage, headings, highest_peak, measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS, HELD_OUT = 160, 100
BATCH, RATE, WARMUP, RANK, ALPHA = 8, 2e-3, 2, 8, 16
PEERS = [sys.executable, str(Path(__file__).with_name("tune_peers.py"))]


def write_chats(path: Path, count: int, seed: int) -> str:
    path.write_bytes(subprocess.check_output(["scripts/write-dates", str(count), str(seed)]))
    return str(path)


def in_order_of(metrics: Path, data: str, path: Path) -> str:
    """The records in the order in which a run took them."""
    records = Path(data).read_text().splitlines(keepends=True)
    steps = map(json.loads, metrics.read_text().splitlines())
    path.write_text("".join(records[line - 1] for step in steps for line in step["lines"]))
    return str(path)


def main(program: str, scratch: Path) -> None:
    data = write_chats(scratch / "train.jsonl", CHATS, 1)
    held_out = write_chats(scratch / "held-out.jsonl", HELD_OUT, 2)
    table = Table("Program", *headings("steps, s"), "Peak, MiB", "Held-out loss", "Exactly right")

    def row(name: str, before_out: list[str], after_out: list[str], sets: list[Simd] = SETS) -> Path:
        """It scores the adapter of the last set."""
        usages = dict.fromkeys(SETS, Usage())
        for simd in sets:
            out = tempfile.mkdtemp(dir=scratch)
            usages[simd] = measure(simd.holding([*before_out, out, *after_out]))
        score = subprocess.check_output([program, "eval", MODEL, held_out, "--adapter", out, "--accuracy"], text=True)
        loss, right = re.findall(r"loss ([\d.]+).*accuracy ([\d.]+%)", score, re.DOTALL)[0]
        seconds = (usage.step_seconds for usage in usages.values())
        table.row(name, *seconds, highest_peak(list(usages.values())), loss, right)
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
    row("candle-tune, `--dtype bf16`", ours, ["--dtype=bf16"])
    widest = SETS[-1:]
    if widest[0].suits_pytorch_in("bf16"):
        defaults = "TRL's defaults: bf16, checkpointing, its own order"
        row(defaults, [*PEERS, "trl", MODEL, data], ["recompute", "bf16"], widest)
    row("mlx-lm", [*PEERS, "mlx", MODEL, data], [str(CHATS // BATCH)], widest)
    table.publish("tune")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
