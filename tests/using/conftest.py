"""A trained run that llama.cpp can convert, and that gives a server much to get wrong."""

import string

import pytest

from tests import tiny
from tests.driver import Run

END = "<|done|>"
"""It is neither the EOS token, nor one that llama.cpp knows by its name."""
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m['role'] }}\n{{ m['content'] }}"
    + END
    + "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SYSTEM = 'You "add" {{ numbers }}.'
HELD_OUT = [*tiny.rows(7, seed=1), {"prompt": "Add ½ and ½", "completion": "It is 一."}]
ADAPTER = {"r": 8, "use_rslora": True, "lora_alpha": 8}
ADAPTER |= {"rank_pattern": {"k_proj": 4}, "alpha_pattern": {"down_proj": 12}}


def convertible(folder, architecture="llama", **settings):
    """Its tokenizer is of Llama 2's kind, the only one that the converter takes unknown."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors
    from transformers import PreTrainedTokenizerFast

    special = ["<unk>", "<s>", "</s>", "<|turn|>", END]
    symbols = [*special, *(f"<0x{n:02X}>" for n in range(256)), "▁", *string.ascii_letters]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(special)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "bos_token_id": 1}
    tiny.model(folder, architecture, **sizes | {"vocab_size": len(symbols)} | settings)
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **names)
    tokenizer.add_special_tokens({"extra_special_tokens": special[3:]})
    tokenizer.init_kwargs["add_prefix_space"] = False
    tokenizer.save_pretrained(folder)
    return folder


def new_run(folder, base, cluster=None, steps=30, **sections):
    usual = {
        "adapter": ADAPTER,
        "data": {"system_prompt": SYSTEM},
        "train": {"learning_rate": 1e-2},
    }
    run = Run(folder, base, cluster, steps, **usual | sections)
    tiny.write_jsonl(folder / "eval.jsonl", HELD_OUT)
    return run


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return convertible(tmp_path_factory.mktemp("base") / "small")


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, base):
    """Trained and merged. Tests write nothing into it."""
    run = new_run(tmp_path_factory.mktemp("tuned"), base, merge=True)
    run.submit()
    return run


@pytest.fixture
def tools(serving_tools, monkeypatch):
    for name, value in serving_tools.items():
        monkeypatch.setenv(name, value)


def in_plain_peft(base, adapter, conversations, most, **options):
    """Greedy answers, one at a time."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    tokenizer, stops = (
        AutoTokenizer.from_pretrained(adapter),
        GenerationConfig.from_pretrained(adapter),
    )
    model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    model = model if options.pop("untrained", False) else PeftModel.from_pretrained(model, adapter)
    found = []
    for messages in conversations:
        messages = (
            [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        )
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(
            **inputs, max_new_tokens=most, do_sample=False, eos_token_id=stops.eos_token_id
        )
        ids = tokens[0, inputs["input_ids"].shape[1] :].tolist()
        ended = ids[-1] in (
            [stops.eos_token_id] if isinstance(stops.eos_token_id, int) else stops.eos_token_id
        )
        found.append(tokenizer.decode(ids[: len(ids) - ended]))
    return found
