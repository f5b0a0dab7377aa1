"""A tiny random model with its rows, and how plain transformers and PEFT train it."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from launcher.compat import needless
from launcher.config.schema import Config

_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Curve:
    losses: list[float]
    grad_norms: list[float]
    final_loss: float
    """That of the trained adapter."""


def write_inputs(config: Config) -> None:
    """The model, whose tokens are bytes, and one batch of rows of different lengths."""
    symbols = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(_SPECIAL)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_SPECIAL[2], chat_template=_CHATML
    )
    tokenizer.save_pretrained(config.model.name)
    settings = LlamaConfig(
        vocab_size=len(symbols),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=0,
        pad_token_id=0,
        eos_token_id=2,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(settings).save_pretrained(config.model.name)
    lines = (json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in _rows(config))
    Path(config.data.sources("train")[0].path).write_text("".join(lines), encoding="utf-8")


def _rows(config: Config) -> list[tuple[str, str]]:
    draw = random.Random(0)
    count = config.train.batch_size
    sums = (draw.sample(range(100), draw.randrange(2, 9)) for _ in range(count))
    return [
        (f"Add {' and '.join(map(str, terms))}.", f"It is {sum(terms)}.{' Yes.' * (terms[0] % 3)}")
        for terms in sums
    ]


def _base(config: Config) -> LlamaForCausalLM:
    return LlamaForCausalLM.from_pretrained(
        config.model.name, dtype=torch.float32, attn_implementation="eager"
    )


def _batch(config: Config) -> dict[str, torch.Tensor]:
    """Padded, with the loss on each answer and the token that ends its turn."""
    tokenizer, pairs = AutoTokenizer.from_pretrained(config.model.name), []
    for prompt, completion in _rows(config):
        turn = [{"role": "user", "content": prompt}]
        asked = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        pairs.append((asked, tokenizer(completion + tokenizer.eos_token)["input_ids"]))
    width = max(len(asked + answer) for asked, answer in pairs)

    def padded(rows: list[list[int]], value: int) -> torch.Tensor:
        return torch.tensor([row + [value] * (width - len(row)) for row in rows])

    return {
        "input_ids": padded([asked + answer for asked, answer in pairs], 0),
        "attention_mask": padded([[1] * len(asked + answer) for asked, answer in pairs], 0),
        "labels": padded([[-100] * len(asked) + answer for asked, answer in pairs], -100),
    }


def train(config: Config) -> Curve:
    """In float32 on the CPU, so that it does not share a fault of the GPU."""
    batch, base, settings = _batch(config), _base(config), config.train
    torch.manual_seed(settings.seed)
    with needless.without_bitsandbytes():
        model = peft.get_peft_model(base, peft.LoraConfig(**config.adapter.peft_options))
    parameters = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW(parameters, settings.learning_rate, weight_decay=0.0)
    losses, norms = [], []
    for _ in range(settings.steps or 0):
        loss = model(**batch).loss
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm).item())
        optimizer.step()
        optimizer.zero_grad()
    return Curve(losses, norms, model(**batch).loss.item())


@torch.no_grad()
def loss_with(config: Config, adapter: Path) -> float:
    with needless.without_bitsandbytes():
        model = peft.PeftModel.from_pretrained(_base(config), adapter, torch_device="cpu")
    return float(model(**_batch(config)).loss)
