"""Has PEFT write adapters for a small model, with its outputs and gradients, and reads ours.

Usage: peft_cases.py write FOLDER    (tests/data/peft holds one such set, which is never rewritten)
       peft_cases.py read FOLDER     (after the test `peft_reads` has saved its own adapters there)
"""

import re
import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

CASES = {
    "names": {"target_modules": ["up", "blocks.1.down"], "r": 2, "lora_alpha": 5, "lora_dropout": 0.25},
    "regex": {"target_modules": r"(?!.*\.0\.).*\.(up|down)", "r": 3, "use_rslora": True},
    "all-linear": {"target_modules": "all-linear", "r": 1, "modules_to_save": ["norm", "head"]},
    "embeddings": {"target_modules": ["up"], "modules_to_save": ["embed", "head"]},
    "tied-head": {"target_modules": ["head"]},
    "dora": {"target_modules": ["up", "down"], "r": 2, "use_dora": True},
    "adapted-embedding": {"target_modules": ["embed", "up"], "r": 2},
    "dora-embedding": {"target_modules": ["embed"], "r": 3, "use_dora": True},
    "layers": {"target_modules": ["up"], "layers_to_transform": [1], "layers_pattern": "blocks"},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 6)
        self.down = nn.Linear(6, 4, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    """The twin of the one in tests/suite/lora/mod.rs."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm = nn.LayerNorm(4)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight

    def get_input_embeddings(self):
        return self.embed

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.embed(ids))))


IDS = torch.tensor([[0, 3, 1], [4, 4, 2]])


class Nested(nn.Module):
    """PEFT finds no layer's index in a list that is the model's own child."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids)


def base(case=None):
    torch.manual_seed(0)
    return Nested(Model()) if case == "layers" else Model()


def trained(model):
    """The trainable parameters, by this crate's names."""
    wrapping = re.compile(r"^base_model\.model\.|(?<=_vector)\.default\.weight|\.default|\.modules_to_save")
    return {wrapping.sub("", name): each for name, each in model.named_parameters() if each.requires_grad}


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in base().state_dict().items()}, folder / "base.safetensors")
    for case, options in CASES.items():
        model = base(case)
        torch.manual_seed(1)
        model = get_peft_model(model, LoraConfig(**options)).eval()
        parameters = {name.removeprefix("model."): each for name, each in trained(model).items()}
        answers = {f"initial/{name}": parameter.detach().clone() for name, parameter in parameters.items()}
        for parameter in parameters.values():
            parameter.data.normal_(std=0.5)
        model.save_pretrained(folder / case, save_embedding_layers=case in ("embeddings", "tied-head"))
        (folder / case / "README.md").unlink()

        y = model.double()(IDS)
        (y.flatten() * torch.arange(1, y.numel() + 1)).sum().backward()
        answers |= {f"gradient/{name}": parameter.grad for name, parameter in parameters.items()}
        save_file(answers | {"y": y.detach()}, folder / f"{case}.safetensors")


def read(folder):
    for case in CASES:
        model = PeftModel.from_pretrained(base(case), folder / f"ours-{case}")
        torch.testing.assert_close(model(IDS), load_file(folder / f"ours-{case}.safetensors")["y"])
    print(f"PEFT gives our outputs for {len(CASES)} adapters")


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))
