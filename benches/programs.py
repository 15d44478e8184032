"""Times whole programs under each instruction set, and writes their tables in docs/performance.md. Linux only."""

import math
import os
import random
import re
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PAGE = Path("docs/performance.md")
# By default PyTorch spends much of its time on the page faults of fresh tensors.
KEEP_FREED_MEMORY = ["env", f"MALLOC_MMAP_THRESHOLD_={1 << 32}", f"MALLOC_TRIM_THRESHOLD_={1 << 34}"]


@dataclass(frozen=True)
class Simd:
    """An instruction set, and the variables that hold both candle-tune and PyTorch to it."""

    name: str
    variables: tuple[str, ...]

    def holding(self, command: list[str]) -> list[str]:
        return ["env", *self.variables, *command]

    def suits_pytorch_in(self, dtype: str) -> bool:
        """With AVX2 it has no fast product in bf16."""
        return (self.name, dtype) != ("AVX2", "bf16")


ON_AVX2 = (
    "CANDLE_LAYERS_SIMD=avx2",
    "ATEN_CPU_CAPABILITY=avx2",
    "ONEDNN_MAX_CPU_ISA=AVX2",
    "MKL_ENABLE_INSTRUCTIONS=AVX2",
)
BY_FLAG = {
    "asimd": Simd("NEON", ("CANDLE_LAYERS_SIMD=neon",)),
    "avx2": Simd("AVX2", ON_AVX2),
    "avx512f": Simd("AVX-512", ("CANDLE_LAYERS_SIMD=avx512",)),
}
# The machine's, from the narrowest to the widest.
SETS = [simd for flag, simd in BY_FLAG.items() if flag in Path("/proc/cpuinfo").read_text().split()]


def headings(*columns: str) -> list[str]:
    return [f"{simd.name}: {column}" for simd in SETS for column in columns]


@dataclass
class Usage:
    """NaN where it was not measured."""

    step_seconds: float = math.nan
    mib: float = math.nan


def measure(command: list[str]) -> Usage:
    """This process stays small, so it adds nothing to the child's peak."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    steps = re.search(r"the steps took ([\d.]+) s", printed)
    return Usage(float(steps[1] if steps else "nan"), usage.ru_maxrss / 1024)


def train_on_digits(program: str, simd: Simd, model: str, steps: int, batch: int, length: int, *flags: str) -> Usage:
    """Each digit is a token, so the text fills every step."""
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        text.write_text("".join(random.Random(0).choices("0123456789", k=steps * batch * length + 1)))
        sizes = ["--epochs=1", f"--batch={batch}", f"--length={length}", f"--out={scratch}/out"]
        return measure(simd.holding([program, "train", model, str(text), *sizes, *flags]))


def times_of_output(command: list[str]) -> list[float]:
    """When each piece of a program's output arrived."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as child:
        assert child.stdout
        times = []
        while child.stdout.read(4096):
            times.append(time.perf_counter())
    assert child.returncode == 0, command
    return times


def highest_peak(usages: list[Usage]) -> float:
    return max((usage.mib for usage in usages if not math.isnan(usage.mib)), default=math.nan)


def figure(value: float) -> str:
    if math.isnan(value):
        return "–"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


class Table:
    """A Markdown table that prints its rows as they come."""

    def __init__(self, *columns: str) -> None:
        self.text = ""
        self.row(*columns)
        self.line("|---|" + "---:|" * (len(columns) - 1))

    def line(self, line: str) -> None:
        print(line, flush=True)
        self.text += line + "\n"

    def row(self, *cells: str | float) -> None:
        self.line("| " + " | ".join(cell if isinstance(cell, str) else figure(cell) for cell in cells) + " |")

    def publish(self, name: str) -> None:
        """Puts it between the page's two `<!-- name -->` lines."""
        marker = f"<!-- {name} -->\n"
        before, _, after = PAGE.read_text().split(marker)
        PAGE.write_text(marker.join([before, self.text, after]))
