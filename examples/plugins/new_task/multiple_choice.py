"""A whole task: the model learns to give a question's right choice more weight than the others."""

import torch
from pydantic import PositiveFloat

from launcher.extend import BadRow, CustomTask, TokenSequence


class MultipleChoice(CustomTask):
    temperature: PositiveFloat = 1.0  # An option: `temperature:` in the `task:` section.

    metrics = {"accuracy": "higher"}

    def encode(self, row, tokenizer):
        """One sequence for each choice. Its target says whether it is the right one."""
        if row["choices"].count(row["answer"]) != 1:
            raise BadRow("the answer must be exactly one of the choices.")
        prompt = f"Question: {row['question']}\nAnswer:"
        return [
            TokenSequence.of(tokenizer, prompt, f" {choice}", target=choice == row["answer"])
            for choice in row["choices"]
        ]

    def prompt(self, row):
        """A question is never both trained on and held out."""
        return row["question"]

    def loss(self, predictions):
        scores, right = self.scores(predictions)
        return -scores.log_softmax(0)[right]

    def measure(self, predictions):
        scores, right = self.scores(predictions)
        return {"accuracy": scores.argmax() == right}

    def scores(self, predictions):
        """Each choice's mean log-probability, and the place of the right choice."""
        scores = torch.stack([one.log_probs.mean() for one in predictions]) / self.temperature
        return scores, [one.target for one in predictions].index(1)
