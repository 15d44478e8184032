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
from maker import Maker, answers
from safetensors.torch import save_file
from torch import nn, optim
from torch.optim import lr_scheduler
from twins import split

OPTIMISER_STEPS = 5
BASE_RATE = 0.5
warnings.filterwarnings("ignore", "reduction: 'mean' divides|LSTM with projections")


def operand(maker, kind, shape):
    if kind == "classes":
        samples = list(shape)
        classes = samples.pop(len(shape) > 1)
        return maker.indices(samples, classes)
    return maker.track(maker.next(shape) / 4 + 0.5) if kind == "probabilities" else maker.input(shape)


def loss(maker, shape, input, target, options):
    name, options = split(options)
    options |= {key: torch.tensor(value, dtype=torch.float64) for key, value in options.items() if "weight" in key}
    return [getattr(nn, name)(**options)(operand(maker, input, shape), operand(maker, target, shape))]


def lstm(maker, input, options, states=None):
    x, state = maker.input(input), states and tuple(map(maker.input, states))
    y, state = maker.adopt(nn.LSTM(**options))(x, state)
    return [y, *state]


def gru(maker, input, options, states=None):
    x, state = maker.input(input), states and maker.input(states[0])
    return list(maker.adopt(nn.GRU(**options))(x, state))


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


def schedule(maker, steps, options):
    name, options = split(options)
    stepper = optim.SGD([torch.zeros(1)], lr=BASE_RATE)
    warmup, start = options.pop("warmup_steps", 0), options.pop("warmup_start_factor", 0)
    scheduler = getattr(lr_scheduler, name)(stepper, **options)
    if warmup:
        ramp = lr_scheduler.LinearLR(stepper, start, total_iters=warmup)
        scheduler = lr_scheduler.SequentialLR(stepper, [ramp, scheduler], [warmup])
    rates = []
    for metric in maker.next([steps]).tolist():
        rates.append(stepper.param_groups[0]["lr"])
        stepper.step()
        scheduler.step(*[metric] * (name == "ReduceLROnPlateau"))
    return [torch.tensor(rates, dtype=torch.float64)]


OPS = {op.__name__: op for op in (loss, lstm, gru, optimiser, schedule)}


def run(op, **case):
    maker = Maker()
    return maker.with_gradients(OPS[op](maker, **case))


def answers_for(cases):
    # Muon's iteration then stays in f64.
    with patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        return answers("recipe", cases, run)


pick = random.choice
EITHER = [False, True]


def some_of(**choices):
    """Each option is left out, or has one of its values."""
    return {name: pick(values) for name, values in choices.items() if pick(EITHER)}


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
        ]
    )
    options |= some_of(reduction=["sum", "none", "none", "batchmean"])
    return {"op": "loss", "shape": shape, "input": input, "target": target, "options": {"type": name, **options}}


def random_recurrent():
    op, size, features = pick(["lstm", "gru"]), pick([1, 3, 16, 19]), random.randint(1, 6)
    options = {"input_size": features, "hidden_size": size}
    options |= some_of(num_layers=[2, 3], bias=[False], batch_first=[True], bidirectional=[True])
    options |= some_of(proj_size=[2]) if op == "lstm" else {}
    length, batch = random.randint(1, 7), pick([[], [1], [3]])
    input = [*batch, length, features] if "batch_first" in options else [length, *batch, features]
    slices = options.get("num_layers", 1) * (1 + ("bidirectional" in options))
    states = [[slices, *batch, options.get("proj_size", size)], [slices, *batch, size]][: 1 + (op == "lstm")]
    return {"op": op, "input": input, "states": pick([None, states]), "options": options}


def random_optimiser():
    """A small `eps` would leave the sign of a step to rounding, wherever a gradient and a decay cancel."""
    adam = {"eps": 0.125} | some_of(betas=[[0.5, 0.75], [0.0, 0.0], [1.0, 0.5]], amsgrad=[True])
    scalings = ["original", "match_rms_adamw", "spectral_unclamped"]
    name, options = pick(
        [
            ("SGD", some_of(momentum=[0.9, 1.5], dampening=[0.25], nesterov=[True])),
            ("Adam", adam | some_of(decoupled_weight_decay=[True])),
            ("AdamW", adam),
            ("RMSprop", {"eps": 0.125} | some_of(alpha=[0.5], momentum=[0.5], centered=[True])),
            ("Muon", some_of(momentum=[0, 0.5], nesterov=[False], ns_steps=[0, 2], adjust_lr_fn=scalings)),
        ]
    )
    options |= some_of(lr=[0.125] * 9 + [-1], weight_decay=[0, 0.25], maximize=[True])
    shapes = [[random.randint(1, 40) for _ in range(pick([2] * 8 + [0, 1, 3]))] for _ in range(2)]
    return {"op": "optimiser", "shapes": shapes, "options": {"type": name, **options}}


def random_schedule():
    steps, length = 30, random.randint(1, 12)
    gamma, floor = some_of(gamma=[0, 0.5, 1.25]), some_of(eta_min=[0.125, 1])
    warmup = pick([{}, {"warmup_steps": random.randint(1, 5), "warmup_start_factor": pick([0.125, 1])}])
    cycle = {"max_lr": 2, "cycle_momentum": False} | pick([{"total_steps": 31}, {"epochs": 5, "steps_per_epoch": 6}])
    cycle |= some_of(pct_start=[0.0, 0.125, 0.45], anneal_strategy=["linear"], div_factor=[2], three_phase=[True])
    plateau = {"patience": pick([0, 2])} | some_of(mode=["max"], factor=[0.5, 1], threshold=[0.5], cooldown=[2])
    plateau |= some_of(threshold_mode=["abs"], min_lr=[0.01, 1], eps=[0.01])
    name, options = pick(
        [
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
    cases = [pick(kinds)() for _ in range(int(sys.argv[1]))]
    save_file(answers_for(cases), sys.argv[2], {"cases": json.dumps(cases)})
