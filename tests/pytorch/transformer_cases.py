"""PyTorch's answers for cases such as those of tests/data/transformers.json. tests/common/transformers.rs takes the same
steps.

Usage: transformer_cases.py COUNT FILE, which writes that many random cases, with their answers, for the test
`transformers::pytorch::random_cases`.
"""

import json
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from maker import EITHER, Maker, answers, pick
from safetensors.torch import save_file
from torch import nn
from twins import rotary

warnings.filterwarnings("ignore", "Support for mismatched|enable_nested_tensor")


class MaskMaker(Maker):
    def mask(self, mask, hidden):
        if mask is None:
            return None
        [(kind, shape)] = mask.items()
        if kind == "learnt":
            return self.input(shape)
        drawn = self.next(shape)
        return (drawn < -1) == hidden if kind == "boolean" else drawn.masked_fill(drawn < -1, -torch.inf)

    def masks(self, masks, queries, keys):
        """PyTorch's `is_causal` is only a hint, so the mask has to say it."""
        attn_mask, key_padding_mask = (self.mask(masks.get(name), True) for name in ("attn_mask", "key_padding_mask"))
        if masks.get("is_causal"):
            attn_mask = hiding(torch.ones(queries, keys, dtype=torch.bool).triu(1), attn_mask, True)
        return attn_mask, key_padding_mask


def hiding(is_hidden, mask, hidden):
    """One added mask that does the work of both."""
    added = torch.zeros(is_hidden.shape, dtype=torch.float64).masked_fill(is_hidden, -torch.inf)
    if mask is None:
        return added
    return added + (torch.where(mask == hidden, -torch.inf, 0.0) if mask.dtype == torch.bool else mask)


def attention(maker, inputs, options, mask=None):
    query, key, value = map(maker.input, inputs)
    mask = maker.mask(mask, False)
    options = dict(options)
    alignment, window = options.pop("alignment", "top_left"), options.pop("sliding_window", None)
    # It takes `is_causal` only alone, and then gives NaN unless the scale is positive.
    is_odd = mask is not None or options.get("scale", 1) <= 0
    if alignment != "top_left" or window or (options.get("is_causal") and is_odd):
        queries, keys = query.shape[-2], key.shape[-2]
        ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * (alignment != "top_left")
        is_hidden = (ahead.abs() >= (window or torch.inf)) | (ahead > 0) & options.pop("is_causal", False)
        mask = hiding(is_hidden, mask, False)
    # Its mask must fit the query and the key, where ours may follow the value too.
    if min(query.dim(), value.dim()) > 2 or not options.get("enable_gqa") and value.dim() > 2:
        heads = 1 if options.get("enable_gqa") else value.shape[-3]
        query = query + torch.zeros(*value.shape[:-3], heads, 1, 1, dtype=query.dtype)
    # Its fused kernel takes no mask of fewer dimensions.
    mask = mask if mask is None else torch.atleast_2d(mask)
    return [F.scaled_dot_product_attention(query, key, value, mask, **options)]


def length(x, options):
    return x.shape[1 if x.dim() == 3 and options.get("batch_first") else 0]


def multihead(maker, inputs, masks, options, averaged=None):
    inputs = [maker.input(shape) for shape in inputs]
    query, key, value = (inputs[min(index, len(inputs) - 1)] for index in range(3))
    attn_mask, padding = maker.masks(masks, length(query, options), length(key, options))
    layer = maker.adopt(nn.MultiheadAttention(**options))
    results = layer(query, key, value, padding, averaged is not None, attn_mask, bool(averaged))
    return [result for result in results if result is not None]


def encoder(maker, input, masks, options):
    x = maker.input(input)
    masks = maker.masks(masks, length(x, options), length(x, options))
    return [maker.adopt(nn.TransformerEncoderLayer(**options))(x, *masks)]


def decoder(maker, inputs, masks, options):
    x, memory = map(maker.input, inputs)
    own = maker.masks(masks[0], length(x, options), length(x, options))
    other = maker.masks(masks[1], length(x, options), length(memory, options))
    return [maker.adopt(nn.TransformerDecoderLayer(**options))(x, memory, own[0], other[0], own[1], other[1])]


def transformer(maker, inputs, masks, options):
    src, tgt = map(maker.input, inputs)
    sources, targets = length(src, options), length(tgt, options)
    sizes = [(sources, sources), (targets, targets), (targets, sources)]
    attn_masks, paddings = zip(
        *(maker.masks(each, *size) for each, size in zip(masks, sizes, strict=True)), strict=True
    )
    return [maker.adopt(nn.Transformer(**options))(src, tgt, *attn_masks, *paddings)]


def embedding(maker, ids, options):
    ids = maker.indices(ids, options["num_embeddings"])
    layer = maker.adopt(nn.Embedding(**options))
    return [layer(ids), layer.weight.detach()]


def head(maker, input, classes, bias, options):
    x, weight = maker.input(input), maker.input([classes, input[-1]])
    logits = F.linear(x, weight, maker.input([classes]) if bias else None)
    targets = maker.indices(input[:-1], classes)
    weights = {"weight": torch.tensor(options["weight"], dtype=torch.float64)} if "weight" in options else {}
    losses = F.cross_entropy(logits.reshape(-1, classes), targets.flatten(), **options | weights)
    # The mean of no samples is 0 here, and NaN there.
    return [losses.reshape(targets.shape) if losses.dim() else losses.nan_to_num()]


OPS = {op.__name__: op for op in (attention, multihead, encoder, decoder, transformer, embedding, head)}
OPS["rotary"] = lambda maker, input, offset, options: [rotary(maker.input(input), offset=offset, **options)]


def run(op, **case):
    maker = MaskMaker()
    return maker.with_gradients(OPS[op](maker, **case))


