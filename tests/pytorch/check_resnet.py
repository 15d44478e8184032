"""Checks the resnet18 example against timm's own model. Usage: check_resnet.py FOLDER_OF_BUILT_EXAMPLES"""

import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images

PRETRAINED = snapshot_download("timm/resnet18.a1_in1k", allow_patterns=["model.safetensors", "config.json"])
PHOTOS = dict(zip(["a pagoda", "flower"], load_sample_images().images, strict=True))


def example(*arguments):
    command = [Path(sys.argv[1], "resnet18"), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def open_in_timm(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True)


def logits_agree(folder, scratch):
    photos = torch.stack([torch.tensor(photo) for photo in PHOTOS.values()]).permute(0, 3, 1, 2)
    images = ((F.interpolate(photos / 255, (224, 224), mode="area") - 0.45) / 0.225).contiguous()
    save_file({"images": images}, scratch / "images")
    example(folder, "--images", scratch / "images", "--logits", scratch / "logits")
    difference = (load_file(scratch / "logits")["logits"] - open_in_timm(folder).eval()(images)).abs().max().item()
    print(f"ResNet-18: the logits differ by at most {difference:.1e}")
    assert difference <= 1e-4


def write_pictures(folder):
    """Parts of two photos, saved as people save pictures."""
    kinds = [("jpg", "RGB"), ("PNG", "RGBA"), ("webp", "RGB"), ("bmp", "RGB"), ("jpeg", "CMYK"), ("png", "P")]
    for name, photo in PHOTOS.items():
        (folder / name).mkdir(parents=True)
        for junk in (".DS_Store", "._0.jpg", "notes.txt", "clip.gif"):
            (folder / name / junk).write_text("no picture")
        for index in range(20):
            extension, mode = kinds[index % len(kinds)]
            part = Image.fromarray(photo).crop((15 * index, 7 * index, 15 * index + 300, 7 * index + 250))
            part.convert(mode).save(folder / name / f"{index}.{extension}")


def one_step(ours, dtype):
    model = open_in_timm(PRETRAINED)
    model.reset_classifier(len(PHOTOS))
    model.fc.load_state_dict({"weight": ours["fc.weight"], "bias": ours["fc.bias"]})
    loss = F.cross_entropy(model.to(dtype).train()(ours["images"].to(dtype)), ours["labels"])
    loss.backward()
    gradients = {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}
    return {"loss": loss, **gradients, **dict(model.named_buffers())}


def gradient_error(ours):
    """That of the worst tensor, in norm, against PyTorch's f64."""
    exact = one_step(ours, torch.float64)
    for whose, found in [("PyTorch's f32", one_step(ours, torch.float32)), ("ours", ours)]:
        errors = {name: ((found[name] - x).double().norm() / x.double().norm()).item() for name, x in exact.items()}
        of_gradients = max(error for name, error in errors.items() if name.endswith(".grad"))
        of_the_rest = max(error for name, error in errors.items() if not name.endswith(".grad"))
        print(f"{whose}: gradients are off by {of_gradients:.1e}, the loss and statistics by {of_the_rest:.1e}")
    assert of_the_rest <= 1e-5
    return of_gradients


def first_steps_agree(full_size, scratch):
    """Rounding moves a few of a full batch's ReLUs across their kinks, which costs PyTorch's own f32 about 3e-3.

    Most small batches have no such ReLU, while a wrong formula would spoil them all. So the best is held to far less.
    """
    assert gradient_error(full_size) <= 1e-2
    errors = []
    for seed in "01234":
        small = ["--size", "64", "--batch-size", "4", "--epochs", "1", "--seed", seed, "--first-step", scratch / "step"]
        example(PRETRAINED, "--train", scratch / "pictures", "--out", scratch / seed, *small)
        errors.append(gradient_error(load_file(scratch / "step")))
    assert min(errors) <= 1e-4


def refusal(*arguments):
    finished = subprocess.run([Path(sys.argv[1], "resnet18"), *arguments], check=False, capture_output=True, text=True)
    assert finished.returncode in (1, 2), finished
    return finished.stderr


def mistakes_are_refused(scratch):
    photo = scratch / "pictures/flower/0.jpg"
    (scratch / "half.jpg").write_bytes(photo.read_bytes()[: photo.stat().st_size // 2])
    assert "cut short" in refusal(PRETRAINED, scratch / "half.jpg")
    assert "--size" in refusal(PRETRAINED, photo, "--size", "64")
    (scratch / "config.json").write_text("{}")
    assert "config.json exists" in refusal(PRETRAINED, "--train", scratch / "pictures", "--out", scratch)


with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    logits_agree(PRETRAINED, scratch)
    write_pictures(scratch / "pictures")
    tuned, first_step = scratch / "tuned", scratch / "step"
    output = example(PRETRAINED, "--train", scratch / "pictures", "--out", tuned, "--first-step", first_step)
    print(output, end="")
    assert "32 pictures to train on, 8 held out" in output and "accuracy 100.0%" in output
    assert "other files left out: 2" in output
    first_steps_agree(load_file(first_step), scratch)
    logits_agree(tuned, scratch)
    assert "[flower, a pagoda]" in example(tuned, scratch / "pictures/flower/0.jpg")
    mistakes_are_refused(scratch)
