"""Checks the finetune example against transformers, and measures both. Linux only.

Usage: check_finetune.py FOLDER_OF_BUILT_EXAMPLES [--short | --lora]
--short makes fewer checks, and measures nothing. --lora only measures LoRA, beside PEFT.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 5
TEXT = "LICENSE-APACHE"
FIRST_BLOCKS = ["model.embed_tokens", *(f"model.layers.{i}" for i in range(20))]
# Each check's batch, length, frozen layers and other flags. The first is the short form, and spans two chunks.
CHECKS = {
    "every layer, recomputed": (1, 300, [], ["--recompute"]),
    "every layer": (2, 128, [], []),
    "the last 10 blocks": (2, 128, FIRST_BLOCKS, []),
    "every layer, 1,024 tokens": (1, 1024, [], []),
}
# Each row's batch, length, dtype, and other flags.
MEASUREMENTS = [(2, 128, "f32", []), (1, 1024, "f32", []), (1, 1024, "f32", ["--recompute"]), (1, 1024, "bf16", [])]
TWO_TARGETS = "--lora-targets=q_proj,v_proj"
LORA_MEASUREMENTS = [
    (1, 1024, "f32", ["--lora"]),
    (1, 1024, "f32", ["--lora", "--recompute"]),
    (1, 1024, "f32", ["--lora", TWO_TARGETS]),
    (1, 1024, "f32", ["--lora", TWO_TARGETS, "--recompute"]),
    (1, 1024, "bf16", ["--lora"]),
]
DESCRIPTIONS = {"--recompute": "recomputed", "--lora": "LoRA", TWO_TARGETS: "q and v only"}
ROUNDS = 2
MYSELF = (sys.executable, __file__)


def load(folder, frozen, dtype):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    for path in frozen:
        model.get_submodule(path).requires_grad_(False)
    return model


def loss_of(model, tokens):
    from torch.nn.functional import cross_entropy

    return cross_entropy(model(tokens[:, :-1], use_cache=False).logits.flatten(0, 1), tokens[:, 1:].flatten())


def time_pytorch(folder, batch, length, dtype, *flags):
    import torch

    model = load(folder, [], {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]).train()
    if "--recompute" in flags:
        model.gradient_checkpointing_enable()
    if "--lora" in flags:
        from peft import LoraConfig, get_peft_model

        targets = ["q_proj", "v_proj"] if TWO_TARGETS in flags else "all-linear"
        model = get_peft_model(model, LoraConfig(target_modules=targets, r=8, lora_alpha=16))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    tokens = torch.randint(1000, (int(batch), int(length) + 1))
    optimiser = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss_of(model, tokens).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(f"{tokens[:, 1:].numel() / statistics.median(seconds):.1f} tokens per second")


def compare(folder, scratch, *frozen):
    """PyTorch's f32 cross-entropy over 49,152 classes moves its smallest gradients by 1e-3 from its own f64 ones.
    So f32 judges the gradient as a whole, and f64 each tensor of it."""
    import torch
    from safetensors.torch import load_file

    ours = load_file(f"{scratch}/first")
    tokens, our_loss = ours.pop("tokens"), ours.pop("loss")

    def errors(dtype):
        model = load(folder, frozen, dtype)
        loss = loss_of(model, tokens)
        loss.backward()
        theirs = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        assert ours.keys() == theirs.keys(), "exactly the parameters that aren't frozen have gradients"
        gaps, sizes = torch.tensor([[(ours[name] - grad).norm(), grad.norm()] for name, grad in theirs.items()]).T
        return abs(our_loss / loss - 1).item(), (gaps.norm() / sizes.norm()).item(), (gaps / sizes).max().item()

    (loss_error, whole, worst_f32), (_, _, worst) = errors(torch.float32), errors(torch.float64)
    tuned_loss = loss_of(load(f"{scratch}/tuned", [], torch.float32), tokens).item()
    summary = (
        f"loss within {loss_error:.1e} and gradient within {whole:.1e} of f32; each of {len(ours)} tensors within "
        f"{worst:.1e} of f64 ({worst_f32:.1e} of f32); tuned, the loss falls from {our_loss:.3f} to {tuned_loss:.3f}"
    )
    assert max(loss_error, whole, worst) <= 1e-3 and tuned_loss < our_loss, summary
    print(summary)


def check_sample(examples, folder, scratch):
    """Generating from a cache must give the tokens that `transformers` gives."""
    import torch
    from transformers import AutoTokenizer

    prompt = "The three laws of motion say that"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    expected = tokenizer.decode(load(folder, [], torch.float32).generate(tokens, max_new_tokens=24, do_sample=False)[0])
    flags = [f"--prompt={prompt}", "--sample-tokens=24", "--steps=0", f"--out={scratch}/untuned"]
    printed = subprocess.check_output([Path(examples, "finetune"), folder, TEXT, *flags], text=True)
    assert json.loads(printed.splitlines()[0].removeprefix("before: ")) == expected, (printed, expected)
    print("it is that of transformers")


def losses_with_master_weights(folder, dtype, steps, rate):
    """The example's run in PyTorch, with f32 weights that are rounded to `dtype` for each pass."""
    import torch
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(Path(TEXT).read_text(), return_tensors="pt").input_ids[0]
    sequences = tokens[: len(tokens) // 129 * 129].reshape(-1, 1, 129)
    model = load(folder, [], torch.float32)
    masters = [weight.detach().clone() for weight in model.parameters()]
    optimiser = torch.optim.AdamW(masters, lr=rate, fused=True)
    torch.manual_seed(0)
    losses = []
    for index in torch.cat([torch.randperm(len(sequences)) for _ in range(steps)])[:steps]:
        for weight, master in zip(model.parameters(), masters, strict=True):
            weight.data.copy_(master.to(dtype))
        loss = loss_of(model, sequences[index])
        for master, gradient in zip(masters, torch.autograd.grad(loss, model.parameters()), strict=True):
            master.grad = gradient
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimiser.step()
        losses.append(loss.item())
    return losses


def compare_dtypes(examples, folder, scratch):
    """At this rate, most steps are below a bf16 weight's rounding. The passes see the rounded weights, so such a run
    lags behind f32, and is held against PyTorch with the same rounding."""
    import torch

    steps, rate = 40, 3e-5
    flags = [f"--steps={steps}", "--batch=1", f"--lr={rate}", "--sample-tokens=0", f"--out={scratch}/tuned"]
    losses = {"master weights": losses_with_master_weights(folder, torch.bfloat16, steps, rate)}
    for dtype in ("f32", "bf16", "f16"):
        command = [Path(examples, "finetune"), folder, TEXT, f"--dtype={dtype}", *flags]
        losses[dtype] = list(map(float, re.findall(r"loss ([\d.]+)", subprocess.check_output(command, text=True))))
    means = {name: torch.tensor(each).reshape(-1, 10).mean(1) for name, each in losses.items()}
    print("the means of ten losses: " + "; ".join(f"{name} {each.numpy().round(3)}" for name, each in means.items()))
    torch.testing.assert_close(means["f16"], means["f32"], rtol=0.02, atol=0)
    torch.testing.assert_close(means["bf16"], means["master weights"], rtol=0.02, atol=0)


def download():
    from huggingface_hub import snapshot_download

    print(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]))


