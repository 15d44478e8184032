"""What benches/quantized.py needs of mlx-lm, PEFT and bitsandbytes.

Usage: quantized_peers.py quantize MODEL FLOATS EIGHT_BITS FOUR_BITS NF4
       quantized_peers.py peft|mlx FOLDER STEPS DTYPE
       quantized_peers.py write-7b FOUR_BITS OUT
"""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

# mlx must come after it.
import torch
from quantized import LENGTH

from tune import ALPHA, RANK


def quantize(model: str, floats: str, eight_bits: str, four_bits: str, nf4: str) -> None:
    from huggingface_hub import snapshot_download
    from mlx_lm import convert
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    Path(floats).symlink_to(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))
    convert(floats, eight_bits, quantize=True, q_bits=8)
    convert(floats, four_bits, quantize=True, q_bits=4)
    options: Any = BitsAndBytesConfig
    settings = options(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(floats, quantization_config=settings, device_map="cpu").save_pretrained(nf4)
    AutoTokenizer.from_pretrained(floats).save_pretrained(nf4)


def peft(folder: str, steps: str, dtype: str) -> None:
    from bitsandbytes.nn import Linear4bit
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    compute_dtype = {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=compute_dtype, device_map="cpu")
    for layer in base.modules():
        if isinstance(layer, Linear4bit):
            layer.compute_dtype = compute_dtype
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", r=RANK, lora_alpha=ALPHA))
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    tokens = torch.randint(1000, (1, LENGTH + 1))
    optimiser = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    start = time.perf_counter()
    for _ in range(int(steps)):
        logits = model(tokens[:, :-1], use_cache=False).logits
        torch.autograd.backward(torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:]))
        del logits
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
    print(f"the steps took {time.perf_counter() - start:.2f} s")


def mlx(folder: str, steps: str, dtype: str) -> None:
    import mlx.core as mx
    from mlx.nn.utils import value_and_grad
    from mlx.optimizers import AdamW
    from mlx_lm import load
    from mlx_lm.tuner.trainer import default_loss
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model = load(folder)[0]
    model.set_dtype({"f32": mx.float32, "bf16": mx.bfloat16}[dtype])
    model.freeze()
    linear_to_lora_layers(model, -1, {"rank": RANK, "scale": ALPHA / RANK, "dropout": 0.0})
    mx.eval(model.parameters())
    tokens = mx.random.randint(0, 1000, (1, LENGTH + 1))
    optimiser = AdamW(1e-4)
    start = time.perf_counter()
    for _ in range(int(steps)):
        _, gradients = value_and_grad(model, default_loss)(model, tokens, mx.array([[0, LENGTH + 1]]))
        optimiser.update(model, gradients)
        mx.eval(model.parameters(), optimiser.state)
    print(f"the steps took {time.perf_counter() - start:.2f} s")


def write_7b(like: str, out: str) -> None:
    """Mistral 7B's sizes with the tokenizer of `like`, and random codes of 4 bits."""
    from safetensors.torch import save_file

    hidden, wide, keys, blocks = 4096, 14336, 1024, 32
    shutil.copytree(like, out, ignore=shutil.ignore_patterns("model*"))
    config = json.loads(Path(like, "config.json").read_text())
    config |= {"hidden_size": hidden, "intermediate_size": wide, "num_hidden_layers": blocks, "head_dim": 128}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False}
    Path(out, "config.json").write_text(json.dumps(config))

    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], hidden))
    norms = ["model.norm"]
    for block in (f"model.layers.{index}" for index in range(blocks)):
        shapes |= {f"{block}.self_attn.{name}_proj": (keys if name in "kv" else hidden, hidden) for name in "qkvo"}
        shapes |= {f"{block}.mlp.{name}_proj": (wide, hidden) for name in ("gate", "up")}
        shapes[f"{block}.mlp.down_proj"] = (hidden, wide)
        norms += [f"{block}.input_layernorm", f"{block}.post_attention_layernorm"]
    tensors = {f"{path}.weight": torch.ones(hidden, dtype=torch.bfloat16) for path in norms}
    for path, (rows, columns) in shapes.items():
        tensors[f"{path}.weight"] = torch.randint(256, (rows, columns // 2), dtype=torch.uint8).view(torch.uint32)
        for name, value in (("scales", 0.002), ("biases", -0.015)):
            tensors[f"{path}.{name}"] = torch.full((rows, columns // 64), value, dtype=torch.bfloat16)
    save_file(tensors, Path(out, "model.safetensors"))


if __name__ == "__main__":
    commands: dict[str, Any] = {"quantize": quantize, "peft": peft, "mlx": mlx, "write-7b": write_7b}
    commands[sys.argv[1]](*sys.argv[2:])
