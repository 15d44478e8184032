"""LoRA steps, loading and generation on quantised forms of SmolLM2-360M, beside floats and the peers. Linux only.

Usage: quantized.py THE_PROGRAM [--no-mlx]
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path

from tune import KEEP_FREED_MEMORY, Usage, measure

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PEERS = [sys.executable, str(Path(__file__).with_name("quantized_peers.py"))]
LENGTH, STEPS, ROUNDS = 512, 3, 3
TOKENS, GENERATION_ROUNDS = 128, 5
DTYPES = ("f32", "bf16")


def write_digits(path: Path, tokens: int) -> str:
    """Each digit is a token."""
    path.write_text("".join(random.Random(0).choices("0123456789", k=tokens + 1)))
    return str(path)


def train(program: str, model: str, steps: int, *flags: str) -> Usage:
    with tempfile.TemporaryDirectory() as scratch:
        text = write_digits(Path(scratch, "text.txt"), steps * LENGTH)
        sizes = ["--epochs=1", "--batch=1", f"--length={LENGTH}", f"--out={scratch}/out"]
        return measure([program, "train", model, text, "--lora", *sizes, *flags])


def generate(program: str, model: str, dtype: str, tokens: int) -> Usage:
    """The model goes on counting, and so never stops early."""
    return measure([program, "generate", model, "1 2 3 4 5 6 7", "--raw", f"--max-tokens={tokens}", f"--dtype={dtype}"])


def size_in_mib(folder: str) -> float:
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) / 2**20


def loading_and_generation(program: str, forms: dict[str, str]) -> None:
    tiny = generate(program, "tune/tests/data/model", "bf16", 0).mib
    print(f"With a model of 50 kB the program peaks at {tiny} MiB.\n")
    print("| Weights | File, MiB | Peak while loading in f32 | in bf16 | Tokens/s in f32 | in bf16 |")
    print("|---|---:|---:|---:|---:|---:|")
    # The forms take turns, so that a slow spell of the machine falls on all alike.
    speeds: dict[tuple[str, str], list[float]] = {(name, dtype): [] for name in forms for dtype in DTYPES}
    for _ in range(GENERATION_ROUNDS):
        for (name, dtype), of_rounds in speeds.items():
            short, long = (generate(program, forms[name], dtype, count).whole_seconds for count in (1, 1 + TOKENS))
            of_rounds.append(TOKENS / (long - short))
    for name, model in forms.items():
        peaks = (f"{generate(program, model, dtype, 0).mib:,}" for dtype in DTYPES)
        medians = (f"{statistics.median(speeds[name, dtype]):.1f}" for dtype in DTYPES)
        print("|", " | ".join([name, f"{size_in_mib(model):.0f}", *peaks, *medians]), "|", flush=True)


def steps(program: str, forms: dict[str, str], has_mlx: bool) -> None:
    def row(name: str, tokens: int, usages: list[list[Usage]]) -> None:
        speeds = (f"{tokens / statistics.median(usage.step_seconds for usage in each):.1f}" for each in usages)
        peaks = (f"{max(usage.mib for usage in each):,}" for each in usages)
        print("|", " | ".join([name, *speeds, *peaks]), "|", flush=True)

    print("\n| A LoRA step | Tokens/s in f32 | in bf16 | Peak MiB in f32 | in bf16 |")
    print("|---|---:|---:|---:|---:|")
    ours: dict[str, list[list[Usage]]] = {name: [[] for _ in DTYPES] for name in forms}
    for _ in range(ROUNDS):
        for name, model in forms.items():
            for usages, dtype in zip(ours[name], DTYPES, strict=True):
                usages.append(train(program, model, STEPS, f"--dtype={dtype}"))
    for name, usages_of_form in ours.items():
        row(f"candle-tune, {name}", STEPS * LENGTH, usages_of_form)

    peft = [*PEERS, "peft", forms["NF4"], str(STEPS)]
    for name, command in (("PEFT, NF4", peft), ("the same, glibc told to keep memory", [*KEEP_FREED_MEMORY, *peft])):
        row(name, STEPS * LENGTH, [[measure([*command, dtype])] for dtype in DTYPES])
    if has_mlx:
        row("mlx-lm, 4 bits", LENGTH, [[measure([*PEERS, "mlx", forms["4 bits"], "1", dtype])] for dtype in DTYPES])


def main(program: str, scratch: Path, has_mlx: bool) -> None:
    forms = {name: str(scratch / name) for name in ("bf16", "8 bits", "4 bits", "NF4")}
    measure([*PEERS, "quantize", MODEL, *forms.values()])
    loading_and_generation(program, forms)
    steps(program, forms, has_mlx)

    large = str(scratch / "7B")
    measure([*PEERS, "write-7b", forms["4 bits"], large])
    usage = train(program, large, 1, "--recompute", "--dtype=bf16")
    print(
        f"\n7 billion random parameters in a file of {size_in_mib(large):,.0f} MiB: one recomputed step in bf16",
        end=" ",
    )
    print(f"takes {usage.step_seconds:.0f} s, and peaks at {usage.mib:,} MiB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder), "--no-mlx" not in sys.argv)
