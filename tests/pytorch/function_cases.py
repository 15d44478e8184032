"""PyTorch's answers for cases such as those of tests/data/functions.json. tests/common/functions.rs has our rows.

Usage: function_cases.py COUNT FILE, which writes that many random cases, with their answers, for the test
`functions::pytorch::random_cases`.
"""

import json
import random
import sys
import warnings
from functools import partial
from math import inf, nan

import torch
import torch.nn.functional as F
from maker import Maker, answers
from safetensors.torch import save_file

warnings.filterwarnings("ignore", r"var\(\): degrees of freedom")


def tensor(operand):
    return torch.as_tensor(operand, dtype=torch.float64)


def clamp(x, *bounds):
    """PyTorch takes two numbers or two tensors."""
    return x.clamp(*(map(tensor, bounds) if any(map(torch.is_tensor, bounds)) else bounds))


def reduction(function, keepdim=False):
    """With no dims PyTorch reduces everything, and candle nothing."""

    def reduce(x, dims, **options):
        options = {name: float(value) for name, value in options.items()}
        if not dims:
            return function(x.unsqueeze(-1), dim=-1, **options)
        return function(x, dim=dims, keepdim=keepdim, **options)

    return reduce


def used_part(source, ids):
    """PyTorch's scatters take a source that is larger than the ids, but their backward passes don't."""
    return source[tuple(map(slice, ids.shape))]


def scatter(x, ids, source, dim):
    """PyTorch also gives a gradient to an element that a later one overwrites."""
    x.scatter(dim, ids, source)  # For its refusals.
    source, places = used_part(source, ids), torch.arange(ids.numel()).reshape(ids.shape)
    last = torch.zeros_like(x, dtype=torch.long).scatter_reduce(dim, ids, places, "amax")
    return x.scatter(dim, ids, source.where(last.gather(dim, ids) == places, source.detach()))


def scatter_add(x, ids, source, dim):
    x.scatter_add(dim, ids, source)  # For its refusals.
    return x.scatter_add(dim, ids, used_part(source, ids))


def sort(x, dim, descending):
    values, ids = x.sort(dim=dim, descending=descending, stable=True)
    return values, ids.to(torch.uint32)


def topk(x, count, dim):
    """PyTorch's leaves the order of ties open."""
    return [part.narrow(dim, 0, count) for part in sort(x, dim, descending=True)]


def pad(x, pads, mode, value=None):
    """Only PyTorch's constant mode takes any rank, so the others go one dim at a time."""
    if mode == "constant":
        return F.pad(x, pads, mode, value)
    for number, pair in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        rows = x.movedim(-number, -1)
        padded = F.pad(rows.reshape(1, -1, rows.shape[-1]), pair, mode)
        x = padded.reshape(*rows.shape[:-1], -1).movedim(-1, -number)
    return x


REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "var": torch.var, "max": torch.amax, "min": torch.amin}
REDUCTIONS |= {"vector_norm": torch.linalg.vector_norm}
SAME_NAME = "neg abs sqrt exp log sin cos erf rsqrt log1p expm1 add sub mul div pow masked_fill matmul"
SAME_NAME += " cumsum squeeze unsqueeze permute flip tril triu"
TWINS = {
    **{name: getattr(torch, name) for name in SAME_NAME.split()},
    **{name: reduction(function) for name, function in REDUCTIONS.items()},
    **{f"{name}_keepdim": reduction(function, keepdim=True) for name, function in REDUCTIONS.items()},
    **{f"{name}_all": REDUCTIONS[name] for name in ("sum", "mean", "max", "min")},
    **{function.__name__: function for function in (clamp, scatter, scatter_add, topk, pad)},
    **{function.__name__: function for function in (F.linear, F.normalize, F.cosine_similarity)},
    "sqr": torch.square,
    "recip": torch.reciprocal,
    "powf": torch.pow,
    "affine": lambda x, mul, add: x * mul + add,
    "to_dtype": lambda x: x.bfloat16().double(),
    "maximum": lambda x, y: x.maximum(tensor(y)),
    "minimum": lambda x, y: x.minimum(tensor(y)),
    "where_cond": torch.where,
    "einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "log_sum_exp": reduction(torch.logsumexp),
    "norm": torch.linalg.vector_norm,
    "gather": lambda x, ids, dim: x.gather(dim, ids),
    "index_select": lambda x, ids, dim: x.index_select(dim, ids),
    "index_add": lambda x, ids, source, dim: x.index_add(dim, ids, source),
    "sort_last_dim": lambda x, ascending: sort(x, -1, not ascending),
    "one_hot": lambda ids, count: F.one_hot(ids, count).double(),
    "contiguous": torch.Tensor.contiguous,
    "t": lambda x: x.transpose(-2, -1),
    "flatten_all": torch.flatten,
    "flatten_from": lambda x, dim: x.flatten(dim),
    "flatten_to": lambda x, dim: x.flatten(0, dim),
    "transpose": lambda x, dims: x.transpose(*dims),
    "reshape": lambda x, sizes: x.reshape(sizes),
    "expand": lambda x, sizes: x.expand(sizes),
    "repeat": lambda x, sizes: x.repeat(sizes + [1] * (x.dim() - len(sizes))),
    "narrow": lambda x, dim, start, count: x.narrow(dim, start, count),
    "roll": lambda x, shift, dim: x.roll(shift, dim),
    "unfold": lambda x, dim, count, step: x.unfold(dim, count, step),
    "cat": lambda *parts, dim: torch.cat(parts, dim),
    "stack": lambda *parts, dim: torch.stack(parts, dim),
    "chunk": lambda x, count, dim: x.chunk(count, dim),
    "split": lambda x, sizes, dim: x.split_with_sizes(sizes, dim),
}


