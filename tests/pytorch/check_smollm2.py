"""Holds candle-tune to transformers and PEFT on SmolLM2-135M-Instruct, and tunes that for a real task.

Usage: check_smollm2.py THE_PROGRAM [--all]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from check_hub import MODELS, compare_gradients, distance, randomly_adapted, report
from check_tune import evaluate, first_step, greedy, steps_of, tune, up_to_last_target
from peft import AutoPeftModelForCausalLM
from peft_cases import trained
from transformers import AutoTokenizer
from tune_cases import CHATS, chat, load, mean_loss, write_jsonl

MODEL = MODELS["smollm2"]
TEXT = Path("LICENSE-APACHE").read_text()
FIRST_BLOCKS = ["model.embed_tokens", *(f"model.layers.{index}" for index in range(20))]
# Each check's tokens, frozen layers and other flags. The first is the short form, and spans two chunks of the loss.
STEPS = {
    "every layer, recomputed": (400, [], ["--recompute"]),
    "the last 10 blocks": (256, FIRST_BLOCKS, []),
    "every layer, 1,024 tokens": (1024, [], []),
}


def encode(tokenizer, record):
    """The template has no `generation` tags, but each turn only adds to the text before it."""
    messages = record["messages"]
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    marks = [0] * len(ids)
    for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
        start = len(tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"])
        end = len(tokenizer.apply_chat_template(messages[: at + 1])["input_ids"]) - 1
        marks[start:end] = [1] * (end - start)
    return up_to_last_target(ids, marks)


def check_generation(scratch, tokenizer):
    """Its cache is empty, so it downloads the model."""
    prompt = "Name the three laws of motion."
    command = [sys.argv[1], "generate", MODEL, prompt, "--max-tokens=24"]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"HF_HUB_CACHE": str(scratch / "cache")})
    assert printed == greedy(load(MODEL), tokenizer, prompt, 24), printed
    print("fetched by name, it generates the text that transformers does")


def check_adapter(scratch, tokenizer):
    """PEFT's adapter takes a step here, and goes back."""
    # Those with odd white space or special tokens. An answer's first space would join the template's last line feed.
    records = [*CHATS[1:3], chat("Hi", "Hello")]
    sequences = [encode(tokenizer, record) for record in records]
    data = write_jsonl(scratch / "chats.jsonl", records)
    model = randomly_adapted(MODEL, target_modules="all-linear", r=4)
    model.save_pretrained(scratch / "adapter")

    our_loss, gradients, ours = first_step(MODEL, data, scratch / "tuned", f"--adapter={scratch}/adapter")
    assert ours == sequences, (ours, sequences)
    loss, _ = mean_loss(model, sequences)
    loss.backward()
    report("the loss with PEFT's adapter", distance(our_loss, loss), 1e-5)
    compare_gradients("its first step", gradients, {name: each.grad for name, each in trained(model).items()})

    our_loss, _ = evaluate(MODEL, data, f"--adapter={scratch}/tuned")
    assert our_loss < loss, "the step has helped"
    theirs, _ = mean_loss(AutoPeftModelForCausalLM.from_pretrained(scratch / "tuned", dtype=torch.float32), sequences)
    report("our adapter in PEFT", distance(our_loss, theirs), 1e-5)


def check_whole_model(scratch, tokenizer, name, length, frozen, flags):
    """The reference is in f64, as PyTorch's f32 moves the smallest gradients by 1e-3. The text has the pad token."""
    text = tokenizer.decode(tokenizer(TEXT.replace("\n\n", "<|im_end|>")).input_ids[:length])
    data = write_jsonl(scratch / "text.jsonl", [{"text": text}])
    flags = [*flags, *(f"--freeze={path}" for path in frozen)]
    our_loss, gradients, sequences = first_step(MODEL, data, scratch / name, *flags)
    model = load(MODEL, torch.float64)
    for path in frozen:
        model.get_submodule(path).requires_grad_(False)
    loss, _ = mean_loss(model, sequences)
    loss.backward()
    report(f"{name}, the loss", distance(our_loss, loss), 1e-5)
    compare_gradients(name, gradients, {key: each.grad for key, each in model.named_parameters() if each.requires_grad})