def answers_for(cases):
    return answers("transformers", cases, run)


def random_length():
    """Often at an edge of a strip, a tile or a chunk."""
    return pick([1, random.randint(2, 20), random.randint(2, 20), pick([63, 64, 65, 128, 129, 257, 300, 530])])


def random_mask(shape):
    return pick([None, {pick(["boolean", "added", "learnt"]): shape}])


def random_attention():
    queries, keys, size = random_length(), random_length(), pick([1, 3, 16, 33, 64])
    groups = pick([1, 1, 2, 3])
    heads = pick([1, 2]) * groups
    samples = pick([[], [2], [1], [2, 2]] if queries * keys < 5000 else [[], [2]])

    def some_of(sizes):
        return [pick([size] * 5 + [1]) for size in sizes[pick([0] * 5 + [1]) :]]

    inputs = [
        [*some_of([*samples, heads]), queries, size],
        [*some_of([*samples, heads // groups]), keys, size],
        [*some_of([*samples, pick([heads // groups] * 5 + [heads])]), keys, pick([size, size, 5, 70])],
    ]
    options = {"is_causal": pick(EITHER), "enable_gqa": groups > 1 and random.random() < 0.9}
    options |= pick([{}, {}, {"scale": pick([0.5, -0.25, 0])}]) | pick([{}, {"alignment": "bottom_right"}])
    options |= pick([{}, {}, {"sliding_window": pick([1, 3, 70, 200])}])
    mask = random_mask([pick([size, size, 1]) for size in [*samples, heads, queries, keys][random.randint(0, 2) :]])
    return {"op": "attention", "inputs": inputs, "mask": mask, "options": options}


def random_layer():
    heads, batch, batch_first = pick([1, 2, 3]), pick([None, 1, 2]), pick(EITHER)
    width, queries, keys = heads * pick([2, 4]), random.randint(1, 9), random.randint(1, 9)
    options = {"batch_first": batch_first, "bias": pick(EITHER)}

    def shape(length, size=width):
        return [length, size] if batch is None else [batch, length, size] if batch_first else [length, batch, size]

    def masks(keys):
        attn_mask = random_mask(pick([[queries, keys], [(batch or 1) * heads, queries, keys]]))
        padding = random_mask([keys] if batch is None else [batch, keys])
        return {"attn_mask": attn_mask, "key_padding_mask": padding, "is_causal": pick(EITHER)}

    op = pick(["multihead", "multihead", "encoder", "decoder", "transformer"])
    if op == "multihead":
        options |= {"embed_dim": width, "num_heads": heads, "add_bias_kv": pick(EITHER), "add_zero_attn": pick(EITHER)}
        inputs = [shape(queries), shape(keys), shape(keys)][: random.randint(1, 3)]
        if len(inputs) == 3 and pick(EITHER):
            options |= {"kdim": 5, "vdim": 3}
            inputs[1:] = [shape(keys, 5), shape(keys, 3)]
        # With weights, PyTorch gives NaN for a query that sees no key.
        averaged = pick([None, *EITHER]) if options["add_bias_kv"] or options["add_zero_attn"] else None
        case = {"inputs": inputs, "masks": masks(keys if len(inputs) > 1 else queries), "averaged": averaged}
        return {"op": op, "options": options, **case}
    options |= {"d_model": width * 2, "nhead": heads, "dim_feedforward": 7, "dropout": 0, "activation": "gelu"}
    options |= {"norm_first": pick(EITHER), "layer_norm_eps": pick([1e-5, 0.5])}
    inputs = [shape(queries, width * 2), shape(keys, width * 2)]
    if op == "encoder":
        return {"op": op, "options": options, "input": inputs[0], "masks": masks(queries)}
    if op == "transformer":
        options |= {"num_encoder_layers": pick([1, 2]), "num_decoder_layers": pick([1, 2]), "layer_norm_eps": 0.5}
        of_sources = masks(keys) | {"attn_mask": random_mask([keys, keys])}
        all_masks = [of_sources, masks(queries), masks(keys)]
        return {"op": op, "options": options, "inputs": inputs[::-1], "masks": all_masks}
    return {"op": op, "options": options, "inputs": inputs, "masks": [masks(queries), masks(keys)]}


def random_other():
    leading = [random.randint(1, 6) for _ in range(random.randint(0, 3))]
    size, count = random.randint(1, 70), random.randint(1, 40)
    turned = {"dim": size // pick([2, 4]) * 2, "base": pick([10, 10000]), "interleaved": pick(EITHER)}
    table = {"num_embeddings": count, "embedding_dim": size, "padding_idx": pick([None, random.randint(-45, 45)])}
    table |= {"max_norm": pick([None, 1.0]), "norm_type": pick([1.0, 2.0, 3.5]), "scale_grad_by_freq": pick(EITHER)}
    loss = {
        "reduction": pick(["mean", "sum", "none"]),
        "ignore_index": pick([-100, 0]),
        "label_smoothing": pick([0, 0.25]),
    }
    # With weights, PyTorch's gradient is NaN too where every target is ignored.
    loss |= pick([{}, {"weight": [pick([0.5, 1, 3]) for _ in range(count)], "ignore_index": -100}])
    return pick(
        [
            {"op": "rotary", "input": [*leading, 5, size], "offset": pick([0, 7, 100000]), "options": turned},
            {"op": "embedding", "ids": leading, "options": table},
            {"op": "head", "input": [*leading, size], "classes": count, "bias": pick(EITHER), "options": loss},
        ]
    )


if __name__ == "__main__":
    random.seed(0)
    cases = [pick([random_attention, random_attention, random_layer, random_other])() for _ in range(int(sys.argv[1]))]
    save_file(answers_for(cases), sys.argv[2], {"cases": json.dumps(cases)})