def grid(name, points, rank):
    """Every combination of the points, as one flat tensor for each operand."""
    columns = torch.cartesian_prod(*[tensor(points)] * rank).unbind(1)
    return {f"{name}/{index}": column for index, column in enumerate(columns)}


ROWS = [
    *([0, 0, 0, 0], [0, -0.0, 2, -1], [2, -2, 2, 0.5], [-1, 3, -1, 3], [1, 1, 1, 1], [-100, 100, 99, 0]),
    *([1, -inf, 2, 3], [1, 2, inf, 3], [inf, 1, inf, 2], [1, inf, -inf, 2], [-inf] * 4),
    *([1, nan, 2, 3], [nan, inf, nan, -inf]),
]
# All are exact in every dtype.
SPECIAL = {
    "points": tensor([sign * size for size in (0.0, 2**-10, 0.5, 1, 2, 3, 20, inf) for sign in (1, -1)] + [nan]),
    **grid("pairs", [-inf, -3, -1, -0.5, -0.0, 0, 0.5, 1, 2, inf, nan], 2),
    **grid("triples", [-inf, -1, 0, 1, inf, nan], 3),
    "rows": tensor(ROWS),
    "rows/other": tensor(ROWS).roll(1, 0),
}


def make(maker, input):
    match input:
        case list(shape):
            return maker.input(shape)
        case {"positive": shape}:
            return maker.track(maker.next(shape).abs() + 0.25)
        case {"tied": shape}:
            return maker.track(maker.next(shape).floor())
        case {"mask": shape}:
            return maker.indices(shape, 2).bool()
        case {"ids": ids}:
            return maker.indices(ids["shape"], ids["below"]).expand(ids.get("expanded", ids["shape"]))
        case str(name):
            return maker.track(SPECIAL[name].clone())
    return float(input)


def outputs_of(maker, function, inputs, options):
    outputs = TWINS[function](*(make(maker, input) for input in inputs), **options)
    return [outputs] if torch.is_tensor(outputs) else list(outputs)


def run(**case):
    maker = Maker()
    return maker.with_gradients(outputs_of(maker, **case))


def run_edge(**case):
    """The gradient that comes in is never zero, which would hide a point."""
    maker = Maker()
    outputs = outputs_of(maker, **case)
    return [*outputs, *torch.autograd.grad(outputs[0], maker.tracked, maker.next(outputs[0].shape).abs() + 0.25)]


def answers_for(cases, prefix="functions", run=run):
    return answers(prefix, [{"options": {}} | case for case in cases], run)


def edge_answers_for(cases):
    inputs = {f"special/{name}": values.clone() for name, values in SPECIAL.items()}
    return inputs | answers_for(cases, "edges", run_edge)


pick, between = random.choice, random.randint
SIZES = [1, 1, 2, 2, 3, 4, 5, 8, 17]


def rarely():
    return random.random() < 0.04


