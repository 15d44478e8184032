"""Holds candle-tune to transformers and PEFT, on a tiny random model of each kind.

Usage: check_tune.py THE_PROGRAM
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from check_hub import compare_gradients, distance, report
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast, get_scheduler
from tune_cases import (
    CHAT_WITH_TOOLS,
    CHATS,
    TEMPLATES,
    byte_level_tokenizer,
    chat,
    encode_chat,
    load,
    mean_loss,
    sentencepiece_tokenizer,
    write_jsonl,
    write_model,
)

LLAMA = {"model_type": "llama"}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
YARN_OPTIONS = {"beta_fast": 4, "beta_slow": 0.5, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GEMMA = {"model_type": "gemma3_text", "head_dim": 12, "sliding_window": 6, "num_hidden_layers": 3, **GROUPED}
CONFIGS = {
    "Llama with only its sizes": LLAMA,
    "Llama with biases": {**LLAMA, "attention_bias": True, "mlp_bias": True, "head_dim": 24, "hidden_act": "gelu"},
    "Llama, tied, with a pad token": {**LLAMA, **GROUPED, "tie_word_embeddings": True, "pad_token_id": 3},
    "Llama with linear scaling": {**LLAMA, "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "Llama with llama3 scaling": {**LLAMA, "rope_theta": 500.0, "rope_scaling": LLAMA3, "pad_token_id": -1},
    "Llama with YaRN": {**LLAMA, "rope_scaling": YARN},
    "Llama with YaRN's options": {**LLAMA, "rope_parameters": {**YARN, **YARN_OPTIONS, "rope_theta": 100.0}},
    "Llama that drops all attention": {**LLAMA, "attention_dropout": 1.0, "attention_bias": True},
    "Mistral": {"model_type": "mistral", "sliding_window": 7, **GROUPED},
    "Mistral with no window": {"model_type": "mistral", "sliding_window": None, "head_dim": 6, **GROUPED},
    "Qwen2": {"model_type": "qwen2", "sliding_window": 3, "tie_word_embeddings": True, **GROUPED},
    "Qwen2 with a window": {"model_type": "qwen2", **QWEN_WINDOW, **GROUPED},
    "Qwen3": {"model_type": "qwen3", "rope_scaling": {**YARN, "attention_factor": 1.5}, **GROUPED},
    "Qwen3 with biases": {"model_type": "qwen3", "attention_bias": True, "head_dim": 8, **QWEN_WINDOW, **GROUPED},
    "Gemma 3": {**GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "Gemma 3 with only local layers": GEMMA,
    "Gemma 3, untied": {
        **GEMMA,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 9,
        "rope_local_base_freq": 30.0,
        "tie_word_embeddings": False,
    },
}


def tune(*arguments):
    job = subprocess.run([sys.argv[1], *arguments], capture_output=True, text=True, check=False)
    assert job.returncode == 0, job.stderr
    return job.stdout


def evaluate(*arguments):
    loss, tokens = re.fullmatch(r"loss (\d+\.\d{5}) over (\d+) tokens\n", tune("eval", *arguments)).groups()
    return torch.tensor(float(loss)), int(tokens)


def steps_of(out):
    return [step for step in map(json.loads, (out / "metrics.jsonl").read_text().splitlines()) if "lines" in step]


def first_step(model, data, out, *flags):
    """Its loss, its gradients, and by line each record's ids and marks up to its last target."""
    tune("train", model, data, "--steps=1", "--batch=64", f"--out={out}", f"--first-step={out}.first", *flags)
    gradients = load_file(f"{out}.first")
    inputs, places, targets, loss = (gradients.pop(name) for name in ("inputs", "places", "targets", "loss"))
    labels = torch.full([inputs.numel()], -1).index_put([places.long()], targets.long()).view_as(inputs)
    sequences = {}
    for line, ids, row in zip(steps_of(out)[0]["lines"], inputs.tolist(), labels.tolist(), strict=True):
        end = max(at for at, label in enumerate(row) if label >= 0) + 1
        assert all(label in (-1, following) for label, following in zip(row, ids[1:end], strict=False))
        sequences[line] = ([*ids[:end], row[end - 1]], [0] + [int(label >= 0) for label in row[:end]])
    return loss, gradients, [sequences[line] for line in sorted(sequences)]


def up_to_last_target(ids, marks):
    end = len(marks) - marks[::-1].index(1)
    return ids[:end], marks[:end]


