"""Steps of SmolLM2-135M on text in candle-tune, beside a loop on transformers or PEFT.

Usage: tune_steps.py THE_PROGRAM
"""

import math
import sys
import time
from typing import Any

from programs import SETS, Simd, Table, Usage, headings, measure, train_on_digits

from tune import MODEL

STEPS = 4
DESCRIPTIONS = {"--recompute": "recomputed", "--lora": "LoRA"}
# Each row's batch, length, dtype, and other flags.
ROWS: list[tuple[int, int, str, list[str]]] = [
    (2, 128, "f32", []),
    (1, 1024, "f32", []),
    (1, 1024, "bf16", []),
    (1, 1024, "f32", ["--lora"]),
    (1, 1024, "f32", ["--lora", "--recompute"]),
    (1, 1024, "bf16", ["--lora"]),
]


def peer(batch: str, length: str, dtype: str, *flags: str) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    dtypes = {"f32": torch.float32, "bf16": torch.bfloat16}
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtypes[dtype])
    if "--recompute" in flags:
        model.gradient_checkpointing_enable()
    if "--lora" in flags:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", r=8, lora_alpha=16))
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    tokens = torch.randint(1000, (int(batch), int(length) + 1))
    optimiser = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    start = time.perf_counter()
    for _ in range(STEPS):
        logits = model(tokens[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        torch.autograd.backward(loss)
        del logits
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
    print(f"the steps took {time.perf_counter() - start:.2f} s")


def compare(program: str, simd: Simd, row: tuple[int, int, str, list[str]]) -> tuple[Usage, Usage]:
    batch, length, dtype, flags = row
    ours = train_on_digits(program, simd, MODEL, STEPS, batch, length, f"--dtype={dtype}", *flags)
    if not simd.suits_pytorch_in(dtype):
        return ours, Usage()
    return ours, measure(simd.holding([sys.executable, __file__, "peer", str(batch), str(length), dtype, *flags]))


def main(program: str) -> None:
    table = Table("Step", *headings("tokens/s", "× the peer's speed"), "MiB", "× the peer's memory")
    for row in ROWS:
        batch, length, dtype, flags = row
        name = ", ".join([f"{batch} × {length:,} tokens", dtype, *(DESCRIPTIONS[flag] for flag in flags)])
        speeds = []
        peaks = []
        for simd in SETS:
            ours, theirs = compare(program, simd, row)
            speeds += [STEPS * batch * length / ours.step_seconds, theirs.step_seconds / ours.step_seconds]
            if simd.suits_pytorch_in(dtype):
                peaks.append((ours.mib / theirs.mib, ours.mib))
        ratio, mib = max(peaks, default=(math.nan, ours.mib))
        table.row(name, *speeds, mib, ratio)
    table.publish("tune steps")


if __name__ == "__main__":
    peer(*sys.argv[2:]) if sys.argv[1] == "peer" else main(sys.argv[1])
