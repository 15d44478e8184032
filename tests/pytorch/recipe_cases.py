"""PyTorch's answers for cases such as those of tests/data/recipe.json. tests/common/recipe.rs takes the same steps.

Usage: recipe_cases.py COUNT FILE, which writes that many random cases, with their answers, for the test
`recipe::pytorch::random_cases`.
"""

import json
import random
import sys
import warnings
from unittest.mock import patch

import torch
from maker import EITHER, Maker, answers, pick, some_of
from safetensors.torch import save_file
from torch import nn, optim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.optim import lr_scheduler
from twins import split

OPTIMISER_STEPS = 7
BASE_RATE = 0.5
REDUCTIONS = ["sum", "none"]
warnings.filterwarnings("ignore", "reduction: 'mean' divides|LSTM with projections")


def operand(maker, kind, shape):
    if kind == "classes":
        samples = list(shape)
        classes = samples.pop(len(shape) > 1)
        return maker.indices(samples, classes)
    if kind == "counts":
        return maker.indices(shape, 5).double()
    if kind == "signs":
        return maker.indices(shape, 2).double() * 2 - 1
    return maker.track(maker.next(shape) / 4 + 0.5) if kind == "probabilities" else maker.input(shape)


def criterion(options):
    name, options = split(options)
    options |= {key: torch.tensor(value, dtype=torch.float64) for key, value in options.items() if "weight" in key}
    return getattr(nn, name)(**options)


def loss(maker, shape, input, target, options):
    return [criterion(options)(operand(maker, input, shape), operand(maker, target, shape))]


def loss_of(maker, operands, options):
    return [criterion(options)(*(operand(maker, kind, shape) for kind, shape in operands))]


def ctc(maker, input, input_lengths, target_lengths, options):
    """PyTorch's gradient is right only through a log_softmax."""
    log_probs = maker.input(input).log_softmax(-1)
    labels = maker.indices([len(target_lengths), max(target_lengths) + 1], input[-1] - 1)
    targets = labels + (labels >= options.get("blank", 0))
    return [nn.CTCLoss(**options)(log_probs, targets, input_lengths, target_lengths)]


def recur(layer, x, state, lengths):
    if lengths is None:
        return layer(x, state)
    y, state = layer(pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False), state)
    return pad_packed_sequence(y, layer.batch_first, total_length=x.shape[layer.batch_first])[0], state


def lstm(maker, input, options, states=None, lengths=None):
    x, state = maker.input(input), states and tuple(map(maker.input, states))
    y, state = recur(maker.adopt(nn.LSTM(**options)), x, state, lengths)
    return [y, *state]


def gru(maker, input, options, states=None, lengths=None, layer=nn.GRU):
    x, state = maker.input(input), states and maker.input(states[0])
    return list(recur(maker.adopt(layer(**options)), x, state, lengths))


def rnn(maker, **case):
    return gru(maker, **case, layer=nn.RNN)


def optimiser(maker, shapes, options):
    name, options = split(options)
    # PyTorch's Muon has no `maximize`.
    sign = -1 if name == "Muon" and options.pop("maximize", False) else 1
    weights = [maker.input(shape) for shape in shapes]
    stepper = getattr(optim, name)(weights, **options)
    for step in range(OPTIMISER_STEPS):
        stepper.zero_grad()
        for weight in weights[: len(weights) - (step == 1)]:
            weight.grad = sign * maker.next(weight.shape)
        stepper.step()
    return [weight.detach() for weight in weights]


def lbfgs(maker, shapes, options):
    weights = [maker.input(shape) for shape in shapes]
    goals = torch.cat([maker.next(shape).flatten() for shape in shapes])
    stepper = optim.LBFGS(weights, **options)

    def closure():
        stepper.zero_grad()
        gaps = torch.cat([weight.flatten() for weight in weights]) - goals
        value = (gaps.square() + 1).sqrt().sum() + gaps.square().sum() + gaps.mean().square()
        value.backward()
        return value

    for _ in range(2):
        stepper.step(closure)
    return [weight.detach() for weight in weights]