def greedy(model, tokenizer, prompt, count, **options):
    inputs = tokenizer.apply_chat_template(chat(prompt)["messages"], add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True) + "\n"


def check_families(scratch, data):
    tokenizer = byte_level_tokenizer(TEMPLATES["chatml"])
    sequences = [encode_chat(tokenizer, record) for record in CHATS]
    for index, (name, config) in enumerate(CONFIGS.items()):
        folder = write_model(scratch / name, config | {"eos_token_id": 1}, tokenizer)
        model = load(folder, torch.float64).train()
        loss, count = mean_loss(model, sequences)
        loss.backward()
        flags = ["--recompute"] if index % 2 else ["--pass-tokens=200"]
        our_loss, gradients, _ = first_step(folder, data, scratch / "out", *flags)
        assert distance(our_loss, loss) < 1e-6, name
        compare_gradients(name, gradients, {name: each.grad for name, each in model.named_parameters()})

        # The same config with every field, as this transformers writes it.
        AutoConfig.from_pretrained(folder).save_pretrained(folder)
        model.eval()
        expected, _ = mean_loss(model, sequences)
        our_loss, our_count = evaluate(folder, data)
        assert our_count == count and abs(our_loss - expected) < 2e-5, name
        assert abs(evaluate(folder, data, "--dtype=bf16")[0] / expected - 1) < 5e-3, name
        answer = greedy(model, tokenizer, "What is the sun?", 30, eos_token_id=[1, 3])
        assert tune("generate", folder, "What is the sun?", "--max-tokens=30") == answer, name


def check_templates(scratch):
    for name, template in TEMPLATES.items():
        tokenizers = {"bytes": byte_level_tokenizer(template)}
        tokenizers |= dict.fromkeys(("pieces", "pieces, LlamaTokenizer"), sentencepiece_tokenizer(template))
        for kind, tokenizer in tokenizers.items():
            folder = write_model(scratch / f"{name} {kind}", LLAMA | {"eos_token_id": 1}, tokenizer)
            if "LlamaTokenizer" in kind:
                path = folder / "tokenizer_config.json"
                path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizer"}))
            # Without bytes, a tokenizer has no tokens for the rarer characters, and that class then leaves them out.
            records = [*CHATS, CHAT_WITH_TOOLS] if "tool_calls" in template else CHATS
            records = [record for record in records if kind == "bytes" or str(record).isascii()]
            tokenizer = AutoTokenizer.from_pretrained(folder)
            _, _, sequences = first_step(folder, write_jsonl(scratch / "some.jsonl", records), scratch / "out")
            for record, ours in zip(records, sequences, strict=True):
                expected = up_to_last_target(*encode_chat(tokenizer, record))
                assert ours == expected, (name, kind, record, ours, expected)
        print(f"the template {name}: the ids and the masks are those of transformers")


def check_added_reasoning(scratch):
    """Training covers the empty block that the template adds, and `eval` only the answer's own text."""
    folder = scratch / "thinking bytes"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for answer in ("Two", "<think>well</think>\nTwo"):
        data = write_jsonl(scratch / "one.jsonl", [chat("One?", answer)])
        assert evaluate(folder, data)[1] == len(tokenizer.tokenize(answer + "<|end|>"))


