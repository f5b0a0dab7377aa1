"""Generating answers to held-out rows, and telling whether they are right."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel

from launcher.artifacts.settings import token_ids
from launcher.config.schema import Config
from launcher.config.series import EvaluateConfig
from launcher.data.cache import Examples, Prepared, row_ends
from launcher.engines.engine import language_model
from launcher.evaluation.matching import matches
from launcher.evaluation.results import Answer
from launcher.models import towers
from launcher.models.lengths import scales_positions

_TOKENS_AT_ONCE = 8192
_SCORES_AT_ONCE = 2**28
"""Of one layer's attention: 1 GiB in float32."""


@dataclass(frozen=True)
class _Question:
    row: str
    prompt: list[int]
    expected: list[int]


def answer(
    module: nn.Module, data: Prepared, examples: Examples, config: Config, device: torch.device
) -> list[Answer]:
    """Greedily, to the last turn of rows from all over the held-out data."""
    model, settings = language_model(module), config.evaluate or EvaluateConfig()
    assert model is not None
    model = towers.text_generator(model)
    tokenizer = AutoTokenizer.from_pretrained(
        data.tokenizer_folder,
        local_files_only=True,
        trust_remote_code=config.model.trust_remote_code,
    )
    stops = token_ids(data.stop_token_ids, model.generation_config.eos_token_id)
    # A fresh one, or the base's repetition penalty and sampling would apply.
    model.generation_config = GenerationConfig(eos_token_id=stops, pad_token_id=stops[0])
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31

    def allowed(question: _Question) -> int:
        wanted = settings.max_new_tokens or 2 * len(question.expected) + 32
        return min(wanted, positions - len(question.prompt))

    def text(ids: list[int]) -> str:
        end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
        return str(tokenizer.decode(ids[:end]))

    questions = _questions(examples, data.stop_token_ids, settings.generate)
    given: dict[str, str] = {}
    waiting = sorted(questions, key=lambda question: -len(question.prompt))
    while waiting:
        width = len(waiting[0].prompt)
        size = max(1, _TOKENS_AT_ONCE // (width + max(map(allowed, waiting))))
        # Padding must not push a shorter row past the model's last position.
        batch = [one for one in waiting if width + allowed(one) <= positions][:size]
        waiting = [one for one in waiting if one not in batch]
        rows = _generate(model, [one.prompt for one in batch], max(map(allowed, batch)), device)
        given |= {one.row: text(row[: allowed(one)]) for one, row in zip(batch, rows, strict=True)}
    return [
        Answer(
            row=one.row,
            prompt=tokenizer.decode(one.prompt),
            expected=text(one.expected),
            given=given[one.row],
            right=matches(given[one.row], text(one.expected), settings.answer_pattern),
        )
        for one in questions
    ]


def _questions(examples: Examples, stops: list[int], most: int) -> list[_Question]:
    found, hashes = {}, examples.rows["hash"]
    last = np.flatnonzero(row_ends(examples.rows))
    for index in last[np.linspace(0, len(last) - 1, min(most, len(last))).round().astype(int)]:
        ids, trained = examples[index]
        end = np.flatnonzero(trained)[-1] + 1
        start = np.flatnonzero(~trained[:end])[-1] + 1
        # Plain text has no prompt, and an answer that was cut off cannot be matched.
        if start > 1 and np.isin(ids[start:end], stops).any():
            row = str(hashes[index])
            found[row] = _Question(row, ids[:start].tolist(), ids[start:end].tolist())
    return list(found.values())


def _prefill(model: PreTrainedModel, rows: int, width: int) -> tuple[str, int | None]:
    """The attention to use, and how many tokens of long prompts to read at once.

    Training's packed attention knows neither padding nor a cache. Eager attention is right for
    every model, but makes all its scores. SDPA makes them too where no fused kernel fits.
    """
    language = towers.language_model(model)
    config = language.config
    chunk = max(1, _SCORES_AT_ONCE // (rows * getattr(config, "num_attention_heads", 1) * width))
    if chunk >= width:
        return "eager", None
    # A recurrent state or a wrapper's positions may not carry over from one chunk to the next.
    layers = set(getattr(config, "layer_types", None) or ())
    convolves = any(isinstance(module, nn.Conv1d) for module in language.modules())
    attends = layers <= {"full_attention", "sliding_attention"} and not convolves
    softcaps = getattr(config, "attn_logit_softcapping", None)  # SDPA has no such thing.
    if attends and (language is model or softcaps) and not scales_positions(model):
        return "eager", chunk
    return "eager" if softcaps else language.get_correct_attn_implementation(None), None


@torch.no_grad()
def _generate(
    model: PreTrainedModel, prompts: list[list[int]], most: int, device: torch.device
) -> list[list[int]]:
    width, pad = max(map(len, prompts)), model.generation_config.pad_token_id
    ids = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    attention, chunk = _prefill(model, len(prompts), width)
    towers.language_model(model).set_attn_implementation(attention)
    # The adapter is float32 whatever the base is.
    dtypes = (one.dtype for one in model.parameters() if one.is_floating_point())
    dtype = min(dtypes, key=lambda dtype: dtype.itemsize)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        output = model.generate(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=torch.tensor(mask, device=device),
            max_new_tokens=most,
            do_sample=False,
            use_cache=True,
            prefill_chunk_size=chunk,
        )
    rows: list[list[int]] = output[:, width:].tolist()
    return rows