def losses_with_master_weights(sequences, rate):
    """A run in PyTorch with f32 weights that are rounded to bf16 for each pass."""
    model = load(MODEL)
    masters = [weight.detach().clone() for weight in model.parameters()]
    optimiser = torch.optim.AdamW(masters, lr=rate, weight_decay=0, fused=True)
    for sequence in sequences:
        for weight, master in zip(model.parameters(), masters, strict=True):
            weight.data.copy_(master.to(torch.bfloat16))
        loss, _ = mean_loss(model, [sequence])
        for master, gradient in zip(masters, torch.autograd.grad(loss, model.parameters()), strict=True):
            master.grad = gradient
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimiser.step()
        yield loss.item()


def compare_dtypes(scratch, tokenizer):
    """At this rate, most steps are below a bf16 weight's rounding. The passes see the rounded weights, so such a run
    lags behind f32, and is held against PyTorch with the same rounding."""
    rate = 3e-5
    texts = [TEXT[start : start + 600] for start in range(0, len(TEXT) - 600, 600)]
    data = write_jsonl(scratch / "texts.jsonl", [{"text": text} for text in texts])
    flags = ["--steps=40", "--batch=1", f"--lr={rate}", "--schedule=constant", "--warmup=0"]
    losses = {}
    for dtype in ("f32", "bf16", "f16"):
        tune("train", MODEL, data, f"--dtype={dtype}", f"--out={scratch / dtype}", *flags)
        losses[dtype] = [step["loss"] for step in steps_of(scratch / dtype)]
    ids = [tokenizer(texts[step["lines"][0] - 1] + "<|im_end|>").input_ids for step in steps_of(scratch / "f32")]
    losses["master weights"] = list(losses_with_master_weights([(each, [1] * len(each)) for each in ids], rate))

    means = {name: torch.tensor(each).reshape(-1, 10).mean(1) for name, each in losses.items()}
    print("the means of ten losses: " + "; ".join(f"{name} {each.numpy().round(3)}" for name, each in means.items()))
    torch.testing.assert_close(means["f16"], means["f32"], rtol=0.02, atol=0)
    torch.testing.assert_close(means["bf16"], means["master weights"], rtol=0.02, atol=0)


def check_dates(scratch, tokenizer, chats, held_out):
    """The README's run. What `--accuracy` counts must be what generation gets right."""
    path = os.pathsep.join([str(Path(sys.argv[1]).absolute().parent), os.environ["PATH"]])
    command = ["scripts/tune-dates", scratch / "dates", str(chats), str(held_out)]
    printed = subprocess.check_output(command, text=True, env=os.environ | {"PATH": path})
    before, after = re.findall(r"^loss ([\d.]+) .*\naccuracy .*: (\d+) of", printed, re.MULTILINE)
    print(f"after {chats} chats, the loss falls from {before[0]} to {after[0]}; right: {before[1]}, then {after[1]}")
    assert float(after[0]) < float(before[0]) / 4 and int(after[1]) > int(before[1])

    tuned = AutoPeftModelForCausalLM.from_pretrained(scratch / "dates/adapter", dtype=torch.float32)

    def is_right(messages):
        inputs = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_tensors="pt")
        ids = tuned.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs.input_ids.shape[1] :]
        return tokenizer.decode(ids) == messages[-1]["content"] + "<|im_end|>"

    records = [json.loads(line)["messages"] for line in (scratch / "dates/held-out.jsonl").read_text().splitlines()]
    assert sum(all(is_right(each[:end]) for end in range(2, len(each) + 1, 2)) for each in records) == int(after[1])


if __name__ == "__main__":
    is_long = "--all" in sys.argv
    with tempfile.TemporaryDirectory() as folder:
        shared = (Path(folder), AutoTokenizer.from_pretrained(MODEL))
        check_generation(*shared)
        check_adapter(*shared)
        for name, case in list(STEPS.items())[: None if is_long else 1]:
            check_whole_model(*shared, name, *case)
        if is_long:
            compare_dtypes(*shared)
        check_dates(*shared, *((400, 100) if is_long else (200, 16)))