def scheduler_of(stepper, name, options):
    if name == "SequentialLR":
        options = options | {"schedulers": [scheduler_of(stepper, *split(part)) for part in options["schedulers"]]}
    return getattr(lr_scheduler, name)(stepper, **options)


def schedule(maker, steps, options):
    name, options = split(options)
    stepper = optim.SGD([torch.zeros(1)], lr=BASE_RATE)
    warmup, start = options.pop("warmup_steps", 0), options.pop("warmup_start_factor", 0)
    scheduler = scheduler_of(stepper, name, options)
    if warmup:
        ramp = lr_scheduler.LinearLR(stepper, start, total_iters=warmup)
        scheduler = lr_scheduler.SequentialLR(stepper, [ramp, scheduler], [warmup])
    rates = []
    for metric in maker.next([steps]).tolist():
        rates.append(stepper.param_groups[0]["lr"])
        stepper.step()
        scheduler.step(*[metric] * (name == "ReduceLROnPlateau"))
    return [torch.tensor(rates, dtype=torch.float64)]


OPS = {op.__name__: op for op in (loss, loss_of, ctc, lstm, gru, rnn, optimiser, lbfgs, schedule)}


def run(op, **case):
    maker = Maker()
    return maker.with_gradients(OPS[op](maker, **case))


def answers_for(cases):
    # Muon's iteration then stays in f64, and so does NAdam's product of momenta.
    with (
        patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone),
        patch("torch.optim.nadam._get_scalar_dtype", lambda: torch.float64),
    ):
        return answers("recipe", cases, run)


def random_weights(shape):
    return [random_weights(shape[1:]) for _ in range(shape[0])] if shape else pick([0.25, 1, 1.5, 3])


def random_loss():
    shape = [pick([1, 2, 5, 37]), *(random.randint(1, 9) for _ in range(random.randint(0, 3)))]
    of_classes = some_of(weight=[random_weights([shape[len(shape) > 1]]), [1, 2]])
    # Where every target is ignored, PyTorch's mean is NaN.
    ignoring = some_of(ignore_index=[0]) if torch.Size(shape).numel() > 100 > shape[1] > 2 else {}
    of_elements = [random_weights([pick([size, 1]) for size in shape[random.randint(0, len(shape)) :]]), [1, 2]]
    smoothing = some_of(label_smoothing=[0.25, 1])
    name, input, target, options = pick(
        [
            ("CrossEntropyLoss", "any", "classes", of_classes | ignoring | smoothing),
            ("CrossEntropyLoss", "any", "probabilities", of_classes | ignoring | smoothing),
            ("NLLLoss", "any", "classes", of_classes | ignoring),
            ("BCELoss", pick(["probabilities"] * 5 + ["any"]), "probabilities", some_of(weight=of_elements[:1])),
            ("BCEWithLogitsLoss", "any", "probabilities", some_of(weight=of_elements[:1], pos_weight=of_elements)),
            ("MSELoss", "any", "any", {}),
            ("L1Loss", "any", "any", {}),
            ("SmoothL1Loss", "any", "any", some_of(beta=[-1, 0, 0.5, 3])),
            ("HuberLoss", "any", "any", some_of(delta=[0, 0.5, 3])),
            ("KLDivLoss", "any", "probabilities", {}),
            ("KLDivLoss", "any", "any", {"log_target": True}),
            ("PoissonNLLLoss", "any", "any", {}),
            ("PoissonNLLLoss", "any", "counts", {"full": True}),
            ("PoissonNLLLoss", "probabilities", "probabilities", {"log_input": False} | some_of(eps=[0.5])),
            ("HingeEmbeddingLoss", "any", "signs", some_of(margin=[0, 0.5])),
        ]
    )
    options |= some_of(reduction=["sum", "none", "none", "batchmean"])
    return {"op": "loss", "shape": shape, "input": input, "target": target, "options": {"type": name, **options}}


