"""What the trained model does on the check's rows. It is computed once, before any server runs."""

import gc
import inspect
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from launcher.artifacts import kinds
from launcher.artifacts.files import read_settings
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.evaluation.needs import unquantized
from launcher.exporting import factors, samples
from launcher.exporting.factors import FoldedFactors
from launcher.exporting.needs import reference_dtype
from launcher.exporting.samples import CheckQuestion, CheckRows, ScoredText
from launcher.inference.loading import LoadedModel
from launcher.inference.prompts import Prompter
from launcher.inference.trained import Trained, base_of, trained_stops
from launcher.models.generation import Prompt, TextGenerator
from launcher.models.precision import autocast
from launcher.runs.folder import RunFolder

ANSWER_TOKENS = 32


@dataclass
class Reference:
    trained: Trained
    prompter: Prompter
    stops: list[int]
    """Those that training taught."""
    rows: CheckRows
    answered: list[CheckQuestion]
    log_probs: np.ndarray
    base_log_probs: np.ndarray | None
    positions: int
    has_data: bool
    """If not, the scored tokens are the model's own answers."""
    factors: dict[str, FoldedFactors]

    @classmethod
    def of(cls, run: RunFolder, config: Config, prompts: int, fold: bool) -> "Reference":
        """On the unquantized base, as that is what is served."""
        trained = Trained.of(run, unquantized(config))
        model = trained.config.model.model_copy(update={"dtype": reference_dtype(trained.plan)})
        trained = replace(trained, config=trained.config.model_copy(update={"model": model}))
        prompter = Prompter(trained)
        rows = samples.gather(run, prompter, prompts)
        positions = kinds.positions(read_settings(trained.plan.model.path)) or 2**31
        rows.questions = [q for q in rows.questions if len(q.ids) + ANSWER_TOKENS <= positions]
        answered = sorted(rows.questions, key=lambda one: one.origin is None)[:prompts]
        loaded = load(trained, prompter)
        generator = loaded.generator()
        _answer(generator, answered)
        if not (has_data := bool(rows.scored)):
            rows.scored = [_own_answer(one) for one in answered]
        own, base = log_probs(generator, rows.scored), None
        folded = factors.folded(loaded.model) if fold else {}
        if trained.plan.init_from:
            with loaded.model.disable_adapter():
                base = log_probs(generator, rows.scored)
        del loaded, generator
        gc.collect()
        if base is None:
            with suppress(InputError):  # The base may be gone.
                untrained = trained.untrained(base_of(run, config))
                base = log_probs(load(untrained, prompter).generator(), rows.scored)
            gc.collect()
        kind = "chat" if prompter.has_template else "text"
        stops = trained_stops(run) or prompter.encoder.stop_token_ids({kind})
        return cls(trained, prompter, stops, rows, answered, own, base, positions, has_data, folded)

    @property
    def is_float32(self) -> bool:
        return self.trained.config.model.dtype == "float32"


def load(trained: Trained, prompter: Prompter) -> LoadedModel:
    return LoadedModel.of(trained, prompter.encoder.new_token_ids, torch.device("cpu"))


def log_probs(generator: TextGenerator, texts: list[ScoredText]) -> np.ndarray:
    parts = (
        _distributions(generator, one).gather(1, torch.tensor(one.ids)[one.places, None])
        for one in texts
    )
    return np.array(list(chain.from_iterable(part[:, 0].tolist() for part in parts)))


def _answer(generator: TextGenerator, questions: list[CheckQuestion]) -> None:
    prompts = [Prompt(one.ids, ANSWER_TOKENS) for one in questions]
    for batch in generator.batches(prompts, 8192):
        answers = generator.generate([prompts[number] for number in batch])
        for question, answer in zip((questions[n] for n in batch), answers, strict=True):
            question.answer = answer
            best = _distributions(generator, _own_answer(question)).topk(2).values
            question.margins = (best[:, 0] - best[:, 1]).tolist()


def _own_answer(question: CheckQuestion) -> ScoredText:
    ids = question.ids + question.answer
    return ScoredText(ids, list(range(len(question.ids), len(ids))))


@torch.no_grad()
def _distributions(generator: TextGenerator, text: ScoredText) -> Tensor:
    model, length = generator.model, len(text.ids)
    keeps = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": length - text.places[0] + 1} if keeps else {}
    with autocast(generator.device, generator.dtype):
        logits: Tensor = model(
            input_ids=torch.tensor([text.ids]), use_cache=False, **options
        ).logits
    return logits[0, [place - 1 - length for place in text.places]].float().log_softmax(1)
