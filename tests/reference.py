"""An independent trainer: plain transformers and PEFT, with padded batches in one process.

It shares no code with the launcher, and takes rows in file order.
"""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import peft
import torch
from peft.optimizers import create_loraplus_optimizer
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, get_scheduler


@dataclass
class Result:
    losses: list
    grad_norms: list
    learning_rates: list
    eval_losses: list
    """Before and after."""
    adapter: dict


def base(folder, **options):
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    return AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def padded(tokenizer, rows):
    """The loss is on each answer and the token that ends its turn."""
    examples = []
    for row in rows:
        question = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["completion"] + tokenizer.eos_token, add_special_tokens=False)
        examples.append((prompt, answer["input_ids"]))
    width = max(len(prompt + answer) for prompt, answer in examples)

    def pad(lists, value):
        return torch.tensor([one + [value] * (width - len(one)) for one in lists])

    return {
        "input_ids": pad([prompt + answer for prompt, answer in examples], 0),
        "attention_mask": pad([[1] * len(prompt + answer) for prompt, answer in examples], 0),
        "labels": pad([[-100] * len(prompt) + answer for prompt, answer in examples], -100),
    }


@torch.no_grad()
def loss(model, tokenizer, rows):
    return model(**padded(tokenizer, rows)).loss.item()


def optimizer_and_schedule(model, settings, steps):
    options = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    options |= {"betas": tuple(settings.adam_betas), "eps": settings.adam_epsilon}
    if settings.loraplus_ratio:
        optimizer = create_loraplus_optimizer(
            model,
            torch.optim.AdamW,
            loraplus_lr_ratio=settings.loraplus_ratio,
            loraplus_weight_decay=settings.weight_decay,
            **options,
        )
    else:
        parameters = [one for one in model.parameters() if one.requires_grad]
        optimizer = torch.optim.AdamW(parameters, **options)
    # transformers takes a ratio under the name of the steps.
    arguments = SimpleNamespace(warmup_steps=settings.warmup_steps or settings.warmup_ratio)
    warmup = TrainingArguments.get_warmup_steps(arguments, steps)
    name, more = settings.schedule.replace("constant", "constant_with_warmup"), {}
    if floor := settings.min_learning_rate:
        name, more = {
            "cosine": ("cosine_with_min_lr", {"min_lr": floor}),
            "linear": ("polynomial", {"lr_end": floor, "power": 1.0}),
        }[name]
    return optimizer, get_scheduler(name, optimizer, warmup, steps, more)


def train(folder, rows, held_out, adapter, settings, objective=None, **options):
    """`adapter` is a PEFT config, and `settings` a config's `train:` section with `steps`.

    `objective(model, tokenizer, rows)` takes the place of the mean cross-entropy, also in the
    evaluations.
    """
    tokenizer, model = AutoTokenizer.from_pretrained(folder), base(folder, **options)
    torch.manual_seed(settings.seed)
    # In eval mode, bitsandbytes may repack its weights for a kernel that has no gradient.
    model = peft.get_peft_model(model, adapter).train("quantization_config" in options)
    parameters = [one for one in model.parameters() if one.requires_grad]
    optimizer, schedule = optimizer_and_schedule(model, settings, settings.steps)
    size = settings.batch_size
    batches = itertools.cycle(rows[start : start + size] for start in range(0, len(rows), size))
    objective = objective or (lambda model, tokenizer, rows: model(**padded(tokenizer, rows)).loss)
    evaluated = torch.no_grad()(lambda: objective(model, tokenizer, held_out).item())
    result = Result([], [], [], [evaluated()], {})
    for batch in itertools.islice(batches, settings.steps):
        mean = objective(model, tokenizer, batch)
        mean.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm or torch.inf)
        result.losses.append(mean.item())
        result.grad_norms.append(norm.item())
        result.learning_rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    result.eval_losses.append(evaluated())
    result.adapter = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return result