def case(function, *inputs, **options):
    return {"function": pick(function.split()), "inputs": inputs, "options": options}


def any_shape(least_rank=0, may_be_empty=True):
    shape = [pick(SIZES) for _ in range(between(least_rank, 4))]
    if shape and may_be_empty and rarely():
        shape[random.randrange(len(shape))] = 0
    elif 0 < len(shape) < 3 and random.random() < 0.1:
        shape[random.randrange(len(shape))] = pick([70, 300, 2100, 5003])
    return shape


def any_dim(shape):
    return len(shape) + 1 if rarely() else random.randrange(len(shape))


def some_dims(shape):
    return random.sample(range(len(shape)), between(0, len(shape)))


def spoiled(shape):
    """Now and then, a shape that may not fit."""
    return [size + pick([0, 1]) for size in shape] if rarely() else list(shape)


def broadcasting_to(shape):
    return spoiled([pick([size, size, 1]) for size in shape[pick([0, between(0, len(shape))]) :]])


def maybe_tied(shape):
    return pick([shape, {"tied": shape}])


def ids(shape, below):
    expanded = {"shape": [pick([size, 1]) for size in shape], "expanded": shape}
    return {"ids": {"below": below + rarely()} | pick([{"shape": shape}, {"shape": shape}, expanded])}


def random_elementwise():
    shape = any_shape()
    part, number = partial(broadcasting_to, shape), partial(pick, [-1, 0, 0.5, 1, 2])
    return pick(
        [
            case("neg abs sqr exp sin cos erf expm1 to_dtype", shape),
            case("sqrt recip log rsqrt log1p", {"positive": shape}),
            case("powf", {"positive": shape}, exponent=pick([-2, -1, -0.5, 0, 0.5, 1, 1.75, 2, 3])),
            case("affine", shape, mul=number(), add=number()),
            case("add sub mul", part(), pick([part(), part(), number()])),
            case("div", part(), pick([{"positive": part()}, -3])),
            case("pow", {"positive": part()}, pick([part(), number()])),
            case("maximum minimum", maybe_tied(part()), pick([maybe_tied(part()), number()])),
            case("clamp", maybe_tied(part()), *(pick([maybe_tied(part()), number()]) for _ in range(2))),
            case("where_cond", {"mask": part()}, *random.sample([part(), part(), number()], 2)),
            case("masked_fill", part(), {"mask": part()}, pick([[], number()])),
        ]
    )


def random_product():
    stack = [pick([1, 2, 3]) for _ in range(between(0, 3))]
    rows, terms, columns = (0 if rarely() else pick(SIZES) for _ in range(3))
    terms = pick([2100, 5003]) if rarely() and len(stack) < 2 else terms
    left = pick([[terms], *[[*broadcasting_to(stack), rows, terms]] * 3])
    right = pick([[terms], *[[*broadcasting_to(stack), terms, columns]] * 3])
    weight = spoiled([columns, terms])
    weights = [weight, weight[:1]][: between(1, 2)]
    return pick([case("matmul", left, [] if rarely() else spoiled(right)), case("linear", left, *weights)])


def random_einsum():
    sizes, stack = {label: between(1, 5) for label in "ijkB"}, pick([[], [], [2], [3, 2]])
    terms, shapes = [], []
    for _ in range(between(1, 3)):
        labels = random.choices("ijkB", k=between(0, 3))
        shape = [1 if rarely() else sizes[label] for label in labels]
        if stack and pick([True, True, False]):
            place = between(0, len(labels))
            labels.insert(place, "...")
            shape[place:place] = broadcasting_to(stack)
        terms.append(labels)
        shapes.append(spoiled(shape))
    used = sorted({label for term in terms for label in term})
    output = "".join(random.sample(used, between(0, len(used)))) + "j" * rarely()
    return case("einsum", *shapes, equation=",".join(map("".join, terms)) + pick(["", f"->{output}", f"->{output}"]))


