"""Holds the examples digit_lines, triplets and translation against the same programs in PyTorch, from the same seeds.

Usage: check_programs.py FOLDER_OF_BUILT_EXAMPLES [FILE], where FILE gets the curves that `plot_losses` draws.
"""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

# Rounding errors grow as a model trains, so only the first reports can agree closely.
CLOSE_REPORTS = 5


def split_digits():
    """The training and the held-out samples, each as images and labels."""
    data = load_file("models/digits/data.safetensors")
    torch.manual_seed(0)
    order = torch.randperm(len(data["labels"]))
    parts = order[len(order) // 5 :], order[: len(order) // 5]
    return [(data["images"][part].flatten(1) / 16, data["labels"][part].long()) for part in parts]


def shuffled(images, labels):
    order = torch.randperm(len(labels))
    return images[order], labels[order]


def train(optimiser, losses, steps):
    """The loss of every tenth step."""
    history = []
    for loss in itertools.islice(losses, steps):
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        history.append(loss.item())
    return history[9::10]


def digit_lines():
    training, held_out = split_digits()
    torch.manual_seed(1)
    lstm, head = nn.LSTM(8, 48, bidirectional=True), nn.Linear(96, 11)

    def run(digits, count):
        images, labels = (part[: count * 5] for part in shuffled(*digits))
        columns = images.reshape(count, 5, 8, 8).permute(1, 3, 0, 2).reshape(40, count, 8)
        counts = 1 + torch.arange(count) % 5
        features, _ = pad_packed_sequence(lstm(pack_padded_sequence(columns, 8 * counts, enforce_sorted=False))[0])
        return head(features).log_softmax(-1), labels.reshape(count, 5), 8 * counts, counts

    optimiser = torch.optim.AdamW([*lstm.parameters(), *head.parameters()], 0.02)
    losses = train(optimiser, (F.ctc_loss(*run(training, 30), blank=10) for _ in itertools.count()), 1000)
    log_probs, *rest = run(held_out, 70)
    right = [
        [label for label in classes[:width].unique_consecutive().tolist() if label != 10] == labels[:count].tolist()
        for classes, labels, width, count in zip(log_probs.argmax(2).T, *rest, strict=True)
    ]
    return losses, torch.tensor(right)


def triplets():
    training, held_out = split_digits()
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))

    def loss():
        images, labels = shuffled(*training)
        is_alike = labels[:128, None] == labels
        positives, negatives = (fits.int().triu(1).argmax(1) for fits in (is_alike, ~is_alike))
        return F.triplet_margin_loss(model(images[:128]), model(images[positives]), model(images[negatives]))

    losses = train(torch.optim.RAdam(model.parameters(), 0.02), (loss() for _ in itertools.count()), 500)
    nearest = F.pairwise_distance(model(held_out[0])[:, None], model(training[0])).argmin(1)
    return losses, training[1][nearest] == held_out[1]


def sentence(number, is_german):
    hundreds, rest, units = number // 100, number % 100, number % 10
    words = [2 + hundreds, 30] if hundreds else []
    if rest < 20:
        words += [2 + rest] if rest else []
    elif units:
        words += [2 + units, 31, 20 + rest // 10] if is_german else [20 + rest // 10, 2 + units]
    else:
        words += [20 + rest // 10]
    return [1, *words, 2, *[0] * (5 - len(words))]


def translation():
    torch.manual_seed(1)
    numbers = torch.randperm(1000).tolist()
    english, german = (torch.tensor([sentence(each, is_german) for each in numbers]) for is_german in (False, True))
    model = nn.ModuleList([nn.Embedding(32, 32), nn.Embedding(32, 32), nn.Embedding(7, 32)])
    model += [nn.Transformer(32, 4, 2, 2, 64, 0.0, "gelu", batch_first=True), nn.Linear(32, 32)]
    of_english, of_german, places, transformer, head = model

    def logits(src, tgt):
        length = tgt.shape[1]
        masks = {"src_key_padding_mask": src == 0, "memory_key_padding_mask": src == 0}
        masks["tgt_mask"] = transformer.generate_square_subsequent_mask(length)
        return head(transformer(of_english(src) + places.weight, of_german(tgt) + places.weight[:length], **masks))

    batches = itertools.cycle(zip(english[200:].split(32), german[200:].split(32), strict=True))
    all_losses = (F.cross_entropy(logits(src, tgt[:, :-1]).mT, tgt[:, 1:], ignore_index=0) for src, tgt in batches)
    losses = train(torch.optim.AdamW(model.parameters(), 0.003), all_losses, 300)
    made = german[:200, :1]
    for _ in range(6):
        made = torch.cat([made, logits(english[:200], made)[:, -1:].argmax(2)], 1)
    return losses, ((made == german[:200]) | (german[:200] == 0)).all(1)


def check(program, least_accuracy):
    printed = subprocess.check_output(Path(sys.argv[1], program.__name__), text=True)
    *ours, accuracy = map(float, re.findall(r"(?:loss|accuracy) ([\d.]+)", printed))
    theirs, is_right = program()
    their_accuracy = 100 * is_right.float().mean().item()
    gaps = (torch.tensor(ours) / torch.tensor(theirs) - 1).abs()
    gap = gaps[:CLOSE_REPORTS].max().item()
    print(
        f"{program.__name__}: the first {10 * CLOSE_REPORTS} steps' losses are within {gap:.0e} of PyTorch's,",
        f"and the held-out accuracy is {accuracy}% beside {their_accuracy:.1f}%",
    )
    assert gap < 1e-3 and min(accuracy, their_accuracy) >= least_accuracy
    return ours, theirs


curves = check(digit_lines, 60)
check(triplets, 95)
check(translation, 95)
if sys.argv[2:]:
    points = [[[10 * index, loss] for index, loss in enumerate(curve, 1)] for curve in curves]
    Path(sys.argv[2]).write_text(json.dumps([["PyTorch", points[1]], ["candle-layers", points[0]]]))
