"""Trains on the digits, and opens the results in PyTorch. Usage: check_models.py FOLDER_OF_BUILT_EXAMPLES"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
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


with tempfile.TemporaryDirectory() as name, torch.no_grad():
    scratch = Path(name)
    for config in ([], ["--config", "models/digits/convolutional.json"]):
        training_repeats_and_resumes(scratch, *config)
        pytorch_loads_our_digits_model(scratch / "whole", scratch)
    pytorch_loads_our_digits_model(Path("models/digits"), scratch)
    batch_norm_meets_no_lone_sample(scratch)
