"""Checks real checkpoints of the hub, and LoRA on them, against transformers and PEFT.

Usage: check_hub.py prepare FOLDER                 (before the test `gpt2_from_the_hub`)
       check_hub.py check FOLDER BUILT_EXAMPLES    (after it)
"""

import csv
import io
import re
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from peft_cases import trained
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert": "google-bert/bert-base-uncased",
    "gpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
SENTENCES = ["A cat sleeps on the warm windowsill.", "The kitten naps.", "Zürich's rates rose by 0.5% — again!"]
REQUESTS = {"You took too much money from me.": "billing", "Where is my box?": "delivery", "I can't log in.": "account"}


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def report(what, error, bound):
    assert error <= bound, f"{what}: {error:.1e} is above {bound:.0e}"
    print(f"{what}: within {error:.1e}")


def compare_gradients(what, ours, theirs):
    """A key's bias has a gradient of exactly zero, so each tensor's error is set against the largest's size too."""
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    floor = 1e-4 * max(gradient.norm() for gradient in theirs.values())
    errors = [
        ((ours[name] - gradient).norm() / gradient.norm().clamp(min=floor)).item() for name, gradient in theirs.items()
    ]
    report(f"{what}, each of {len(ours)} gradients", max(errors), 1e-3)


def randomly_adapted(folder, **options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))
    for name, parameter in trained(model).items():
        if "lora_B" in name:
            parameter.data.normal_(std=0.01)
    return model


def fetch(folder, names):
    for name in names:
        files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
        (folder / name).symlink_to(snapshot_download(MODELS[name], allow_patterns=files))


def prepare(folder):
    fetch(folder, ["minilm", "bert", "gpt2"])
    ids = AutoTokenizer.from_pretrained(folder / "gpt2")(SENTENCES[0], return_tensors="pt").input_ids[0]
    save_file({"ids": ids}, folder / "gpt2-ids.safetensors")
    options = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "lora_alpha": 32}
    randomly_adapted(folder / "gpt2", **options).save_pretrained(folder / "gpt2-adapter")


@torch.no_grad()
def check_gpt2(folder):
    ids = load_file(folder / "gpt2-ids.safetensors")["ids"][None]
    ours = load_file(folder / "gpt2-logits.safetensors")
    base = AutoModelForCausalLM.from_pretrained(folder / "gpt2")(ids).logits[0]
    report("distilgpt2's logits", distance(ours["base"], base), 1e-5)
    for adapter in ("gpt2-adapter", "gpt2-adapter-again"):
        theirs = AutoPeftModelForCausalLM.from_pretrained(folder / adapter)(ids).logits[0]
        assert distance(theirs, base) > 1e-3, "the adapter makes a difference"
        report(
            f"with {adapter}, merged or not", max(distance(ours[kind], theirs) for kind in ("adapted", "merged")), 1e-5
        )


@torch.no_grad()
def check_embeddings(folder, bert):
    shutil.copy(folder / "minilm/config.json", folder / "minilm-in-shards")
    for ours, theirs in (("minilm", "minilm"), ("minilm", "minilm-in-shards"), ("bert", "bert")):
        bert(folder / ours, "similarity", *SENTENCES, f"--embeddings={folder}/embeddings")
        batch = AutoTokenizer.from_pretrained(folder / ours)(SENTENCES, padding=True, return_tensors="pt")
        tokens = AutoModel.from_pretrained(folder / theirs)(**batch).last_hidden_state
        expected = normalize((tokens * batch.attention_mask[..., None]).sum(1))
        report(f"{theirs}'s embeddings", distance(load_file(folder / "embeddings")["embeddings"], expected), 1e-5)


def check_classifier(folder, bert):
    tuned = folder / "classifier"
    training = (folder / "minilm", "finetune", "examples/bert/requests.tsv", f"--out={tuned}")
    bert(*training, "--dropout=0", "--epochs=1", f"--first-step={folder}/first")
    ours = load_file(folder / "first")
    ids, mask, classes, head, our_loss = (ours.pop(name) for name in ("ids", "mask", "classes", "head", "loss"))
    model = AutoModelForSequenceClassification.from_pretrained(folder / "minilm", num_labels=3, dtype=torch.float64)
    model.classifier.weight.data.copy_(head)
    loss = cross_entropy(model(ids.long(), mask).logits, classes.long())
    loss.backward()
    report("the classifier's first loss", distance(our_loss, loss), 1e-5)
    compare_gradients("its first step", ours, {name: each.grad for name, each in model.named_parameters()})

    print(bert(*training).splitlines()[-2])
    model, loading = AutoModelForSequenceClassification.from_pretrained(tuned, output_loading_info=True)
    assert not any(loading.values()), loading
    logits = model(**AutoTokenizer.from_pretrained(tuned)(list(REQUESTS), padding=True, return_tensors="pt")).logits
    theirs = [model.config.id2label[index] for index in logits.argmax(1).tolist()]
    printed = re.findall(r"^(\w+) \(", bert(tuned, "classify", *REQUESTS), re.MULTILINE)
    assert printed == theirs == list(REQUESTS.values()), (printed, theirs)


def check_labelled_files(folder, program):
    """A table as a spreadsheet saves it gives the samples of a plain one. An ambiguous one says why."""
    pairs = [
        ("caf\u00e9", '"Two" teas, please'),
        ("bill", "One's enough"),
        ("caf\u00e9", "A latte"),
        ("bill", "Too much"),
    ]
    plain = "".join(f"{label}\t{text}\n" for label, text in pairs)

    def run(table):
        (folder / "table.tsv").write_text(table, newline="")
        flags = ["--epochs=1", f"--out={folder}/tiny", f"--first-step={folder}/first"]
        command = [program, folder / "minilm", "finetune", folder / "table.tsv", *flags]
        job = subprocess.run(command, capture_output=True, check=False)
        return job.stderr.decode() if job.returncode else (folder / "first").read_bytes()

    saved = io.StringIO()
    rows = [(at, text, unicodedata.normalize("NFC" if at else "NFD", label)) for at, (label, text) in enumerate(pairs)]
    csv.writer(saved, "excel-tab").writerows([("id", "Text", "Label"), *rows])
    assert isinstance(run(plain), bytes) and run("\ufeff" + saved.getvalue()) == run(plain)
    assert "if that is a header" in run("kind\tmessage\n" + 2 * plain)
    assert "line 6 has 3 columns" in run(plain + "\nbill\tLate\t2031\n")
    assert "differ only in case" in run(2 * plain + "Bill\tLate\n")


def check(folder, examples):
    def example(name):
        return lambda *arguments: subprocess.check_output([examples / name, *arguments], text=True)

    check_gpt2(folder)
    check_embeddings(folder, example("bert"))
    check_classifier(folder, example("bert"))
    check_labelled_files(folder, examples / "bert")


if __name__ == "__main__":
    {"prepare": prepare, "check": check}[sys.argv[1]](*map(Path, sys.argv[2:]))
