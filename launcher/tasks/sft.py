"""Supervised fine-tuning of a causal language model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import peft
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from launcher.data.cache import Examples, Part
from launcher.models.attention import PACKED, Packing, declared_window, obstacle
from launcher.models.full import Full
from launcher.models.head import Head
from launcher.models.precision import autocast
from launcher.tasks.task import Evaluation, Forward, Pieces, Task, Turn, Work


@dataclass
class Batch:
    """Examples end to end, without padding."""

    ids: Tensor
    positions: Tensor
    packing: Packing
    predictors: Tensor
    """Where the token before each label is."""
    labels: Tensor
    label_counts: list[int]
    most_labels: int

    @classmethod
    def of(
        cls, rows: Sequence[tuple[np.ndarray, np.ndarray]], most_labels: int, device: torch.device
    ) -> "Batch":
        ids, trained = (np.concatenate(column) for column in zip(*rows, strict=True))
        lengths = [len(row_ids) for row_ids, _ in rows]
        positions = np.concatenate([np.arange(length) for length in lengths])
        where = np.flatnonzero(trained)

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array.astype(np.int64)).to(device)

        return cls(
            ids=tensor(ids)[None],
            positions=tensor(positions)[None],
            packing=Packing(lengths),
            predictors=tensor(where - 1),
            labels=tensor(ids[where]),
            label_counts=[int(row_trained.sum()) for _, row_trained in rows],
            most_labels=max(most_labels, len(where)),
        )


class CausalLoss(nn.Module):
    """Computes the loss inside `forward`, where sharded weights can be reached."""

    def __init__(self, model: peft.PeftModel | Full, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.head: Head | None = Head.of(model.get_base_model())

    def forward(self, batch: Batch, logits: bool = False) -> Tensor:
        base = self.model.get_base_model()
        inputs = {"input_ids": batch.ids, "use_cache": False}
        where: tuple[int | Tensor, Tensor] = 0, batch.predictors
        if base.config._attn_implementation == PACKED:
            inputs |= {"position_ids": batch.positions, "packing": batch.packing}
        elif len(batch.packing.lengths) > 1:  # No token looks ahead, so the padding needs no mask.
            rows = batch.ids[0].split(batch.packing.lengths)
            inputs["input_ids"] = pad_sequence(list(rows), batch_first=True)
            row = (batch.positions[0] == 0).cumsum(0) - 1
            where = row[batch.predictors], batch.positions[0, batch.predictors]
        with autocast(batch.ids.device, self.dtype):
            if self.head is None:
                own: Tensor = base(**inputs).logits[where].float()
                if logits:
                    return own
                losses = functional.cross_entropy(own, batch.labels, reduction="none")
            else:
                hidden = base.base_model(**inputs)[0][where]
                if logits:
                    return self.head.logits(hidden)
                losses = self.head.losses(hidden, batch.labels, batch.most_labels)
        return torch.stack([part.sum() for part in losses.split(batch.label_counts)])


class Sft(Task):
    def __init__(
        self, model: peft.PeftModel | Full, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.loss = CausalLoss(model, dtype)
        self.module: nn.Module = self.loss
        self.packs = False
        self.base = model.get_base_model()
        self.device = device

    def count(self, examples: Examples, indices: Sequence[int]) -> int:
        return int(examples.label_counts[list(indices)].sum())

    def micro_batch(self, examples: Examples, turn: Sequence[Sequence[int]], rank: int) -> Batch:
        rows = [examples[index] for index in turn[rank]] or [_row([0, 0])]
        return Batch.of(rows, max(self.count(examples, part) for part in turn), self.device)

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        return Work(self._pieces(examples, indices), lambda summed, places: summed)

    def evaluation(self, examples: Examples) -> Evaluation:
        return Evaluation(self._pieces(examples, range(len(examples))), lambda summed: (summed, {}))

    def _pieces(self, examples: Examples, indices: Sequence[int]) -> Pieces:
        def run(forward: Forward, turn: Turn, rank: int) -> Tensor:
            members = [[indices[place] for place in part] for part in turn]
            return forward(self.micro_batch(examples, members, rank))

        lengths = examples.lengths[list(indices), None].tolist()
        return Pieces(lengths, run, "packed" if self.packs else "never")

    def pieces_of(self, pieces: Sequence[Sequence[Part]], logits: bool = False) -> Pieces:
        """For other tasks. Each sequence gives its summed loss, or the logit of its one label."""

        def run(forward: Forward, turn: Turn, rank: int) -> Tensor:
            rows = [[(one.ids, one.marks) for n in part for one in pieces[n]] for part in turn]
            most = max(sum(int(marks.sum()) for _, marks in part) for part in rows)
            batch = Batch.of(rows[rank] or [_row([0, 0])], most, self.device)
            if logits:
                return forward(batch, logits=True).gather(1, batch.labels[:, None])[:, 0]
            return forward(batch)

        lengths = [[len(one.ids) for one in piece] for piece in pieces]
        return Pieces(lengths, run, "packed" if self.packs else "never")

    @torch.no_grad()
    def verify(self, forward: Callable[..., Tensor]) -> list[str]:
        """No list of architectures stays complete, so the model itself is the judge."""
        head, self.loss.head = self.loss.head, None
        assert head is not None
        tokens = np.random.RandomState(0).randint(head.vocabulary // 2, size=24)
        first, second = _row(tokens[:7]), _row(tokens[7:])
        alone = Batch.of([second], 0, self.device)
        expected = forward(alone, logits=True)
        warnings = []

        if self.base.base_model is not self.base:
            self.loss.head = head
            if not self._everywhere(self._alike(forward(alone, logits=True), expected)):
                self.loss.head = None
        if self.loss.head is None:
            warnings.append(
                "this model makes its logits in a way of its own, so they are computed whole, "
                "which takes more memory"
            )
        reason = obstacle(self.base) or self._try_packing(forward, first, second, expected)
        self.packs = reason is None
        if reason:
            warnings.append(f"this model is trained one example at a time, because {reason}")
        return warnings

    def _try_packing(
        self,
        forward: Callable[..., Tensor],
        first: tuple[np.ndarray, np.ndarray],
        second: tuple[np.ndarray, np.ndarray],
        expected: Tensor,
    ) -> str | None:
        def poison_first(module: nn.Module, inputs: object, embedded: Tensor) -> Tensor:
            """Any leak, however weak and in whatever dtype, carries a NaN along."""
            embedded = embedded.clone()
            embedded[:, : len(first[0])] = torch.nan
            return embedded

        own_attention = self.base.config._attn_implementation
        self.base.set_attn_implementation(PACKED)
        batch = Batch.of([first, second], 0, self.device)
        with self.base.get_input_embeddings().register_forward_hook(poison_first):
            logits = forward(batch, logits=True)[-len(expected) :]
        window = declared_window(self.base)
        if not self._everywhere(self._alike(logits, expected)):
            reason = "packed examples would influence each other"
        elif window and window not in batch.packing.windows:
            reason = "its sliding window exists only as a mask"
        else:
            return None
        self.base.set_attn_implementation(own_attention)
        return reason

    def _alike(self, logits: Tensor, expected: Tensor) -> bool:
        if logits.shape != expected.shape or not logits.isfinite().all():
            return False
        # The median, because rounding may send the odd token to another expert.
        error = ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()
        return bool(error <= (1e-4 if self.loss.dtype == torch.float32 else 5e-2))

    def _everywhere(self, holds: bool) -> bool:
        votes = torch.tensor(int(holds), device=self.device)
        dist.all_reduce(votes, dist.ReduceOp.MIN)
        return bool(votes)


def _row(ids: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(ids), np.arange(len(ids)) > 0
