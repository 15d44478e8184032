"""Writes tests/data/pytorch.safetensors: PyTorch's answers for the table of ops, the initialisers and training.

Run it from the repository root. With --check it compares with the stored file instead.
"""

import json
import re
import sys
from pathlib import Path

import function_cases
import layer_cases
import recipe_cases
import torch
import torch.nn.functional as F
import transformer_cases
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.activations import ACT2FN
from twins import build_layer, build_model, build_op, initialise, xielu
from vision import answers_for, pattern

OUTPUT = Path("tests/data/pytorch.safetensors")
TABLE = Path("tests/common/table.rs").read_text()
SHAPE = (4, 5, 22)
answers = {}


def exact_in_every_dtype(x):
    """So that one f64 answer serves them all."""
    return x.to(torch.float16).to(torch.bfloat16).double()


def elementwise():
    sizes = torch.tensor([2**-10, 2**-5, 7, 9, 12, 15, 19.875, 20, 20.125, 50, 100, 300])
    points = exact_in_every_dtype(torch.cat([torch.arange(-26, 27) / 4, torch.randn(24) * 2, sizes, -sizes]))
    answers["points"] = points
    for text in re.findall(r'row\(r#"(.*?)"#', TABLE):
        x = points.clone().requires_grad_()
        y = build_layer(json.loads(text)).eval()(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        try:
            (curvature,) = torch.autograd.grad(slope.sum(), x, materialize_grads=True)
        except RuntimeError:  # The slope is constant, or it is Hardsigmoid's, which PyTorch doesn't differentiate.
            assert not slope.requires_grad or "hardsigmoid" in text
            curvature = torch.zeros_like(x)
        answers[text] = torch.stack([y, slope, curvature])


def other_ops():
    features, square = SHAPE[-1:], SHAPE[-1:] * 2
    shapes_of = {"Same": SHAPE, "Features": features, "Channels": SHAPE[1:2], "One": (1,), "Square": square}
    rows = TABLE[TABLE.index("pub fn other_ops") : TABLE.index("pub fn functional_ops")]
    ops = {
        name: (build_op(name), [shapes_of[kind] for kind in kinds.split(", ")[1:]])
        for name, kinds in re.findall(r'op\("(.*?)", &\[(.*?)\]', rows)
    }
    for text in re.findall(r'^    r#"(.*?)"#,$', TABLE, flags=re.MULTILINE):
        ops[text] = (build_op(text), [])

    for name, (function, shapes) in ops.items():
        inputs = [exact_in_every_dtype(torch.randn(s) * (0.2 if s == square else 2)) for s in [SHAPE, *shapes]]
        output = function(*[x.requires_grad_() for x in inputs])
        upstream = exact_in_every_dtype(torch.randn(output.shape))
        answers[f"{name}/upstream"] = upstream.half()
        answers.update({f"{name}/input{i}": x.half() for i, x in enumerate(inputs)})
        answers.update(
            {f"{name}/{i}": y for i, y in enumerate([output, *torch.autograd.grad(output, inputs, upstream)])}
        )


def long_rows():
    """The error of PyTorch's own f32, which ours must not exceed. The tests draw the same inputs from the seed."""
    for name, function in [("softmax", F.softmax), ("log_softmax", F.log_softmax)]:
        torch.manual_seed(1)
        x, upstream = torch.empty(16, 5000).uniform_(-10, 10), torch.empty(16, 5000).uniform_(-1, 1)
        results = []
        for dtype in (torch.float32, torch.float64):
            leaf = x.to(dtype).detach().requires_grad_()
            y = function(leaf, -1)
            results.append([y, *torch.autograd.grad(y, leaf, upstream.to(dtype))])
        answers[f"{name}/f32 error"] = torch.stack([(a - b).norm() / b.norm() for a, b in zip(*results, strict=True)])


def initialisers():
    """Each is drawn in turn from one stream, so that a wrong count of draws shows in the next."""
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(2**32 + 7)
        for index, (init, shape) in enumerate(json.loads(Path("tests/data/initialisers.json").read_text())):
            answers[f"init/{dtype}/{index}"] = initialise(torch.empty(shape, dtype=dtype), init)
    answers["permutation"] = torch.randperm(20)


def training():
    torch.manual_seed(3)
    model = build_model(json.loads(Path("tests/data/network.json").read_text())).eval()
    answers.update({f"start/{name}": p.clone() for name, p in model.named_parameters()})
    x, targets = torch.randn(16, 6), torch.arange(16) % 3
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01, betas=(0.8, 0.9), eps=1e-6, weight_decay=0.1)
    norms = []
    for _ in range(10):
        optimiser.zero_grad()
        for half in (slice(0, 8), slice(8, 16)):
            F.cross_entropy(model(x[half]), targets[half]).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
        optimiser.step()
    answers["norms"] = torch.stack(norms)
    answers.update({f"end/{name}": p for name, p in model.named_parameters()})


def derivative(y, x):
    """Zeros where y is constant."""
    if not y.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(y.sum(), x, create_graph=True, materialize_grads=True)[0]


