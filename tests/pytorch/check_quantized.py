"""Holds candle-tune to mlx-lm, and to transformers with bitsandbytes and PEFT, on tiny models that they quantise.

Usage: check_quantized.py THE_PROGRAM
"""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch

# isort: split
import mlx.core as mx
import mlx_lm
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from check_hub import compare_gradients, report
from check_tune import GROUPED, LLAMA, evaluate, first_step, greedy, tune
from mlx.utils import tree_flatten
from mlx_lm.lora import CONFIG_DEFAULTS, train_model
from mlx_lm.tuner.datasets import ChatDataset
from mlx_lm.utils import dequantize_model
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from tune_cases import CHATS, TEMPLATES, byte_level_tokenizer, encode_chat, load, mean_loss, write_jsonl, write_model

TOKENIZER = byte_level_tokenizer(TEMPLATES["chatml"])
SEQUENCES = [encode_chat(TOKENIZER, record) for record in CHATS]
# mlx-lm has no defaults for most of these. Groups of 64 and of 128 don't fit the rows of down_proj.
SIZES = {"hidden_size": 128, "intermediate_size": 96, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "eos_token_id": 1}
TIED = {**LLAMA, **GROUPED, **SIZES, "tie_word_embeddings": True}
UNTIED = {**GROUPED, **SIZES, "model_type": "qwen2", "tie_word_embeddings": False}


def by_layer(path, _module):
    if "k_proj" in path:
        return False
    return {"bits": 8, "group_size": 32} if "v_proj" in path or "lm_head" in path else True


MLX = {
    "4 bits": (TIED, torch.bfloat16, {"q_bits": 4, "q_group_size": 64}),
    "4 bits in groups of 32": (TIED, torch.float32, {"q_bits": 4, "q_group_size": 32}),
    "8 bits in groups of 128": (UNTIED, torch.float16, {"q_bits": 8, "q_group_size": 128}),
    "settings by layer": (UNTIED, torch.bfloat16, {"quant_predicate": by_layer}),
}
NF4 = {"NF4": (UNTIED, torch.float32, False), "NF4 with double quantisation": (TIED, torch.bfloat16, True)}


def quietly(function, *arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return function(*arguments, **options)


def in_mlx(folder, adapter=None):
    model, _ = mlx_lm.load(str(folder), adapter_path=adapter and str(adapter))
    model.set_dtype(mx.float32)
    return model


def mlx_loss(model):
    def forward(ids):
        return SimpleNamespace(logits=torch.tensor(model(mx.array(ids.tolist())).tolist()))

    return mean_loss(forward, SEQUENCES)[0]


def in_bitsandbytes(folder):
    """In training mode, since in evaluation some CPUs get a kernel that computes in bf16."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu").train()


def check_loss(what, theirs, *arguments):
    report(what, abs(evaluate(*arguments)[0] - theirs).item(), 1e-4)


def check_against_values(name, folder, data, model):
    """`model` has the tool's own dequantised weights. Gives the folder of an adapter, after a step on it."""
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=4, lora_alpha=8)
    torch.manual_seed(0)
    adapted = get_peft_model(model, config)
    adapted.save_pretrained(f"{folder} zero")
    tune("merge", folder, f"--adapter={folder} zero", "--save-dtype=f32", f"--out={folder} floats")
    theirs = {key.replace(".base_layer", ""): each for key, each in model.state_dict().items()}
    assert all(torch.equal(each, theirs[key]) for key, each in load(f"{folder} floats").state_dict().items()), name
    answer = greedy(model.eval(), TOKENIZER, "What is the sun?", 20, eos_token_id=[1, 3])
    assert tune("generate", folder, "What is the sun?", "--max-tokens=20").splitlines() == answer.splitlines(), name

    trained = {key: each for key, each in model.named_parameters() if each.requires_grad}
    for each in trained.values():
        each.data.normal_(std=0.05)
    adapted.save_pretrained(f"{folder} start")
    mean_loss(adapted.double(), SEQUENCES)[0].backward()
    out = Path(f"{folder} adapter")
    _, gradients, _ = first_step(folder, data, out, f"--adapter={folder} start", "--lr=1e-2", "--warmup=0")
    compare_gradients(name, gradients, {key.replace(".default", ""): each.grad for key, each in trained.items()})
    return out


