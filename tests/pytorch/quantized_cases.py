"""Matrices that MLX and bitsandbytes have quantised, and the values that each tool gives back for them.

Usage: quantized_cases.py [--check]
It writes tests/data/quantized. --check only compares what is there.
"""

import sys
from pathlib import Path

import torch

# isort: split
import mlx.core as mx
from bitsandbytes.functional import QuantState, dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file

STORED = Path("tests/data/quantized")
MLX_DTYPES = {torch.float32: mx.float32, torch.bfloat16: mx.bfloat16, torch.float16: mx.float16}
# Each layer's shape, bits, group size and dtype.
AFFINE = [
    ((9, 320), 4, 64, torch.bfloat16),
    ((5, 96), 4, 32, torch.float32),
    ((4, 256), 4, 128, torch.float16),
    ((6, 128), 8, 64, torch.bfloat16),
    ((4, 64), 8, 32, torch.float32),
]
# Each layer's shape and block size, and whether its scales are quantised. Blocks may span rows, and the last be short.
NF4 = [((5, 128), 64, False), ((7, 45), 64, False), ((33, 288), 32, True), ((3, 200), 128, True)]


def to_torch(array, dtype):
    if array.dtype == mx.uint32:
        return torch.tensor(array.tolist(), dtype=torch.uint32)
    return torch.tensor(array.astype(mx.float32).tolist()).to(dtype)


def affine(shape, bits, group_size, dtype):
    original = 0.1 * torch.randn(shape)
    # Groups with no range, and groups that don't hold zero.
    original[0, :group_size], original[1, :group_size], original[2] = 0, 0.5, original[2].abs() + 1
    original = original.to(dtype)
    codes, scales, biases = mx.quantize(mx.array(original.float().tolist()).astype(MLX_DTYPES[dtype]), group_size, bits)
    values = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group_size, bits)
    parts = {"weight": codes, "scales": scales, "biases": biases}
    expected = {"values": to_torch(values, torch.float32), "original": original}
    return {name: to_torch(each, dtype) for name, each in parts.items()}, expected


def nf4(shape, blocksize, is_nested):
    codes, state = quantize_4bit(
        0.1 * torch.randn(shape), blocksize=blocksize, compress_statistics=is_nested, quant_type="nf4"
    )
    parts = {f"weight.{name}": each.clone() for name, each in state.as_dict(packed=True).items()}
    return {"weight": codes, **parts}, {"values": dequantize_4bit(codes, state)}


def files():
    torch.manual_seed(0)
    layers = [*(affine(*case) for case in AFFINE), *(nf4(*case) for case in NF4)]
    return {
        name: {f"{index}.{key}": each for index, layer in enumerate(layers) for key, each in layer[side].items()}
        for side, name in enumerate(("layers.safetensors", "expected.safetensors"))
    }


def check():
    """A seed's normal draws differ between CPUs, so each tool reads what is stored."""
    layers, expected = load_file(STORED / "layers.safetensors"), load_file(STORED / "expected.safetensors")
    arrays = mx.load(str(STORED / "layers.safetensors")) | mx.load(str(STORED / "expected.safetensors"))
    for index, (_, bits, group_size, _) in enumerate(AFFINE):
        codes, scales, biases = (arrays[f"{index}.{name}"] for name in ("weight", "scales", "biases"))
        values = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), group_size, bits)
        assert mx.array_equal(values, arrays[f"{index}.values"])
        assert mx.array_equal(mx.quantize(arrays[f"{index}.original"], group_size, bits)[0], codes)
    for index in range(len(AFFINE), len(AFFINE) + len(NF4)):
        parts = {name: each for name, each in layers.items() if name.startswith(f"{index}.weight.")}
        values = dequantize_4bit(layers[f"{index}.weight"], QuantState.from_dict(parts, "cpu"))
        assert torch.equal(values, expected[f"{index}.values"])
    print(f"{STORED} has the values of MLX and bitsandbytes")


if __name__ == "__main__":
    if "--check" in sys.argv:
        check()
    else:
        STORED.mkdir(exist_ok=True)
        for name, tensors in files().items():
            save_file(tensors, STORED / name)
