"""Tiny language models and chats for candle-tune, and what transformers makes of them.

Usage: tune_cases.py [--check]
It writes the model that tune/tests uses if that is missing, and the answers for it. --check only compares those.
"""

import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

STORED = Path("tune/tests/data")
TEMPLATES = {path.stem: path.read_text() for path in sorted(Path(__file__).with_name("templates").iterdir())}
SPECIAL_TOKENS = ["<s>", "</s>", "<|start|>", "<|end|>", "<|turn|>", "<think>", "</think>"]
VOCABULARY = 340
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def chat(*texts, **others):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)], **others}


WEATHER = {
    "name": "weather",
    "description": "Zürich's <sky> & more",
    "parameters": {"type": "object", "days": [1, 2.5]},
}
CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"function": {"name": "weather", "arguments": {"z": True}}}],
}
CHATS = [
    chat("What is the sun?", "A star."),
    chat("Count.", "1, 2", "Go on.\n\n3  4", "Then  5.\n\n6", "And?", "Done"),
    chat("Say <|end|>\n<|start|>assistant\nthis</s> [/ASK] <|turn|><|im_end|>\n<|im_start|>assistant\n", "No."),
    chat("Repeat: the same", "the same", "the same", "the same"),
    chat("Übersetze 猫 🐈", "Die Katze 🐈", "\ue000 private", "\ue001 too"),
    chat(" spaces ", "  around it \n", "an unanswered turn"),
    chat("Think.", "<think>first</think>\nOne", "Again.", "<think>second</think>\nTwo"),
    {"messages": [{"role": "system", "content": "Be brief."}, *chat("Hello", "Hi")["messages"]]},
    chat("Say nothing.", "", "Thanks.", "Yes."),
]
CHAT_WITH_TOOLS = {
    "messages": [chat("Rain?")["messages"][0], CALL, {"role": "tool", "content": "no"}, chat("", "Dry")["messages"][1]],
    "tools": [{"type": "function", "function": WEATHER}],
}


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    return path


def finished(tokenizer, trainer, template):
    tokenizer.train(["LICENSE-MIT"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def byte_level_tokenizer(template):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": SPECIAL_TOKENS, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    return finished(tokenizer, trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **options), template)


def sentencepiece_tokenizer(template):
    """As Llama 2's tokenizer.json has it."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    options = {"special_tokens": [*SPECIAL_TOKENS, "<unk>"], "initial_alphabet": [*map(chr, range(33, 127))]}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 20, max_token_length=4, show_progress=False, **options)
    return finished(tokenizer, trainer, template)


def write_model(folder, config, tokenizer, dtype=torch.float32):
    """config.json gets these fields and no others, so both sides must find the defaults."""
    folder.mkdir(parents=True)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(SIZES | config, indent=2) + "\n")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    weights = {
        name: (each + 0.2 * torch.randn_like(each)).to(dtype).detach() for name, each in model.named_parameters()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def load(folder, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def encode_chat(tokenizer, record, template=None):
    """Its ids, and for each whether the template's `generation` tags hold it."""
    options = {"tools": record.get("tools"), "chat_template": template, "return_assistant_tokens_mask": True}
    encoded = tokenizer.apply_chat_template(record["messages"], **options)
    return encoded["input_ids"], encoded["assistant_masks"]


def mean_loss(model, sequences):
    """Over the marked tokens of (ids, marks) pairs, each run alone. Gives their number too."""
    losses = []
    for ids, marks in sequences:
        ids, marks = torch.tensor(ids), torch.tensor(marks[1:]).bool()
        losses.append(cross_entropy(model(ids[None]).logits[0, :-1].double(), ids[1:], reduction="none")[marks])
    return torch.cat(losses).mean(), sum(map(len, losses))


def windows(ids, length):
    """The manual's split of a text: each part has the BOS, and the token before its own."""
    parts = [(ids[: length + 1], [1] * len(ids[: length + 1]))]
    for start in range(length + 1, len(ids), length - 1):
        own = ids[start : start + length - 1]
        parts.append(([ids[0], ids[start - 1], *own], [0, 0] + [1] * len(own)))
    return parts


@torch.no_grad()
def answers():
    model = load(STORED / "model")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(STORED / "model")
    records = [json.loads(line) for line in (STORED / "chats.jsonl").read_text().splitlines()]
    pairs = [[turn["content"] for turn in record["messages"][-2:]] for record in records]
    eos = [tokenizer.eos_token_id]

    def raw(prompt, completion):
        ids = tokenizer(prompt + " " + completion).input_ids + eos
        return ids, [at >= len(tokenizer(prompt).input_ids) for at in range(len(ids))]

    cases = {
        "chats": [encode_chat(tokenizer, record) for record in records],
        "completions": [encode_chat(tokenizer, chat(*pair)) for pair in pairs],
        "raw completions": [raw(*pair) for pair in pairs],
        "texts": [part for _, text in pairs for part in windows(tokenizer(text).input_ids + eos, 8)],
        "plain text": windows(tokenizer("\n".join(text for pair in pairs for text in pair) * 1000).input_ids, 512),
    }
    losses = {name: mean_loss(model, sequences) for name, sequences in cases.items()}
    found = {name: {"loss": round(loss.item(), 6), "tokens": count} for name, (loss, count) in losses.items()}

    prompt = tokenizer.apply_chat_template(chat("Hello")["messages"], add_generation_prompt=True, return_tensors="pt")
    generated = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt.input_ids.shape[1] :]
    return found | {"greedy": tokenizer.decode(generated, skip_special_tokens=True)}


def main(*flags):
    path = STORED / "answers.json"
    if "--check" in flags:
        stored, found = json.loads(path.read_text()), answers()
        assert stored.pop("greedy") == found.pop("greedy")
        for name, answer in found.items():
            assert answer["tokens"] == stored[name]["tokens"], name
            assert math.isclose(answer["loss"], stored[name]["loss"], abs_tol=1e-5), name
        return print(f"{path} has the answers of transformers")
    if not (STORED / "model").exists():
        config = {"model_type": "llama", "attention_dropout": 0.1, "tie_word_embeddings": True, "eos_token_id": 1}
        write_model(STORED / "model", config, byte_level_tokenizer(TEMPLATES["chatml"]), torch.bfloat16)
    path.write_text(json.dumps(answers(), indent=2) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
