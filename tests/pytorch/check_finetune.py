"""Checks the finetune example against transformers, and measures both. Linux only.

Usage: check_finetune.py FOLDER_OF_BUILT_EXAMPLES
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 5
TEXT = "LICENSE-APACHE"
SETUPS = {"every layer": [], "the last 10 blocks": ["model.embed_tokens", *(f"model.layers.{i}" for i in range(20))]}


def load(folder, frozen):
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    for path in frozen:
        model.get_submodule(path).requires_grad_(False)
    return model


def loss_of(model, tokens):
    from torch.nn.functional import cross_entropy

    return cross_entropy(model(tokens[:, :-1], use_cache=False).logits.flatten(0, 1), tokens[:, 1:].flatten())


def time_pytorch(folder, *frozen):
    import torch

    model, tokens = load(folder, frozen).train(), torch.randint(1000, (2, 129))
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss_of(model, tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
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
        model = load(folder, frozen).to(dtype)
        loss = loss_of(model, tokens)
        loss.backward()
        theirs = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        assert ours.keys() == theirs.keys(), "exactly the parameters that aren't frozen have gradients"
        gaps, sizes = torch.tensor([[(ours[name] - grad).norm(), grad.norm()] for name, grad in theirs.items()]).T
        return abs(our_loss / loss - 1).item(), (gaps.norm() / sizes.norm()).item(), (gaps / sizes).max().item()

    (loss_error, whole, worst_f32), (_, _, worst) = errors(torch.float32), errors(torch.float64)
    tuned_loss = loss_of(load(f"{scratch}/tuned", []), tokens).item()
    summary = (
        f"loss within {loss_error:.1e} and gradient within {whole:.1e} of f32; each of {len(ours)} tensors within "
        f"{worst:.1e} of f64 ({worst_f32:.1e} of f32); tuned, the loss falls from {our_loss:.3f} to {tuned_loss:.3f}"
    )
    assert max(loss_error, whole, worst) <= 1e-3 and tuned_loss < our_loss, summary
    print(summary)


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


def main(examples):
    myself = (sys.executable, __file__)
    folder, _ = run(*myself, "download")
    for name, frozen in SETUPS.items():
        with tempfile.TemporaryDirectory() as scratch:
            flags = [f"--steps={STEPS}", f"--out={scratch}/tuned", f"--first-step={scratch}/first"]
            ours = run(Path(examples, "finetune"), folder, TEXT, *flags, *(f"--freeze={path}" for path in frozen))
            theirs = run(*myself, "time_pytorch", folder, *frozen)
            print(f"{name}: {run(*myself, 'compare', folder, scratch, *frozen)[0]}")
            print("  ours: {}, {} MiB at the peak\n  PyTorch: {}, {} MiB at the peak".format(*ours, *theirs))


if __name__ == "__main__":
    task = {"download": download, "time_pytorch": time_pytorch, "compare": compare}.get(sys.argv[1])
    task(*sys.argv[2:]) if task else main(sys.argv[1])
