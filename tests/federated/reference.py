"""An independent federation: plain transformers and PEFT, a new model for every local round.

It shares no code with the launcher, and aggregates on whole matrices.
"""

import math
from dataclasses import dataclass, field

import peft
import torch
from transformers import AutoTokenizer

from tests.reference import base, loss, optimizer_and_schedule, padded


@dataclass
class Result:
    adapters: list
    eval_losses: list
    errors: list = field(default_factory=list)
    clients: list = field(default_factory=list)
    losses: list = field(default_factory=list)


def products(adapter, scale=1.0):
    return {
        key: scale * adapter[key.replace("lora_A", "lora_B")].double() @ a.double()
        for key, a in adapter.items()
        if "lora_A" in key
    }


def federate(folder, clients, held_out, config):
    """`clients` has the rows of each by its name. All take part in every round, in file order."""
    tokenizer, train, settings = (
        AutoTokenizer.from_pretrained(folder),
        config.train,
        config.federated,
    )
    rank, scale = config.adapter.r, config.adapter.lora_alpha / config.adapter.r

    def model_of(adapter, own_rank=rank):
        model = base(folder)
        torch.manual_seed(train.seed)
        lora = peft.LoraConfig(r=own_rank, lora_alpha=scale * own_rank, target_modules="all-linear")
        model = peft.get_peft_model(model, lora).eval()
        if adapter:
            first = {
                k: v[:own_rank] if "lora_A" in k else v[:, :own_rank] for k, v in adapter.items()
            }
            peft.set_peft_model_state_dict(model, first)
        return model

    adapter = peft.get_peft_model_state_dict(model := model_of(None))
    result = Result([adapter], [loss(model, tokenizer, held_out)])
    shares = {name: len(rows) / sum(map(len, clients.values())) for name, rows in clients.items()}
    server = _Server(adapter, settings)
    for number in range(settings.rounds):
        own = {}
        if settings.schedule == "cosine":
            low, high = config.train.min_learning_rate, config.train.learning_rate
            rate = low + (high - low) * math.cos(math.pi / 2 * number / settings.rounds) ** 2
            flat = {"schedule": "constant", "min_learning_rate": 0, "learning_rate": rate}
            train = train.model_copy(update=flat)
        for name, rows in clients.items():
            model = model_of(adapter, settings.client_ranks.get(name, rank))
            result.losses += _train(model, tokenizer, rows, train, settings)
            own[name] = peft.get_peft_model_state_dict(model)
        exact = _mean({name: products(one) for name, one in own.items()}, shares)
        adapter = _best(exact, rank) if settings.aggregation == "svd" else _mean(own, shares)
        missed = sum((one - exact[key]).square().sum() for key, one in products(adapter).items())
        result.errors.append(
            float(missed / sum(one.square().sum() for one in exact.values())) ** 0.5
        )
        adapter = server.after(adapter)
        result.adapters.append(adapter)
        result.clients.append(own)
        result.eval_losses.append(loss(model_of(adapter), tokenizer, held_out))
    return result


class _Server:
    """Descends along the old adapter less the clients' mean, as a gradient."""

    def __init__(self, adapter, settings):
        self.name, self.betas = settings.aggregation, settings.server_betas
        self.weights = {key: one.detach().double().clone() for key, one in adapter.items()}
        self.sgd = torch.optim.SGD(self.weights.values(), lr=1, momentum=self.betas[0])
        self.m, self.v = dict.fromkeys(adapter, 0.0), dict.fromkeys(adapter, 1e-6)

    def after(self, mean):
        if self.name not in ("fedavgm", "fedadam", "fedyogi"):
            return mean
        for key, weight in self.weights.items():
            weight.grad = g = weight - mean[key]
            if self.name != "fedavgm":
                self.m[key] += (1 - self.betas[0]) * (g - self.m[key])
                gap = g * g - self.v[key]
                pull = gap if self.name == "fedadam" else torch.copysign(g * g, gap)
                self.v[key] += (1 - self.betas[1]) * pull
                weight -= 0.01 * self.m[key] / (self.v[key] ** 0.5 + 1e-3)
        if self.name == "fedavgm":
            self.sgd.step()
        return {key: one.float() for key, one in self.weights.items()}


def _train(model, tokenizer, rows, train, settings):
    for name, parameter in model.named_parameters():
        if settings.aggregation == "ffa" and "lora_A" in name:
            parameter.requires_grad_(False)
    start = {one: one.detach().clone() for one in model.parameters() if one.requires_grad}
    size = train.batch_size
    batches = [rows[at : at + size] for at in range(0, len(rows), size)]
    batches *= int(settings.local_epochs or 1)
    optimizer, schedule = optimizer_and_schedule(model, train, len(batches))
    losses = []
    for batch in batches:
        mean = model(**padded(tokenizer, batch)).loss
        distance = sum((one - first).square().sum() for one, first in start.items())
        (mean + settings.proximal_mu / 2 * distance).backward()
        torch.nn.utils.clip_grad_norm_(list(start), train.max_grad_norm)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(mean.item())
    return losses


def _mean(adapters, shares):
    keys = next(iter(adapters.values()))
    return {key: sum(shares[name] * one[key] for name, one in adapters.items()) for key in keys}


def _best(exact, rank):
    adapter = {}
    for key, update in exact.items():
        u, s, v = torch.linalg.svd(update)
        signs = torch.tensor([1.0 if row.max() > -row.min() else -1.0 for row in v[:rank]])
        adapter[key] = (signs[:, None] * v[:rank]).float()
        adapter[key.replace("lora_A", "lora_B")] = (u[:, :rank] * s[:rank] * signs).float()
    return adapter
