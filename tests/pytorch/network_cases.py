"""PyTorch's losses and gradients for the networks of the `networks` benchmark, at a small size.

Usage: network_cases.py FILE, which writes them for the test `networks::losses_and_gradients`.

A tensor is called NETWORK.KIND.NAME. The kinds are `weights`, `inputs`, and `answers`: the loss and each gradient,
computed in f64. The metadata has each network's size, and how far PyTorch is from each answer in f32 and in bf16.
"""

import copy
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

sys.path.append(str(Path(__file__).parents[2] / "benches"))
import networks_twins as twins

WIDTH = 32


def rounded(x):
    """Every dtype starts from the same numbers."""
    return x.bfloat16().float()


def normal(*shape):
    return rounded(torch.randn(shape))


def labels(count):
    return torch.randint(twins.CLASSES, [count])


def convnext_batch(_):
    return {"images": normal(4, 3, 32, 24), "labels": labels(4)}


def experts_batch(network):
    """Tokens whose last chosen expert is well ahead of the next in every block, so that rounding reroutes none."""
    tokens = x = normal(2048, WIDTH)
    is_clear = torch.ones(len(tokens), dtype=torch.bool)
    for block in network.blocks:
        logits = block.router(block.norm(x)).topk(block.CHOSEN + 1).values
        is_clear &= logits[:, -2] - logits[:, -1] > 0.2
        x, _ = block(x)
    return {"tokens": tokens[is_clear][:128], "labels": labels(128)}


def graph_batch(network):
    """Edges whose scores are all clear of LeakyReLU's kink."""
    (block,) = network.blocks
    nodes = normal(100, WIDTH)
    sources, targets = torch.randint(len(nodes), [2, 1000])
    features = block.project(nodes).unflatten(1, block.as_source.shape)
    scores = (features * block.as_source).sum(2)[sources] + (features * block.as_target).sum(2)[targets]
    is_clear = scores.abs().amin(1) > 0.015
    return {"nodes": nodes, "sources": sources[is_clear], "targets": targets[is_clear], "labels": labels(len(nodes))}


def unet_batch(network):
    return {"images": normal(3, 3, 8, 12), "noise": normal(3, 3, 8, 12), "times": torch.randint(network.TIMES, [3])}


def policy_batch(network):
    """Ratios below, within and above the clipped range, and none near its ends. A bf16 sum of so many would stall."""
    samples = 1024
    states = x = normal(samples, network.FEATURES)
    for layer in network.trunk:
        x = layer(x).tanh()
    actions = torch.randint(network.ACTIONS, [samples, 1])
    ratios = torch.tensor([0.6, 0.95, 1.05, 1.5])[torch.randint(4, [samples, 1])]
    return {
        "states": states,
        "actions": actions,
        "old_log_probs": rounded(network.actor(x).log_softmax(1).gather(1, actions) - ratios.log()),
        "advantages": rounded(2 * normal(samples, 1) + 1),
        "returns": rounded(normal(samples, 1) + 1),
    }


def dino_batch(_):
    return {"images": normal(6, 3, 64, 64)}


BATCHES = {
    twins.ConvNeXt: convnext_batch,
    twins.Experts: experts_batch,
    twins.GraphAttention: graph_batch,
    twins.UNet: unet_batch,
    twins.Policy: policy_batch,
    twins.Dino: dino_batch,
}


def size_of(kind):
    # In a second block of graph attention, dropping an edge would move the scores of others.
    return {"width": WIDTH, "depth": 1 if kind is twins.GraphAttention else 2}


@torch.no_grad()
def network_and_batch(kind):
    network = kind(**size_of(kind))
    # Ones and zeros would hide a mistake, and so would a teacher that equals its student.
    for weight in network.parameters():
        weight.copy_(rounded(weight + 0.1 * torch.randn_like(weight)))
    return network, BATCHES[kind](network)


def answers_in(dtype, network, batch):
    network = copy.deepcopy(network).to(dtype)
    loss = network(**{name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()})
    loss.backward()
    gradients = {name: weight.grad.double() for name, weight in network.named_parameters() if weight.requires_grad}
    return {"loss": loss.detach().double(), **gradients}


def main():
    tensors, metadata = {}, {}
    for kind in BATCHES:
        torch.manual_seed(0)
        network, batch = network_and_batch(kind)
        exact = answers_in(torch.float64, network, batch)
        for part, named in {"weights": network.state_dict(), "inputs": batch, "answers": exact}.items():
            tensors |= {f"{kind.__name__}.{part}.{name}": x.contiguous() for name, x in named.items()}
        errors = {
            label: {name: torch.dist(x, exact[name]).item() for name, x in answers_in(dtype, network, batch).items()}
            for label, dtype in {"f32": torch.float32, "bf16": torch.bfloat16}.items()
        }
        metadata[kind.__name__] = json.dumps({"size": size_of(kind), "errors": errors})
    save_file(tensors, sys.argv[1], metadata)


if __name__ == "__main__":
    main()
