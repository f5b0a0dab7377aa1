"""A reward model as a reward. Every rank holds it whole."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from launcher.artifacts import kinds
from launcher.artifacts.files import read_settings
from launcher.artifacts.pinned import PinnedModel
from launcher.errors import InputError
from launcher.tasks.grpo_spec import MODEL_KEY
from launcher.tasks.rewards import AnswerGroup, Rewards

_TOKENS_AT_ONCE = 8192


def require_reward_model(model: PinnedModel) -> None:
    settings = read_settings(model.path)
    has_one_score = len(settings.get("id2label") or "01") == 1 or settings.get("num_labels") == 1
    if not (has_one_score and kinds.saved_as(settings, "ForSequenceClassification")):
        raise InputError(
            f"{MODEL_KEY}: {model.name} gives an answer no single score. Name a classifier with "
            "one output, such as the merged/ of a run of that task."
        )


class RewardModel:
    def __init__(
        self, model: PinnedModel, dtype: torch.dtype, device: torch.device, trusted: bool
    ) -> None:
        options = {"local_files_only": True, "trust_remote_code": trusted}
        self._tokenizer = AutoTokenizer.from_pretrained(model.path, **options)
        auto = AutoModelForSequenceClassification
        self._model = auto.from_pretrained(model.path, dtype=dtype, **options).to(device).eval()
        self._pad = self._model.config.get_text_config().pad_token_id
        self._positions = kinds.positions(read_settings(model.path)) or 2**31

    @torch.no_grad()
    def __call__(self, group: AnswerGroup) -> Rewards:
        texts = [*dict.fromkeys(group.texts)]  # Equal answers must get equal rewards.
        rows = [self._tokens(group, text) for text in texts]
        longest, scores = max(len(row["input_ids"]) for row in rows), []
        size = 1 if self._pad is None else max(1, _TOKENS_AT_ONCE // longest)
        for start in range(0, len(rows), size):
            scores += self._scores(rows[start : start + size])
        by_text = dict(zip(texts, scores, strict=True))
        return [by_text[text] for text in group.texts]

    def _tokens(self, group: AnswerGroup, answer: str) -> dict[str, list[int]]:
        """In its own template. One without reads the last turn and the answer as a pair."""
        messages, tokenizer = group.row["messages"], self._tokenizer
        cut = {"truncation": True, "max_length": self._positions, "return_attention_mask": True}
        if not tokenizer.chat_template:
            return dict(tokenizer(messages[-1]["content"], answer, **cut))
        turns = [*messages, {"role": "assistant", "content": answer}]
        text = tokenizer.apply_chat_template(turns, tokenize=False)
        tokenizer.truncation_side = "left"  # The answer must stay.
        return dict(tokenizer(text, add_special_tokens=False, **cut))

    def _scores(self, rows: list[dict[str, list[int]]]) -> list[float]:
        width = max(len(row["input_ids"]) for row in rows)
        inputs = {}
        for name in rows[0]:
            filler = (self._pad or 0) if name == "input_ids" else 0
            padded = [row[name] + [filler] * (width - len(row[name])) for row in rows]
            inputs[name] = torch.tensor(padded, device=self._model.device)
        scores: list[float] = self._model(**inputs).logits[:, 0].float().tolist()
        return scores