def random_loss_of():
    batch, size = pick([[], [1], [7], [37]]), pick([1, 2, 5, 19])
    shape = [*batch, size]
    rows, signs = ["any", shape], ["signs", batch]
    margin = some_of(margin=[0.25, 0.5])
    variances = ["probabilities", pick([shape, batch or [1], [*batch, 1]])]
    name, operands, options = pick(
        [
            ("MarginRankingLoss", [rows, rows, ["signs", shape]], margin),
            ("MultiMarginLoss", [rows, ["classes", shape]], margin | some_of(p=[2], weight=[random_weights([size])])),
            ("CosineEmbeddingLoss", [rows, rows, signs], margin),
            ("TripletMarginLoss", [rows] * 3, margin | some_of(p=[1, 3], swap=[True]) | {"eps": 2**-10}),
            ("GaussianNLLLoss", [rows, rows, variances], some_of(full=[True], eps=[0.25])),
        ]
    )
    return {"op": "loss_of", "operands": operands, "options": {"type": name} | options | some_of(reduction=REDUCTIONS)}


def random_ctc():
    steps, batch, classes = random.randint(1, 12), random.randint(1, 4), random.randint(2, 6)
    lengths = {"input_lengths": [random.randint(1, steps) for _ in range(batch)]}
    lengths |= {"target_lengths": [random.randint(0, 5) for _ in range(batch)]}
    # Without this, PyTorch's gradient is NaN for a sample that is too short.
    options = {"zero_infinity": True} | some_of(blank=[1, classes - 1], reduction=REDUCTIONS)
    return {"op": "ctc", "input": [steps, batch, classes], **lengths, "options": options}


def random_recurrent():
    op, size, features = pick(["lstm", "gru", "rnn"]), pick([1, 3, 16, 19]), random.randint(1, 6)
    options = {"input_size": features, "hidden_size": size}
    options |= some_of(num_layers=[2, 3], bias=[False], batch_first=[True], bidirectional=[True])
    options |= some_of(proj_size=[2]) if op == "lstm" else {}
    options |= some_of(nonlinearity=["relu"]) if op == "rnn" else {}
    length, batch = random.randint(1, 7), pick([[], [1], [3]])
    input = [*batch, length, features] if "batch_first" in options else [length, *batch, features]
    slices = options.get("num_layers", 1) * (1 + ("bidirectional" in options))
    states = [[slices, *batch, options.get("proj_size", size)], [slices, *batch, size]][: 1 + (op == "lstm")]
    lengths = [random.randint(1, length) for _ in range(batch[0])] if batch and pick(EITHER) else None
    return {"op": op, "input": input, "states": pick([None, states]), "lengths": lengths, "options": options}


def random_optimiser():
    """A small `eps` would leave the sign of a step to rounding, wherever a gradient and a decay cancel."""
    adam = {"eps": 0.125} | some_of(betas=[[0.5, 0.75], [0.0, 0.0], [1.0, 0.5]], amsgrad=[True])
    moments = {"eps": 0.125} | some_of(betas=[[0.5, 0.75], [0.0, 0.0], [1.0, 0.5]], decoupled_weight_decay=[True])
    scalings = ["original", "match_rms_adamw", "spectral_unclamped"]
    name, options = pick(
        [
            ("SGD", some_of(momentum=[0.9, 1.5], dampening=[0.25], nesterov=[True])),
            ("Adam", adam | some_of(decoupled_weight_decay=[True])),
            ("AdamW", adam),
            ("RMSprop", {"eps": 0.125} | some_of(alpha=[0.5], momentum=[0.5], centered=[True])),
            ("Muon", some_of(momentum=[0, 0.5], nesterov=[False], ns_steps=[0, 2], adjust_lr_fn=scalings)),
            ("Adagrad", {"eps": 0.125} | some_of(lr_decay=[0.5], initial_accumulator_value=[0.25])),
            ("Adadelta", some_of(rho=[0, 0.5, 2], eps=[0.125])),
            ("Adafactor", {"eps": [2**-10, pick([0.001, 2])]} | some_of(beta2_decay=[-0.5, 1], d=[1.5])),
            ("NAdam", moments | some_of(momentum_decay=[0.5])),
            ("RAdam", moments),
        ]
    )
    options |= some_of(lr=[0.125] * 9 + [-1], weight_decay=[0, 0.25], maximize=[True])
    shapes = [[random.randint(1, 40) for _ in range(pick([2] * 8 + [0, 1, 3]))] for _ in range(2)]
    return {"op": "optimiser", "shapes": shapes, "options": {"type": name, **options}}