def check_mlx(scratch, data):
    for name, (config, dtype, options) in MLX.items():
        original, folder = write_model(scratch / f"{name} original", config, TOKENIZER, dtype), scratch / name
        quietly(mlx_lm.convert, str(original), str(folder), quantize=True, **options)
        check_loss(f"{name}, the loss", mlx_loss(in_mlx(folder)), folder, data)

        model = load(original)
        weights = tree_flatten(dequantize_model(in_mlx(folder)).parameters())
        model.load_state_dict({key: torch.tensor(each.tolist()) for key, each in weights}, strict=False)
        adapter = check_against_values(name, folder, data, model)

        tune("export", adapter, f"--out={folder} exported")
        theirs = mlx_loss(in_mlx(folder, f"{folder} exported"))
        check_loss(f"{name}, our adapter in mlx-lm", theirs, folder, data, f"--adapter={adapter}")
        merged = f"{folder} merged"
        tune("merge", folder, f"--adapter={adapter}", f"--quantize={options.get('q_bits', 4)}", f"--out={merged}")
        check_loss(f"{name}, our merged model in mlx-lm", mlx_loss(in_mlx(merged)), merged, data)

        if "q_bits" in options:
            flags = [f"--quantize={options['q_bits']}", f"--group-size={options['q_group_size']}"]
            tune("merge", original, *flags, f"--out={folder} ours")
            ours, theirs = (load_file(f"{each}/model.safetensors") for each in (f"{folder} ours", folder))
            assert ours.keys() == theirs.keys(), name
            assert all(torch.equal(ours[key].view(torch.uint8), each.view(torch.uint8)) for key, each in theirs.items())
            ours, theirs = (json.loads(Path(each, "config.json").read_text()) for each in (f"{folder} ours", folder))
            assert ours["quantization"] == theirs["quantization"], name


def check_adapter_of_mlx_lm(scratch, data):
    folder, adapter = scratch / "4 bits", scratch / "from mlx-lm"
    model, tokenizer = mlx_lm.load(str(folder))
    settings = {"num_layers": 1, "iters": 2, "batch_size": 1, "learning_rate": 1e-2, "adapter_path": str(adapter)}
    quietly(train_model, SimpleNamespace(**CONFIG_DEFAULTS | settings), model, ChatDataset(CHATS[:2], tokenizer), [])
    theirs = mlx_loss(in_mlx(folder, adapter))
    assert abs(theirs - mlx_loss(in_mlx(folder))) > 1e-2
    check_loss("an adapter that mlx-lm trained", theirs, folder, data, f"--adapter={adapter}")


def check_nf4(scratch, data):
    for name, (config, dtype, is_nested) in NF4.items():
        original, folder = write_model(scratch / f"{name} original", config, TOKENIZER, dtype), scratch / name
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=is_nested)
        options = {"quantization_config": settings, "dtype": dtype, "device_map": "cpu"}
        AutoModelForCausalLM.from_pretrained(original, **options).save_pretrained(folder)
        TOKENIZER.save_pretrained(folder)
        quantized = in_bitsandbytes(folder)
        check_loss(f"{name}, the loss", mean_loss(quantized, SEQUENCES)[0], folder, data)

        model = load(original)
        for path, layer in quantized.named_modules():
            if isinstance(layer, Linear4bit):
                # As its products take the values in f32.
                layer.weight.quant_state.dtype = torch.float32
                model.get_submodule(path).weight.data = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        adapter = check_against_values(name, folder, data, model)
        theirs, _ = mean_loss(PeftModel.from_pretrained(in_bitsandbytes(folder), adapter).train(), SEQUENCES)
        check_loss(f"{name}, our adapter in PEFT", theirs, folder, data, f"--adapter={adapter}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        chats = write_jsonl(Path(folder, "chats.jsonl"), CHATS)
        check_mlx(Path(folder), chats)
        check_adapter_of_mlx_lm(Path(folder), chats)
        check_nf4(Path(folder), chats)
