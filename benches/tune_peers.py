"""One epoch of LoRA in TRL or in mlx-lm, with the settings of benches/tune.py. It saves its adapter.

Usage: tune_peers.py trl MODEL DATA OUT [same-batches] [recompute] [bf16]
       tune_peers.py mlx MODEL DATA OUT STEPS
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

# mlx must come after it.
import torch

from tune import ALPHA, BATCH, RANK, RATE, WARMUP

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def marking_our_tokens(template: str) -> str:
    """TRL's own marks for this template also take in the line feed after the end of a turn."""
    content = " + message['content'] + '<|im_end|>' + '\n'}}"
    plain = "{{ message['content'] }}<|im_end|>"
    marked = "{% generation %}" + plain + "{% endgeneration %}"
    assert content in template
    choice = "{% if message['role'] == 'assistant' %}" + marked + "{% else %}" + plain + "{% endif %}"
    return template.replace(content, "}}" + choice + "{{ '\n' }}")


def trl(model: str, data: str, out: str, *options: str) -> float:
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    records = [json.loads(line) for line in Path(data).read_text().splitlines()]
    settings = SFTConfig(
        output_dir=out,
        use_cpu=True,
        bf16="bf16" in options,
        gradient_checkpointing="recompute" in options,
        train_sampling_strategy="sequential" if "same-batches" in options else "random",
        assistant_only_loss=True,
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        learning_rate=RATE,
        lr_scheduler_type="cosine",
        warmup_steps=WARMUP,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=0,
    )
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16 if settings.bf16 else torch.float32)
    # The same seed gives candle-tune's initial adapters.
    torch.manual_seed(0)
    adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules=TARGETS, r=RANK, lora_alpha=ALPHA))
    tokenizer = AutoTokenizer.from_pretrained(model)
    if "same-batches" in options:
        tokenizer.chat_template = marking_our_tokens(tokenizer.chat_template)
    trainer = SFTTrainer(adapted, settings, train_dataset=Dataset.from_list(records), processing_class=tokenizer)
    seconds: float = trainer.train().metrics["train_runtime"]
    trainer.save_model(out)
    return seconds


def mlx(model: str, data: str, out: str, steps: str) -> float:
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.lora import CONFIG_DEFAULTS, train_model
    from mlx_lm.tuner.datasets import ChatDataset

    loaded, tokenizer = load(model)[:2]
    loaded.set_dtype(mx.float32)
    records = [json.loads(line) for line in Path(data).read_text().splitlines()]
    schedule = {"name": "cosine_decay", "warmup": WARMUP, "arguments": [RATE, int(steps) - WARMUP]}
    settings = CONFIG_DEFAULTS | {
        "num_layers": -1,
        "batch_size": BATCH,
        "iters": int(steps),
        "lr_schedule": schedule,
        "lora_parameters": {"rank": RANK, "dropout": 0.0, "scale": ALPHA / RANK},
        "adapter_path": out,
    }
    start = time.perf_counter()
    train_model(SimpleNamespace(**settings), loaded, ChatDataset(records, tokenizer, mask_prompt=True), [])
    return time.perf_counter() - start


if __name__ == "__main__":
    seconds = trl(*sys.argv[2:]) if sys.argv[1] == "trl" else mlx(*sys.argv[2:])
    print(f"the steps took {seconds:.2f} s")
