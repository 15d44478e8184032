"""Checks real checkpoints in both directions. Usage: check_models.py FOLDER_OF_BUILT_EXAMPLES"""

import json
import subprocess
import sys
import tempfile
from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images
from torch import nn
from twins import build_model


def example(name, *arguments):
    return subprocess.run([Path(sys.argv[1], name), *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def conv(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, outputs, 3, outputs // inputs), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        shrink = [conv(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs)] if outputs > inputs else []
        self.downsample = nn.Sequential(*shrink)

    def forward(self, x):
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


def resnet18():
    layers = OrderedDict(conv1=conv(3, 64, 7, 2), bn1=nn.BatchNorm2d(64), act=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    for number, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{number}"] = nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers)


def compare(what, ours, theirs):
    difference = (ours - theirs).abs().max().item()
    print(f"{what}: the logits differ by at most {difference:.1e}")
    assert difference <= 1e-4


def we_load_pytorchs_resnet(scratch):
    folder = snapshot_download("timm/resnet18.a1_in1k", allow_patterns=["model.safetensors", "config.json"])
    model = resnet18().eval()
    model.load_state_dict(load_file(f"{folder}/model.safetensors"))
    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2)
    images = ((F.interpolate(photos / 255, (224, 224), mode="area") - 0.45) / 0.225).contiguous()
    save_file({"images": images}, scratch / "images")
    example("resnet18", folder, "--images", scratch / "images", "--logits", scratch / "logits")
    compare("ResNet-18", load_file(scratch / "logits")["logits"], model(images))


def pytorch_loads_our_digits_model(folder, scratch):
    model = build_model(json.loads((folder / "config.json").read_text())).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    torch.manual_seed(0)
    images = load_file("models/digits/data.safetensors")["images"] / 16
    held_out = images[torch.randperm(len(images))[: len(images) // 5]]
    example("classify", "--model", folder, "--logits", scratch / "logits")
    compare(f"digits ({folder.name})", load_file(scratch / "logits")["logits"], model(held_out))


def training_repeats_and_resumes(scratch):
    last_line = example("train", "--out", scratch / "whole").splitlines()[-1]
    print(last_line)
    assert float(last_line.removeprefix("accuracy ").removesuffix("%")) >= 96
    example("train", "--out", scratch / "halves", "--epochs", "17")
    example("train", "--out", scratch / "halves", "--resume")
    assert (scratch / "whole/model.safetensors").read_bytes() == (scratch / "halves/model.safetensors").read_bytes()


with tempfile.TemporaryDirectory() as name, torch.no_grad():
    scratch = Path(name)
    training_repeats_and_resumes(scratch)
    for folder in (scratch / "whole", Path("models/digits")):
        pytorch_loads_our_digits_model(folder, scratch)
    we_load_pytorchs_resnet(scratch)
