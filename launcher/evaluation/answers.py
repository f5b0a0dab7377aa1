"""Generating answers to held-out rows, and telling whether they are right."""

from dataclasses import dataclass

import numpy as np
from torch import nn
from transformers import AutoTokenizer

from launcher.artifacts.settings import token_ids
from launcher.config.schema import Config
from launcher.config.series import EvaluateConfig
from launcher.data.cache import Examples, Prepared, row_ends
from launcher.data.matching import matches
from launcher.engines.engine import language_model
from launcher.evaluation.results import Answer
from launcher.models import towers
from launcher.models.generation import Prompt, TextGenerator

_TOKENS_AT_ONCE = 8192


@dataclass(frozen=True)
class _Question:
    row: str
    prompt: list[int]
    expected: list[int]


def answer(module: nn.Module, data: Prepared, examples: Examples, config: Config) -> list[Answer]:
    """Greedily, to the last turn of rows from all over the held-out data."""
    model, settings = language_model(module), config.evaluate or EvaluateConfig()
    assert model is not None
    tokenizer = AutoTokenizer.from_pretrained(
        data.tokenizer_folder,
        local_files_only=True,
        trust_remote_code=config.model.trust_remote_code,
    )
    own_stops = towers.text_generator(model).generation_config.eos_token_id
    generator = TextGenerator(model, stops := token_ids(data.stop_token_ids, own_stops))

    def text(ids: list[int]) -> str:
        end = next((at for at, token in enumerate(ids) if token in stops), len(ids))
        return str(tokenizer.decode(ids[:end]))

    questions = _questions(examples, data.stop_token_ids, settings.generate)
    prompts = [
        Prompt(one.prompt, settings.max_new_tokens or 2 * len(one.expected) + 32)
        for one in questions
    ]
    given: dict[str, str] = {}
    for batch in generator.batches(prompts, _TOKENS_AT_ONCE):
        answers = generator.generate([prompts[number] for number in batch])
        given |= {questions[n].row: text(ids) for n, ids in zip(batch, answers, strict=True)}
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
