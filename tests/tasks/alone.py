"""A micro-batch of unequal rows, beside each row alone in plain transformers and PEFT."""

import copy

import numpy as np
import peft
import torch
from torch import nn
from torch.nn import functional

from launcher.data.cache import Part
from launcher.tasks.sft import Sft

CPU = torch.device("cpu")
LENGTHS = [70, 41, 64, 65, 5, 18, 33]
"""On both sides of every window, chunk, top-k and RoPE threshold of the tiny models."""


def adapted(model):
    """With an adapter that does something, on the linear layers that PEFT takes."""
    layers = [
        name
        for name, module in model.named_modules()
        if type(module) is nn.Linear or type(module).__name__ == "Conv1D"
        if module is not model.get_output_embeddings() and not name.endswith("out_proj")
        if not name.endswith(("gate", "router", "dt_proj"))
    ]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules="|".join(layers))
    model = peft.get_peft_model(model, config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.1)
    return model


def rows(lengths=LENGTHS):
    """With a prefix in common, the padding token inside, and an end that is not trained."""
    draw = np.random.RandomState(1)
    parts = []
    for length in lengths:
        ids, at = draw.randint(3, 200, size=length), np.arange(length)
        ids[:4] = [7, 8, 0, 9]
        parts.append(Part(ids, (at > 1) & (at < max(length - 3, 4))))
    return parts


def with_gradient(model, losses):
    trained = [one for one in model.parameters() if one.requires_grad]
    # Unequal weights, so that errors of two examples cannot cancel.
    total = (losses * torch.linspace(1, 2, len(losses))).sum()
    grads = torch.autograd.grad(total, trained, materialize_grads=True)
    return losses.detach(), torch.cat([grad.flatten() for grad in grads])


def plain(model, parts):
    """Shortest first and on a copy, because dynamic RoPE remembers longer rows."""
    model, losses = copy.deepcopy(model), {}
    for number in np.argsort([len(part.ids) for part in parts]):
        ids, trained = torch.tensor(parts[number].ids), torch.tensor(parts[number].mask)
        logits = model(input_ids=ids[None], use_cache=False).logits[0].float()
        losses[number] = functional.cross_entropy(
            logits[:-1][trained[1:]], ids[trained], reduction="sum"
        )
    return with_gradient(model, torch.stack([losses[n] for n in range(len(parts))]))


def verified(model):
    task = Sft(model, torch.float32, CPU)
    return task, task.verify(task.module)


def assert_as_alone(task, parts, expected):
    samples = task.samples_of([[part] for part in parts])
    losses = samples.run(task.module, [list(range(len(parts)))], 0)
    losses, gradient = with_gradient(task.module, losses)
    torch.testing.assert_close(losses, expected[0], rtol=1e-5, atol=0)
    assert (gradient - expected[1]).norm() <= 1e-4 * expected[1].norm() > 0