def check_run(scratch, data):
    """Whole runs against a loop in PyTorch, and what they save."""
    tokenizer = byte_level_tokenizer(TEMPLATES["chatml"])
    sequences = [encode_chat(tokenizer, record) for record in CHATS]
    base = write_model(scratch / "base", CONFIGS["Gemma 3"] | {"dtype": "bfloat16"}, tokenizer, torch.bfloat16)
    recipe = ["--steps=12", "--batch=2", "--accumulate=2", "--lr=1e-2", "--warmup=2", "--weight-decay=0.1", "--seed=5"]
    for schedule, flags in (("linear", []), ("cosine", ["--lora"])):
        out = scratch / schedule
        tune("train", base, data, *recipe, f"--schedule={schedule}", f"--out={out}", *flags)
        model = load(base)
        torch.manual_seed(5)
        if flags:
            model = get_peft_model(model, LoraConfig(target_modules="all-linear", r=8, lora_alpha=16))
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [{"params": [each for each in trained if each.dim() == dim]} for dim in (1, 2)]
        optimiser = torch.optim.AdamW([groups[0] | {"weight_decay": 0}, groups[1]], lr=1e-2, weight_decay=0.1)
        rates = get_scheduler(schedule, optimiser, 2, 12)
        gaps = []
        for step in steps_of(out):
            loss, _ = mean_loss(model, [sequences[line - 1] for line in step["lines"]])
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            gaps += [distance(step["loss"], loss), distance(step["gradient_norm"], norm)]
            optimiser.step()
            optimiser.zero_grad()
            rates.step()
        report(f"twelve steps with a {schedule} schedule {flags}", max(gaps), 1e-3)

    whole, adapter, merged = scratch / "linear", scratch / "cosine", scratch / "merged"
    peft = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    ours, _ = evaluate(base, data, f"--adapter={adapter}")
    report("the adapter in PEFT", distance(ours, mean_loss(peft, sequences)[0]), 1e-5)
    tune("merge", base, f"--adapter={adapter}", f"--out={merged}")
    tune("merge", base, f"--adapter={adapter}", "--save-dtype=f32", f"--out={scratch}/exact")
    expected = peft.merge_and_unload().state_dict()
    gaps = [distance(each, expected[name]) for name, each in load(scratch / "exact", "auto").state_dict().items()]
    report("the merged weights in f32", max(gaps), 1e-6)
    for name, each in load(merged).state_dict().items():
        torch.testing.assert_close(each, expected[name], rtol=2**-7, atol=1e-7)
    for folder in (whole, merged):
        assert {each.dtype for each in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}
        assert load(folder, "auto").dtype == torch.bfloat16
        report(
            f"{folder.name} in transformers",
            distance(evaluate(folder, data)[0], mean_loss(load(folder), sequences)[0]),
            1e-5,
        )
    for folder in (whole, adapter, merged):
        assert encode_chat(AutoTokenizer.from_pretrained(folder), CHATS[1]) == sequences[1]


def check_adapter_of_peft(scratch):
    """DoRA on some blocks and on the embedding, which `train` doesn't make, is evaluated and merged as PEFT does."""
    tokenizer = sentencepiece_tokenizer(TEMPLATES["chatml"])
    base = write_model(scratch / "dora-base", LLAMA | {"tie_word_embeddings": False}, tokenizer)
    targets = {"embedding": {"target_modules": ["embed_tokens", "q_proj"]}}
    targets["blocks"] = {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}
    for name, options in targets.items():
        peft = get_peft_model(load(base), LoraConfig(use_dora=True, **options))
        for parameter in filter(lambda each: each.requires_grad, peft.parameters()):
            parameter.data += 0.1 * torch.randn_like(parameter)
        adapter, merged = scratch / f"dora-{name}", scratch / f"dora-{name}-merged"
        peft.save_pretrained(adapter)
        tune("merge", base, f"--adapter={adapter}", "--save-dtype=f32", f"--out={merged}")
        ids = torch.arange(20)[None]
        report(f"DoRA on the {name}, merged", distance(load(merged)(ids).logits, peft.eval()(ids).logits), 1e-5)


def check_sampling(scratch):
    """The first tokens of many seeds against the chances that transformers gives."""
    tokenizer = sentencepiece_tokenizer(TEMPLATES["chatml"])
    folder = write_model(scratch / "sampled", LLAMA | {"eos_token_id": 1}, tokenizer)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(chat("Hi")["messages"], add_generation_prompt=True, return_tensors="pt")
    draws = 300
    for options in ({"temperature": 0.3, "top_k": 4}, {"temperature": 0.4, "top_k": 30, "top_p": 0.6}):
        wanted = {"max_new_tokens": 1, "do_sample": True, "output_scores": True, "return_dict_in_generate": True}
        chances = load(folder).generate(**inputs, **wanted, **options).scores[0][0].softmax(0)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        drawn = [tune("generate", folder, "Hi", "--max-tokens=1", f"--seed={seed}", *flags) for seed in range(draws)]
        expected = {}
        for token in chances.nonzero().flatten().tolist():
            text = tokenizer.decode(token, skip_special_tokens=True) + "\n"
            expected[text] = expected.get(text, 0) + draws * chances[token].item()
        assert set(drawn) == expected.keys(), (set(drawn), expected)
        assert all(abs(drawn.count(text) - mean) < 3.5 * mean**0.5 for text, mean in expected.items()), expected
        print(f"{draws} draws with {' '.join(flags)} have the {len(expected)} tokens and chances of transformers")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        chats = write_jsonl(Path(name, "chats.jsonl"), CHATS)
        check_families(Path(name), chats)
        check_templates(Path(name))
        check_added_reasoning(Path(name))
        check_run(Path(name), chats)
        check_adapter_of_peft(Path(name))
        check_sampling(Path(name))
