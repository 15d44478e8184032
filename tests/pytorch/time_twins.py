"""Times PyTorch on the ops and steps that `check_device --times FILE` timed, and prints how many times faster we are.

Usage: time_twins.py FILE DEVICE [DTYPE...]    (DEVICE is cuda, mps or cpu; with no DTYPE, it times all)
"""

import json
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from twins import build_model, build_op

DTYPES = {"f32": torch.float32, "f64": torch.float64, "f16": torch.float16, "bf16": torch.bfloat16}


def seconds(call):
    """The time of one more call, from a long batch and a short one, as in check_device."""

    def batch(calls):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.get_device_module(torch.get_default_device()).synchronize()
        return time.perf_counter() - start

    batch(1)
    calls = 2
    while batch(calls) < 0.005:
        calls *= 2
    short = min(batch(calls), batch(calls))
    long = min(batch(4 * calls), batch(4 * calls))
    return (long - short) / (3 * calls) if long > short else long / (4 * calls)


def time_op(record):
    twin = build_op(record["name"])
    inputs = [torch.randn(shape, dtype=DTYPES[record["dtype"]]) for shape in record["shapes"]]
    forward = seconds(lambda: twin(*inputs))
    output = twin(*[x.requires_grad_() for x in inputs])
    grad = torch.ones_like(output)
    return {
        "forward": forward,
        "backward": seconds(lambda: torch.autograd.grad(output, inputs, grad, retain_graph=True)),
    }


def time_step(record):
    model = build_model(record["config"])
    optimiser = torch.optim.AdamW(model.parameters(), lr=record["lr"], fused=True)
    x = torch.randn(record["shape"])
    targets = torch.arange(len(x)) % model[-1].out_features

    def step():
        optimiser.zero_grad()
        F.cross_entropy(model(x), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), record["max_norm"])
        optimiser.step()

    return {"step": seconds(step)}


def main():
    path, device, *dtypes = sys.argv[1:]
    torch.set_default_device(device)
    # Ours are computed in full f32.
    torch.backends.cudnn.allow_tf32 = False
    print(f"PyTorch {torch.__version__} on {device}\n ours, ms  PyTorch  × PyTorch")
    ratios = defaultdict(list)
    failures = 0
    for record in json.loads(Path(path).read_text()):
        dtype = record.get("dtype", "f32")
        if dtypes and dtype not in dtypes:
            continue
        try:
            theirs = time_step(record) if "step" in record else time_op(record)
        except NotImplementedError as error:
            print(f"PyTorch lacks {dtype} {record['name']}: {error}")
            continue
        except (RuntimeError, ValueError, KeyError) as error:  # One visit to a GPU should give all the other times.
            print(f"FAILED {dtype} {record['name']}: {error}")
            failures += 1
            continue
        for kind, their_time in theirs.items():
            ratio = their_time / record[kind]
            ratios[dtype, kind].append((ratio, record["name"]))
            print(f"{record[kind] * 1e3:9.3f} {their_time * 1e3:8.3f} {ratio:10.2f}  {dtype} {kind}: {record['name']}")

    print("== times PyTorch's speed\n```")
    for (dtype, kind), found in ratios.items():
        mean = statistics.geometric_mean(ratio for ratio, _ in found)
        worst, name = min(found)
        print(f"{dtype} {kind}: {mean:.2f} (geometric mean of {len(found)}), and {worst:.2f} at worst, for {name}")
    print("```")
    if failures or not ratios:
        sys.exit(f"PyTorch failed on {failures} ops or steps" if failures else "nothing was timed")


if __name__ == "__main__":
    main()
