"""PyTorch's answers for cases such as those of tests/data/layers.json. tests/common/layers.rs takes the same steps.

Usage: layer_cases.py COUNT FILE, which writes that many random cases, with their answers, for the test
`layers::pytorch::random_cases`.
"""

import json
import random
import sys

import torch
from maker import EITHER, Maker, answers, pick, some_of
from safetensors.torch import save_file
from torch import nn


def call(maker, name, inputs, options):
    x, *others = map(maker.input, inputs)
    layer = maker.adopt(getattr(nn, name)(**options))
    return list(layer(x, tuple(others) or None)) if name == "LSTMCell" else [layer(x, *others)]


def bag(maker, ids, is_weighted, options, offsets=None):
    weights = maker.input(ids) if is_weighted else None
    ids = maker.indices(ids, options["num_embeddings"])
    return [maker.adopt(nn.EmbeddingBag(**options))(ids, offsets and torch.tensor(offsets), weights)]


def unpool(maker, input, restores_size, options):
    pooled, indices = nn.MaxPool2d(**options, return_indices=True)(maker.input(input))
    unpooled = nn.MaxUnpool2d(**options)(pooled, indices, input[-2:] if restores_size else None)
    return [pooled, indices.to(torch.uint32), unpooled]


def adaptive_indices(maker, input, options):
    pooled, indices = nn.AdaptiveMaxPool2d(**options, return_indices=True)(maker.input(input))
    return [pooled, indices.to(torch.uint32)]


OPS = {op.__name__: op for op in (call, bag, unpool, adaptive_indices)}


def run(op, **case):
    maker = Maker()
    return maker.with_gradients(OPS[op](maker, **case))


def answers_for(cases):
    return answers("layers", cases, run)


def random_call():
    first, second = pick([1, 3, 16, 19]), random.randint(1, 6)
    leading, batch = [random.randint(1, 4) for _ in range(random.randint(0, 2))], pick([[], [1], [3]])
    pair = [[*leading, first], [pick([size] * 4 + [1]) for size in leading] + [first]]
    bias = some_of(bias=[False])
    cell = {"input_size": second, "hidden_size": first} | bias
    states = pick([[], [[*batch, first]]])
    bilinear = {"in1_features": first, "in2_features": second, "out_features": pick([1, 5])} | bias
    name, inputs, options = pick(
        [
            ("Bilinear", [[*leading, first], [*leading, second]], bilinear),
            ("CosineSimilarity", pair, some_of(dim=[0, -1], eps=[2**-10])),
            ("PairwiseDistance", pair, some_of(p=[1, 3], eps=[0.125], keepdim=[True])),
            ("RNNCell", [[*batch, second], *states], cell | some_of(nonlinearity=["relu"])),
            ("GRUCell", [[*batch, second], *states], cell),
            ("LSTMCell", [[*batch, second], *states, *states], cell),
        ]
    )
    return {"op": "call", "name": name, "inputs": inputs, "options": options}


def random_bag():
    count = random.randint(1, 30)
    options = {"num_embeddings": random.randint(2, 12), "embedding_dim": pick([1, 5, 16])}
    options |= some_of(mode=["sum", "sum", "max"], padding_idx=[0, -1], max_norm=[0.5])
    if pick(EITHER):
        return {"op": "bag", "ids": [random.randint(1, 4), count], "is_weighted": False, "options": options}
    offsets = [0, *sorted(random.randint(0, count) for _ in range(random.randint(0, 5)))]
    if pick(EITHER):
        offsets, options = [*offsets, count], options | {"include_last_offset": True}
    is_weighted = pick(EITHER) and "max_norm" not in options
    return {"op": "bag", "ids": [count], "offsets": offsets, "is_weighted": is_weighted, "options": options}


def random_pool():
    input = [*pick([[], [2]]), random.randint(1, 3), random.randint(1, 12), random.randint(1, 12)]
    if pick(EITHER):
        return {"op": "adaptive_indices", "input": input, "options": {"output_size": [pick([1, 3, 7]), pick([2, 5])]}}
    options = {"kernel_size": [random.randint(2, 3), random.randint(2, 3)]} | some_of(stride=[1, 2, 4], padding=[1])
    return {"op": "unpool", "input": input, "restores_size": True, "options": options}


if __name__ == "__main__":
    random.seed(0)
    cases = [pick([random_call, random_call, random_bag, random_pool])() for _ in range(int(sys.argv[1]))]
    save_file(answers_for(cases), sys.argv[2], {"cases": json.dumps(cases)})
