"""LoRA steps, loading and generation on quantised forms of SmolLM2-360M, beside floats and the peers.

Usage: quantized.py THE_PROGRAM
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise, product
from pathlib import Path

from programs import (
    KEEP_FREED_MEMORY,
    SETS,
    Simd,
    Table,
    Usage,
    headings,
    highest_peak,
    measure,
    times_of_output,
    train_on_digits,
)

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PEERS = [sys.executable, str(Path(__file__).with_name("quantized_peers.py"))]
LENGTH, STEPS, ROUNDS = 512, 2, 2
TOKENS, GENERATION_ROUNDS = 64, 3
DTYPES = ("f32", "bf16")
# An instruction set and a dtype. A table has a column of speeds for each.
Case = tuple[Simd, str]
Contender = Callable[[Simd, str], Usage]
CASES = list(product(SETS, DTYPES))


def train(program: str, simd: Simd, model: str, steps: int, *flags: str) -> Usage:
    return train_on_digits(program, simd, model, steps, 1, LENGTH, "--lora", *flags)


def generation(program: str, model: str, dtype: str, tokens: int) -> list[str]:
    """The model goes on counting, and so never stops early. Each token is a character, which is printed at once."""
    return [program, "generate", model, "1 2 3 4 5 6 7", "--raw", f"--max-tokens={tokens}", f"--dtype={dtype}"]


def tokens_in_a_second(command: list[str]) -> float:
    times = times_of_output(command)
    assert len(times) > TOKENS / 2, command
    return 1 / statistics.median(later - earlier for earlier, later in pairwise(times))


def size_in_mib(folder: str) -> float:
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) / 2**20


def loading_and_generation(program: str, forms: dict[str, str]) -> None:
    # The forms take turns, so that a slow spell of the machine falls on all alike.
    best = dict.fromkeys(product(forms, CASES), 0.0)
    for _ in range(GENERATION_ROUNDS):
        for name, (simd, dtype) in best:
            speed = tokens_in_a_second(simd.holding(generation(program, forms[name], dtype, TOKENS)))
            best[name, (simd, dtype)] = max(best[name, (simd, dtype)], speed)

    speeds = headings("tokens/s in f32", "in bf16")
    table = Table("Generating from", *speeds, "File, MiB", "Peak while loading in f32", "in bf16")
    for name, model in forms.items():
        peaks = (measure(generation(program, model, dtype, 0)).mib for dtype in DTYPES)
        table.row(name, *(best[name, case] for case in CASES), size_in_mib(model), *peaks)
    table.publish("generation")


def steps(program: str, forms: dict[str, str], large: str) -> None:
    table = Table("A LoRA step on 512 tokens", *headings("tokens/s in f32", "in bf16"), "Peak MiB in f32", "in bf16")

    def row(name: str, count: int, usages: dict[Case, Usage]) -> None:
        speeds = (count * LENGTH / usages.get(case, Usage()).step_seconds for case in CASES)
        peaks = (highest_peak([usages.get((simd, dtype), Usage()) for simd in SETS]) for dtype in DTYPES)
        table.row(name, *speeds, *peaks)

    def ours(model: str) -> Contender:
        return lambda simd, dtype: train(program, simd, model, STEPS, f"--dtype={dtype}")

    def peft(*prefix: str) -> Contender:
        command = [*prefix, *PEERS, "peft", forms["NF4"], str(STEPS)]
        return lambda simd, dtype: measure(simd.holding([*command, dtype])) if simd.suits_pytorch_in(dtype) else Usage()

    contenders = {f"candle-tune, {name}": ours(model) for name, model in forms.items()}
    contenders |= {"PEFT, NF4": peft(), "the same, with glibc told to keep freed memory": peft(*KEEP_FREED_MEMORY)}
    rounds: dict[tuple[str, Case], list[Usage]] = {key: [] for key in product(contenders, CASES)}
    for _ in range(ROUNDS):
        for (name, case), usages in rounds.items():
            usages.append(contenders[name](*case))
    for name in contenders:
        row(name, STEPS, {case: min(rounds[name, case], key=lambda usage: usage.step_seconds) for case in CASES})

    widest = SETS[-1]
    row("mlx-lm, 4 bits", 1, {(widest, "f32"): measure([*PEERS, "mlx", forms["4 bits"], "1", "f32"])})
    recomputed = train(program, widest, large, 1, "--recompute", "--dtype=bf16")
    row(f"candle-tune, 7B in 4 bits ({size_in_mib(large):,.0f} MiB), recomputed", 1, {(widest, "bf16"): recomputed})
    table.publish("quantised steps")


def main(program: str, scratch: Path) -> None:
    forms = {name: str(scratch / name) for name in ("bf16", "8 bits", "4 bits", "NF4")}
    measure([*PEERS, "quantize", MODEL, *forms.values()])
    loading_and_generation(program, forms)
    large = str(scratch / "7B")
    measure([*PEERS, "write-7b", forms["4 bits"], large])
    steps(program, forms, large)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
