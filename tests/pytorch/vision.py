"""PyTorch's answers for cases such as those of tests/data/vision.json. tests/common/vision.rs takes the same steps.

Usage: vision.py COUNT FILE, which writes that many random cases, with their answers, for the test
`vision::pytorch::random_cases`.
"""

import json
import random
import sys
import warnings

import torch
from safetensors.torch import save_file
from twins import build_layer

warnings.filterwarnings("ignore", "Using padding='same'")


def pattern(shape, seed):
    indices = torch.arange(torch.Size(shape).numel()) + 7 * seed + 3
    return ((indices**2 % 1009 % 61 - 30).double() / 16).reshape(shape)


def run(case):
    layer = build_layer(case["layer"]).double()
    for number, parameter in enumerate(layer.parameters(), 10):
        parameter.data = pattern(parameter.shape, number)

    def one_pass(training):
        x = pattern(case["shape"], 0).requires_grad_()
        y = layer.train(training)(x)
        return [y, *torch.autograd.grad(y, [x, *layer.parameters()], pattern(y.shape, 1))]

    if not list(layer.buffers()):
        return one_pass(True)
    layer(pattern(case["shape"], 2))
    return [*one_pass(True), *layer.buffers(), *one_pass(False)]


def answers_for(cases):
    """A case that PyTorch refuses has none."""
    answers = {}
    for number, case in enumerate(cases):
        try:
            tensors = run(case)
        except (RuntimeError, ValueError):
            continue
        answers.update({f"vision/{number}/{index}": x.detach().contiguous().clone() for index, x in enumerate(tensors)})
    return answers


ANY_RANK_MODES = ["nearest", "nearest-exact", "area"]


def random_case():
    """Its sizes are small and its options wild, so many are impossible."""
    pick, axes = random.choice, random.randint(1, 3)
    either = [False, True]

    def sizes(least, most):
        return pick([random.randint(least, most), [random.randint(least, most) for _ in range(axes)]])

    groups = pick([1, 1, 2, 3])
    channels = groups * pick([1, 1, 2, 5, 19])
    window = {"kernel_size": sizes(1, 4), "stride": sizes(1, 3), "padding": sizes(0, pick([1, 3]))}
    conv = {"in_channels": channels, "out_channels": groups * pick([1, 2, 7, 35]), "groups": groups, **window}
    conv |= {"dilation": sizes(1, 2), "bias": pick(either)}
    border = pick(["zeros", "zeros", "reflect", "replicate", "circular"])
    norm = {"num_features": channels, "momentum": pick([None, 0.25]), "affine": pick(either), "bias": pick(either)}
    norm |= {"track_running_stats": pick(either)}
    divisor = {"divisor_override": pick([None, None, 5])} if axes > 1 else {}
    mode = pick([*ANY_RANK_MODES, *[["linear"], ["bilinear", "bicubic"], ["trilinear"]][axes - 1]])
    resize = pick([{"size": sizes(1, 12)}, {"scale_factor": pick([0.5, 0.7, 1.5, 2, 2.6, 3])}])
    resize |= {"mode": mode, "align_corners": None if mode in ANY_RANK_MODES else pick(either)}
    amounts = pick([random.randint(0, 3), [random.randint(0, 4) for _ in range(2 * axes)]])
    of_images = [
        ("PixelShuffle", {"upscale_factor": pick([1, 2, 3])}),
        ("PixelUnshuffle", {"downscale_factor": pick([1, 2, 3])}),
        ("Unfold", window | {"dilation": sizes(1, 2)}),
    ]
    name, options = pick(
        [
            ("Conv{}d", conv | {"padding_mode": border}),
            ("Conv{}d", conv | {"padding_mode": border, "padding": "same", "stride": 1}),
            ("ConvTranspose{}d", conv | {"output_padding": sizes(0, 1)}),
            ("MaxPool{}d", window | {"dilation": sizes(1, 2), "ceil_mode": pick(either)}),
            ("AvgPool{}d", window | divisor | {"ceil_mode": pick(either), "count_include_pad": pick(either)}),
            ("AdaptiveAvgPool{}d", {"output_size": sizes(1, 9)}),
            ("BatchNorm{}d", norm),
            ("InstanceNorm{}d", norm),
            ("GroupNorm", {"num_groups": groups, "num_channels": channels, "affine": pick(either)}),
            ("Upsample", resize),
            ("AdaptiveMaxPool{}d", {"output_size": sizes(1, 9)}),
            (pick(["Zero", "Reflection", "Replication", "Circular"]) + "Pad{}d", {"padding": amounts}),
            ("ConstantPad{}d", {"padding": pick([amounts, [-1, 2] * axes]), "value": -1.5}),
            ("LocalResponseNorm", {"size": random.randint(1, 6), "alpha": 2, "beta": pick([0.75, 1]), "k": 2}),
            *(of_images if axes == 2 else []),
        ]
    )
    shape = [random.randint(1, 3), channels, *(random.randint(1, [40, 12, 6][axes - 1]) for _ in range(axes))]
    return {"shape": shape, "layer": {"type": name.format(axes), **options}}


def has_an_empty_window(case):
    """PyTorch adds such a window's gradient outside it, even past the tensor's end, so only the forward pass is run."""
    try:
        return (
            "MaxPool" in case["layer"]["type"] and build_layer(case["layer"])(pattern(case["shape"], 0)).isinf().any()
        )
    except (RuntimeError, ValueError):
        return False


if __name__ == "__main__":
    random.seed(0)
    cases = [random_case() for _ in range(int(sys.argv[1]))]
    cases = [case for case in cases if not has_an_empty_window(case)]
    save_file(answers_for(cases), sys.argv[2], {"cases": json.dumps(cases)})
