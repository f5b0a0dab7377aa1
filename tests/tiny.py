"""Tiny random models with a real tokenizer, and rows to train them on. Nothing is downloaded."""

import json
import random

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 259

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
}
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
ARCHITECTURES = {
    "llama": _DECODER,
    "qwen3": _DECODER,
    "gemma2": {
        **_DECODER,
        "sliding_window": 8,
        "query_pre_attn_scalar": 8,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048},
    "qwen3_moe": {
        **_DECODER,
        "moe_intermediate_size": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    },
    "bert": _ENCODER,
    "roberta": _ENCODER | {"type_vocab_size": 1, "max_position_embeddings": 130},
    "mpnet": _ENCODER | {"max_position_embeddings": 130, "pad_token_id": 1},
    "distilbert": {"dim": 32, "hidden_dim": 56, "n_layers": 2, "n_heads": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def tokenizer(template=CHATML):
    """One token per byte, and three special ones."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    symbols += sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(symbols[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=template
    )


def model(folder, architecture="llama", **settings):
    """Save a float32 causal language model with its tokenizer, and return the folder."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    common = {
        "vocab_size": VOCABULARY,
        "bos_token_id": 0,
        "pad_token_id": 0,
        "eos_token_id": 2,
        "initializer_range": 0.1,
    }
    settings = common | ARCHITECTURES.get(architecture, _DECODER) | settings
    given = {key: value for key, value in settings.items() if value is not ...}
    config = AutoConfig.for_model(architecture, **given)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def encoder(folder, architecture="bert", **settings):
    """Save a masked language model, whose tokenizer frames and pairs texts as BERT's does."""
    import torch
    from tokenizers import processors
    from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedTokenizerFast

    common = {"vocab_size": VOCABULARY, "pad_token_id": 0, "initializer_range": 0.2}
    config = AutoConfig.for_model(architecture, **common | ARCHITECTURES[architecture] | settings)
    torch.manual_seed(0)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    core = tokenizer().backend_tokenizer
    pad, start = ["<|endoftext|>", "<|im_start|>"][:: -1 if config.pad_token_id else 1]
    core.post_processor = processors.TemplateProcessing(
        single=f"{start} $A <|im_end|>",
        pair=f"{start} $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[(token, core.token_to_id(token)) for token in (start, "<|im_end|>")],
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (architecture == "bert")]
    framed = PreTrainedTokenizerFast(tokenizer_object=core, pad_token=pad, model_input_names=inputs)
    framed.save_pretrained(folder)
    return folder


def rows(count, seed=0):
    """Prompts and completions of very different lengths."""
    draw = random.Random(seed)
    sums = ([draw.randrange(100) for _ in range(draw.randrange(2, 9))] for _ in range(count))
    return [
        {
            "prompt": "Add " + " and ".join(map(str, terms)),
            "completion": f"It is {sum(terms)}." + " Really." * draw.randrange(4),
        }
        for terms in sums
    ]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