def random_lbfgs():
    options = {"max_iter": random.randint(1, 3), "lr": pick([0.25, 0.5])}
    options |= some_of(history_size=[1, 2], max_eval=[2, 9])
    # From a shorter first trial, f32's rounding of the loss would decide where the search goes.
    options |= pick([{}, {"line_search_fn": "strong_wolfe", "lr": pick([3, 50]), "max_iter": 1}])
    return {"op": "lbfgs", "shapes": [[random.randint(2, 9), 3], [random.randint(1, 9)]], "options": options}


def random_schedule():
    steps, length = 30, random.randint(1, 12)
    gamma, floor = some_of(gamma=[0, 0.5, 1.25]), some_of(eta_min=[0.125, 1])
    warmup = pick([{}, {"warmup_steps": random.randint(1, 5), "warmup_start_factor": pick([0.125, 1])}])
    cycle = {"max_lr": 2, "cycle_momentum": False} | pick([{"total_steps": 31}, {"epochs": 5, "steps_per_epoch": 6}])
    cycle |= some_of(pct_start=[0.0, 0.125, 0.45], anneal_strategy=["linear"], div_factor=[2], three_phase=[True])
    plateau = {"patience": pick([0, 2])} | some_of(mode=["max"], factor=[0.5, 1], threshold=[0.5], cooldown=[2])
    plateau |= some_of(threshold_mode=["abs"], min_lr=[0.01, 1], eps=[0.01])
    cyclic = {"base_lr": 0.125, "max_lr": 2, "step_size_up": length, "cycle_momentum": False}
    cyclic |= some_of(step_size_down=[1, 5], mode=["triangular2", "exp_range"], gamma=[0.9])
    parts = [{"type": "ConstantLR"}, {"type": "CosineAnnealingLR", "T_max": 30}, {"type": "StepLR", "step_size": 2}]
    name, options = pick(
        [
            ("ConstantLR", some_of(factor=[0.25, 1, 2], total_iters=[length])),
            ("CyclicLR", cyclic),
            ("SequentialLR", {"schedulers": random.sample(parts, 3), "milestones": [length, length + pick([1, 7])]}),
            ("StepLR", {"step_size": length} | gamma | warmup),
            ("MultiStepLR", {"milestones": [random.randint(1 if warmup else 0, 9) for _ in range(3)]} | gamma | warmup),
            ("ExponentialLR", {"gamma": pick([0, 0.9, 1.1])} | warmup),
            ("LinearLR", some_of(start_factor=[0, 0.25, 1], end_factor=[0, 0.5], total_iters=[0, length])),
            ("PolynomialLR", some_of(total_iters=[length], power=[0, 0.5, 2]) | warmup),
            ("CosineAnnealingLR", {"T_max": length} | floor | warmup),
            ("CosineAnnealingWarmRestarts", {"T_0": length} | some_of(T_mult=[0, 2, 3]) | floor | warmup),
            ("OneCycleLR", cycle),
            ("ReduceLROnPlateau", plateau),
        ]
    )
    return {"op": "schedule", "steps": steps, "options": {"type": name, **options}}


if __name__ == "__main__":
    random.seed(0)
    kinds = [random_loss, random_loss, random_recurrent, random_optimiser, random_schedule]
    kinds += [random_loss_of, random_ctc, random_optimiser, random_lbfgs]
    cases = [pick(kinds)() for _ in range(int(sys.argv[1]))]
    save_file(answers_for(cases), sys.argv[2], {"cases": json.dumps(cases)})