def random_reduction():
    shape, full = any_shape(1), any_shape(1, may_be_empty=False)
    dims = some_dims(shape) + [any_dim(shape)] * rarely()
    norms, order = "vector_norm vector_norm_keepdim", pick([1, 2, 3, 1.5, "inf", "-inf"])
    # PyTorch adds the powers one after another, so a long sum of inexact ones is off by hundreds of steps.
    order = 3 if order == 1.5 and max(full) > 1000 else order
    return pick(
        [
            case("sum sum_keepdim mean mean_keepdim log_sum_exp", shape, dims=dims),
            case("max max_keepdim min min_keepdim", maybe_tied(shape), dims=dims),
            case("var var_keepdim", [max(size, 2) for size in shape], dims=dims or [0]),
            case("sum_all mean_all max_all min_all norm", maybe_tied(any_shape())),
            case(norms, maybe_tied(full), ord=order, dims=some_dims(full)),
            case(norms, {"positive": full}, ord=pick([0.5, -1]), dims=some_dims(full)[:1]),
            case("cumsum", shape, dim=any_dim(shape)),
            case("normalize", {"positive": shape}, dim=any_dim(shape)),
            case("cosine_similarity", {"positive": full}, {"positive": broadcasting_to(full)}, dim=any_dim(full)),
        ]
    )


def random_indexed():
    shape = any_shape(1, may_be_empty=False)
    dim, count = random.randrange(len(shape)), between(1, 9)
    length, picked = shape[dim], [*shape[:dim], count, *shape[dim + 1 :]]
    fewer = [pick([size, between(1, size)]) for size in picked]
    return pick(
        [
            case("gather", shape, ids(spoiled(fewer), length), dim=dim),
            case("scatter scatter_add", shape, ids(spoiled(fewer), length), pick([fewer, picked]), dim=dim),
            case("index_select", shape, ids([count] * (1 + rarely()), length), dim=dim),
            case("index_add", shape, ids([count], length), spoiled(picked), dim=dim),
            case("sort_last_dim", maybe_tied(shape), ascending=pick([False, True])),
            case("topk", maybe_tied(shape), count=between(0, length + 1), dim=dim),
            case("one_hot", ids(shape, count), count=count),
        ]
    )


def random_shape():
    shape = any_shape(1)
    dim = random.randrange(len(shape))
    length, cut = shape[dim], between(0, shape[dim])
    parts = [[*shape[:dim], between(1, 4), *shape[dim + 1 :]] for _ in range(between(1, 3))]
    return pick(
        [
            case("contiguous t flatten_all", any_shape()),
            case("flatten_from flatten_to squeeze unsqueeze", shape, dim=any_dim(shape)),
            case("permute", shape, dims=spoiled(random.sample(range(len(shape)), len(shape)))),
            case("flip", shape, dims=some_dims(shape)),
            case("transpose", shape, dims=[dim, any_dim(shape)]),
            case("reshape", shape, sizes=spoiled(shape[::-1])),
            case("expand", broadcasting_to(shape), sizes=shape),
            case("repeat", shape, sizes=[0 if rarely() else between(1, 2) for _ in range(between(1, 4))]),
            case("narrow", shape, dim=dim, start=cut, count=between(0, length - cut + 1)),
            case("roll", shape, shift=between(-20, 20), dim=any_dim(shape)),
            case("unfold", shape, dim=dim, count=between(1, 4), step=0 if rarely() else between(1, 4)),
            case("cat", *map(spoiled, parts), dim=dim),
            case("stack", *(spoiled(shape) for _ in parts), dim=between(0, len(shape))),
            case("chunk", shape, count=between(0, 6), dim=dim),
            case("split", shape, sizes=spoiled([cut, length - cut]), dim=dim),
            case("tril triu", shape, diagonal=between(-5, 5)),
        ]
    )


def random_pad():
    shape, mode = [between(3, 7) for _ in range(between(1, 4))], pick(["constant", "reflect", "replicate", "circular"])
    pads = []
    for size in shape[::-1][: between(1, len(shape))]:
        # A circular pad of more than a crop leaves would read memory that PyTorch hasn't written.
        pads += pick([[between(0, size), between(0, 2)], random.sample([-1, between(-1, size - 1)], 2)])
    return case("pad", shape, pads=pads, mode=mode, **({"value": 1.5} if mode == "constant" else {}))


if __name__ == "__main__":
    random.seed(0)
    kinds = [random_elementwise, random_reduction, random_indexed, random_shape] * 3
    cases = [pick([*kinds, random_product, random_einsum, random_pad])() for _ in range(int(sys.argv[1]))]
    save_file(answers_for(cases), sys.argv[2], {"cases": json.dumps(cases)})