def run(*command):
    """The last line that a command prints, and its peak memory in MiB. This process stays small, so it adds none."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        lines = child.stdout.read().splitlines()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return lines[-1], usage.ru_maxrss // 1024


def main(examples, *flags):
    folder, _ = run(*MYSELF, "download")
    is_short = "--short" in flags
    with tempfile.TemporaryDirectory() as scratch:

        def finetune(batch, length, *flags):
            sizes = (f"--batch={batch}", f"--length={length}", f"--steps={STEPS}")
            return run(Path(examples, "finetune"), folder, TEXT, f"--out={scratch}/tuned", *sizes, *flags)

        if "--lora" in flags:
            return measure(finetune, folder, LORA_MEASUREMENTS, "PEFT")
        for name, (batch, length, frozen, others) in list(CHECKS.items())[: 1 if is_short else None]:
            finetune(batch, length, f"--first-step={scratch}/first", *others, *(f"--freeze={path}" for path in frozen))
            print(f"{name}: {run(*MYSELF, 'compare', folder, scratch, *frozen)[0]}", flush=True)
        print(f"the sample: {run(*MYSELF, 'check_sample', examples, folder, scratch)[0]}\n")
        if not is_short:
            print(run(*MYSELF, "compare_dtypes", examples, folder, scratch)[0] + "\n")
            measure(finetune, folder, MEASUREMENTS, "`transformers`")


def measure(finetune, folder, rows, peer):
    print(f"| Step | ours, tokens/s | {peer} | × its speed | ours, MiB | {peer} |")
    print("|---|---:|---:|---:|---:|---:|")
    for batch, length, dtype, flags in rows:
        turns = [
            (
                finetune(batch, length, f"--dtype={dtype}", *flags),
                run(*MYSELF, "time_pytorch", folder, str(batch), str(length), dtype, *flags),
            )
            for _ in range(ROUNDS)
        ]
        (ours, our_mib), (theirs, their_mib) = map(best_speed_and_most_memory, zip(*turns, strict=True))
        name = ", ".join([f"{batch} × {length:,} tokens", dtype, *(DESCRIPTIONS[flag] for flag in flags)])
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} | {our_mib} | {their_mib} |", flush=True)


def best_speed_and_most_memory(turns):
    return max(float(line.split()[0]) for line, _ in turns), max(mib for _, mib in turns)


if __name__ == "__main__":
    task = {task.__name__: task for task in (download, time_pytorch, compare, check_sample, compare_dtypes)}.get(
        sys.argv[1]
    )
    task(*sys.argv[2:]) if task else main(*sys.argv[1:])
