"""Trains on the digits, and opens the results in PyTorch. Usage: check_models.py FOLDER_OF_BUILT_EXAMPLES"""

import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from twins import build_model


def example(name, *arguments):
    return subprocess.run([Path(sys.argv[1], name), *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def compare(what, ours, theirs):
    difference = (ours - theirs).abs().max().item()
    print(f"{what}: the logits differ by at most {difference:.1e}")
    assert difference <= 1e-4


def pytorch_loads_our_digits_model(folder, scratch):
    model = build_model(json.loads((folder / "config.json").read_text())).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    torch.manual_seed(0)
    images = load_file("models/digits/data.safetensors")["images"] / 16
    held_out = images[torch.randperm(len(images))[: len(images) // 5]]
    example("classify", "--model", folder, "--logits", scratch / "logits")
    compare(f"digits ({folder.name})", load_file(scratch / "logits")["logits"], model(held_out))


def training_repeats_and_resumes(scratch, *config):
    last_line = example("train", "--out", scratch / "whole", *config).splitlines()[-1]
    print(last_line)
    assert float(last_line.removeprefix("accuracy ").removesuffix("%")) >= 96
    example("train", "--out", scratch / "halves", "--epochs", "17", *config)
    example("train", "--out", scratch / "halves", "--resume")
    assert (scratch / "whole/model.safetensors").read_bytes() == (scratch / "halves/model.safetensors").read_bytes()


def batch_norm_meets_no_lone_sample(scratch):
    layers = [{"type": "linear", "in_features": 64, "out_features": 10}, {"type": "BatchNorm1d", "num_features": 10}]
    (scratch / "norm.json").write_text(json.dumps({"layers": layers}))
    flags = ["--config", scratch / "norm.json", "--out", scratch / "norm", "--epochs", "1", "--batch-size", "3"]
    assert "1438 samples to train on" in example("train", *flags)
    assert load_file(scratch / "norm/model.safetensors")["1.num_batches_tracked"] == 1438 // 3


def losses_in(folder):
    """The training and the held-out loss of each epoch."""
    with safe_open(folder / "model.safetensors", "pt") as file:
        return torch.tensor(json.loads(file.metadata()["progress"])["losses"])


def half_precision_follows_f32(scratch):
    """At this rate, most of a step is below a bf16 weight's rounding."""
    losses = {}
    for dtype in ("f32", "bf16", "f16"):
        example("train", "--out", scratch / dtype, "--dtype", dtype, "--lr", "1e-4", "--epochs", "20")
        losses[dtype] = losses_in(scratch / dtype)
        gap = (losses[dtype] / losses["f32"] - 1).abs().max().item()
        print(f"{dtype}: the training loss falls to {losses[dtype][-1, 0]:.4f}, and all stay within {gap:.1e} of f32's")
        assert gap <= 0.01


def a_folder_of_format_1_resumes(scratch):
    shutil.copytree("tests/data/format-1/train", scratch / "old")
    for epochs in ("3", "4"):
        example("train", "--out", scratch / "old", "--resume", "--epochs", epochs)
    expected = load_file("tests/data/format-1/train-two-epochs-later.safetensors")
    torch.testing.assert_close(load_file(scratch / "old/model.safetensors"), expected, rtol=0, atol=1e-5)


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def failures_and_kills_lose_nothing(scratch):
    flags = ["--recipe", "models/digits/recipe.json", "--batch-size", "256"]
    example("train", "--out", scratch / "good", *flags)
    good = {path: path.read_bytes() for path in (scratch / "good").rglob("*") if path.is_file()}
    command = [Path(sys.argv[1], "train"), "--out", scratch / "good"]
    for more, setup in 2 * [(["--lr", "1e30"], None), ([], limit_file_size)]:
        assert subprocess.run(command + more, capture_output=True, preexec_fn=setup, check=False).returncode == 1
        assert good == {path: path.read_bytes() for path in (scratch / "good").rglob("*") if path.is_file()}

    example("train", "--out", scratch / "killed", "--epochs", "1", *flags)
    command = [Path(sys.argv[1], "train"), "--out", scratch / "killed", "--resume", *flags]
    kills = 0
    while True:
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            time.sleep(random.uniform(0, 0.02 + 0.001 * kills))
            child.kill()
        if child.returncode == 0:
            break
        assert child.returncode == -signal.SIGKILL
        kills += 1
    assert (scratch / "killed/model.safetensors").read_bytes() == good[scratch / "good/model.safetensors"]
    print(f"a run that was killed {kills} times ends with the bytes of an unbroken one")


with tempfile.TemporaryDirectory() as name, torch.no_grad():
    scratch = Path(name)
    for config in ([], ["--config", "models/digits/convolutional.json"]):
        training_repeats_and_resumes(scratch, *config)
        pytorch_loads_our_digits_model(scratch / "whole", scratch)
    pytorch_loads_our_digits_model(Path("models/digits"), scratch)
    batch_norm_meets_no_lone_sample(scratch)
    half_precision_follows_f32(scratch)
    a_folder_of_format_1_resumes(scratch)
    failures_and_kills_lose_nothing(scratch)