def third_derivatives():
    for text in re.findall(r'row\(r#"(.*?)"#', TABLE):
        x = answers["points"].clone().requires_grad_()
        # PyTorch doesn't differentiate Hardsigmoid's slope, which is constant.
        y = x.detach() if "hardsigmoid" in text else build_layer(json.loads(text)).eval()(x)
        answers[f"third/{text}"] = derivative(derivative(derivative(y, x), x), x)


def second_order_losses():
    def critic(model):
        real, fake = (pattern((4, 3, 8, 8), seed).float() for seed in (1, 2))
        between = (0.25 * real + 0.75 * fake).requires_grad_()
        penalty = (derivative(model(between), between).flatten(1).norm(dim=1) - 1).square().mean()
        return (model(fake) - model(real)).mean() + 10 * penalty

    def burgers(model):
        x, t = (pattern((16, 1), seed).float().requires_grad_() for seed in (1, 2))
        u = model(torch.cat([x, t], 1))
        u_x = derivative(u, x)
        return (derivative(u, t) + u * u_x - 0.5 * derivative(u_x, x)).square().mean()

    configs = json.loads(Path("tests/data/second-order.json").read_text())
    for function in (critic, burgers):
        name = function.__name__
        torch.manual_seed(8)
        model = build_model(configs[name])
        answers[f"{name}/loss"] = function(model)
        answers[f"{name}/loss"].backward()
        answers.update({f"{name}/{path}": p.grad for path, p in model.named_parameters()})


def vision():
    answers.update(answers_for(json.loads(Path("tests/data/vision.json").read_text())))
    torch.manual_seed(5)
    model = build_model(json.loads(Path("tests/data/convolutional.json").read_text()))
    answers.update({f"convolutional/{name}": p for name, p in model.named_parameters()})


def transformers():
    answers.update(transformer_cases.answers_for(json.loads(Path("tests/data/transformers.json").read_text())))
    configs = json.loads(Path("tests/data/seeded-transformers.json").read_text())
    torch.manual_seed(6)
    layers = nn.ModuleList([build_model(configs["model"])])
    layers += [nn.MultiheadAttention(**configs["attention"]), nn.TransformerDecoderLayer(**configs["decoder"])]
    answers.update({f"seeded transformers/{name}": p for name, p in layers.named_parameters()})


def recipe():
    answers.update(recipe_cases.answers_for(json.loads(Path("tests/data/recipe.json").read_text())))
    torch.manual_seed(7)
    layers = nn.Sequential(nn.LSTM(2, 3, 2, bidirectional=True, proj_size=2), nn.GRU(4, 2))
    answers.update({f"seeded recurrent/{name}": p for name, p in layers.named_parameters()})


def functions():
    stored = json.loads(Path("tests/data/functions.json").read_text())
    answers.update(function_cases.answers_for(stored["cases"]) | function_cases.edge_answers_for(stored["edges"]))
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(9)
        # PyTorch draws fewer than 16 normal values in another way.
        for index, shape in enumerate([(3,), (5, 7), (), (16,)]):
            answers[f"rand/{dtype}/{index}"] = torch.rand(shape, dtype=dtype)
            answers[f"randn/{dtype}/{index}"] = torch.randn(shape, dtype=dtype)


def layers():
    answers.update(layer_cases.answers_for(json.loads(Path("tests/data/layers.json").read_text())))
    torch.manual_seed(10)
    seeded = nn.ModuleList([nn.Bilinear(3, 2, 4), nn.EmbeddingBag(5, 4, padding_idx=1)])
    seeded += [nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 3), 2), nn.Transformer(4, 2, 2, 2, 3)]
    seeded += [nn.RNN(2, 3, 2, bidirectional=True), nn.RNNCell(2, 3), nn.LSTMCell(2, 3), nn.GRUCell(2, 3, bias=False)]
    answers.update({f"seeded layers/{name}": p for name, p in seeded.named_parameters()})
    answers["seeded layers"] = torch.tensor(len(list(seeded.parameters())))


def hidden_acts():
    for name in ACT2FN:
        # By default it rounds xIELU's first values to bf16.
        activation = xielu() if name == "xielu" else ACT2FN[name]
        answers[f"hidden_act/{name}"] = activation.double()(answers["points"].clone())


torch.manual_seed(0)
for part in (
    *(elementwise, other_ops, long_rows, initialisers, training, third_derivatives, second_order_losses),
    *(vision, transformers, recipe, functions, layers, hidden_acts),
):
    part()
answers = {name: tensor.detach().contiguous() for name, tensor in answers.items()}
if "--check" in sys.argv:
    # Another processor rounds differently, which moves the measured errors most.
    torch.testing.assert_close(load_file(OUTPUT), answers, rtol=1e-4, atol=1e-5, equal_nan=True)
    print(f"{OUTPUT} holds PyTorch's {len(answers)} answers")
else:
    save_file(answers, OUTPUT, {"torch": torch.__version__})
