"""The tensors of a case. tests/common/maker.rs makes the same."""

import random

import torch
from vision import pattern

pick = random.choice
EITHER = [False, True]


def some_of(**choices):
    """Each option is left out, or has one of its values."""
    return {name: pick(values) for name, values in choices.items() if pick(EITHER)}


class Maker:
    def __init__(self):
        self.seed = 0
        self.tracked = []

    def next(self, shape):
        self.seed += 1
        return pattern(shape, self.seed)

    def input(self, shape):
        return self.track(self.next(shape))

    def track(self, values):
        self.tracked.append(values.requires_grad_())
        return values

    def indices(self, shape, count):
        return (self.next(shape) * 16 + 30).long() % count

    def adopt(self, layer):
        for parameter in layer.double().parameters():
            parameter.data = self.next(parameter.shape) * (0.25 if parameter.dim() == 2 else 0.5)
            self.tracked.append(parameter)
        return layer

    def with_gradients(self, outputs):
        tracked = [output for output in outputs if output.requires_grad]
        if not tracked:
            return outputs
        gradients = torch.autograd.grad(tracked, self.tracked, [self.next(output.shape) for output in tracked])
        return [*outputs, *(gradient.to_dense() for gradient in gradients)]


def answers(prefix, cases, run):
    """A case that PyTorch refuses has none, and nor has one whose dropout it doesn't share."""
    found = {}
    for number, case in enumerate(cases):
        if case["options"].get("dropout_p") or case["options"].get("dropout"):
            continue
        try:
            tensors = run(**case)
        except (RuntimeError, AssertionError, IndexError, ValueError):
            continue
        for index, tensor in enumerate(tensors):
            found[f"{prefix}/{number}/{index}"] = tensor.detach().contiguous().clone()
    return found
