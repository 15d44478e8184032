"""Checks real checkpoints in candle-transformers' models, on `candle_layers::nn`, against transformers and PEFT.

Usage: check_ported.py prepare FOLDER    (before the tests of tests/families/tests/hub.rs)
       check_ported.py check FOLDER      (after them)
"""

import sys
from pathlib import Path

import torch
from check_hub import SENTENCES, compare_gradients, distance, fetch, report
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer


def prepare(folder):
    fetch(folder, ["smollm2", "minilm"])
    ids = AutoTokenizer.from_pretrained(folder / "smollm2")(SENTENCES[::2]).input_ids
    ids = torch.tensor([row[:8] for row in ids])
    batch = {"ids": ids[:, :-1].contiguous(), "next": ids[:, -1].contiguous()}
    save_file(batch, folder / "smollm2-batch.safetensors")

    padded = AutoTokenizer.from_pretrained(folder / "minilm")(SENTENCES, padding=True, return_tensors="pt")
    batch = {"ids": padded.input_ids, "mask": padded.attention_mask, "classes": torch.tensor([3, 100, 250])}
    save_file(batch, folder / "minilm-batch.safetensors")


def compare(what, model, loss, results):
    ours = load_file(results)
    loss.backward()
    report(f"{what}, the loss", distance(ours.pop("loss"), loss), 1e-5)
    compare_gradients(what, ours, {name: parameter.grad for name, parameter in model.named_parameters()})


def check(folder):
    batch = load_file(folder / "smollm2-batch.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder / "smollm2", dtype=torch.float32)
    base_loss = cross_entropy(model(batch["ids"]).logits[:, -1], batch["next"])
    compare("SmolLM2 in candle-transformers' llama", model, base_loss, folder / "smollm2-results.safetensors")

    adapted = PeftModel.from_pretrained(model, folder / "adapter")
    loss = cross_entropy(adapted(batch["ids"]).logits[:, -1], batch["next"])
    assert loss < 0.9 * base_loss, (loss, base_loss)
    report("its adapter in PEFT", distance(load_file(folder / "adapter-results.safetensors")["loss"], loss), 1e-4)

    batch = load_file(folder / "minilm-batch.safetensors")
    model = AutoModel.from_pretrained(folder / "minilm", add_pooling_layer=False)
    loss = cross_entropy(model(batch["ids"], batch["mask"]).last_hidden_state[:, 0], batch["classes"])
    compare("MiniLM in candle-transformers' bert", model, loss, folder / "minilm-results.safetensors")


if __name__ == "__main__":
    {"prepare": prepare, "check": check}[sys.argv[1]](Path(sys.argv[2]))
