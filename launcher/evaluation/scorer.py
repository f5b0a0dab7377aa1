"""One model, built as for training, so that its metrics are those which training reports."""

import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import xxhash

from launcher import events
from launcher.artifacts.files import read_settings
from launcher.artifacts.kinds import max_length
from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.config.series import EvaluateConfig
from launcher.data import cache_key
from launcher.data.cache import Examples, Prepared, row_ends
from launcher.data.prepare import prepare
from launcher.distributed.control import Control
from launcher.distributed.world import World
from launcher.errors import InputError
from launcher.evaluation import needs
from launcher.evaluation.answers import answer
from launcher.evaluation.paired import by_prompt
from launcher.evaluation.results import Scores
from launcher.evaluation.subjects import RunRows, ScoringRequest
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedData
from launcher.training.assembly import build
from launcher.training.loop import Loop


@dataclass(frozen=True)
class _HeldOut:
    config: Config
    model: PinnedModel
    pinned: PinnedData
    data: Prepared
    examples: Examples

    @classmethod
    def of(cls, config: Config, model: PinnedModel, pinned: PinnedData) -> "_HeldOut":
        data = prepare(config, model, cache_key.pin(config, model, pinned))
        examples = data.eval or data.train.subset(np.arange(0))
        return cls(config, model, pinned, data, examples)

    def only(self, chosen: np.ndarray) -> "_HeldOut":
        return replace(self, examples=self.examples.subset(np.flatnonzero(chosen)))

    def among(self, others: Examples) -> np.ndarray:
        own, theirs = self.examples.rows, others.rows
        return np.isin(own["prompt"], theirs["prompt"]) | np.isin(own["hash"], theirs["hash"])

    @property
    def contents(self) -> set[int]:
        """By their tokens, since a pair's or a query's own hash is only that of its prompt."""
        own = self.examples
        contents = (own[index][0].tobytes() + own.written_cells(index) for index in range(len(own)))
        return set(map(xxhash.xxh3_64_intdigest, contents))


def score(folder: RunFolder, world: World) -> Scores:
    config, plan = folder.config(), folder.plan()
    request = folder.read("request", ScoringRequest) or ScoringRequest()
    today = _HeldOut.of(config, plan.model, plan.data)
    today, seen = _unseen(today, request.seen)
    plan.model = request.served or plan.model
    gpu = (
        torch.cuda.get_device_properties(world.device).total_memory if world.topology.gpus else None
    )
    built = needs.in_float32(config) if _is_float32(request.served) else config
    plan.engine = needs.engine(built, plan, gpu)
    loop = build(folder, built, plan, today.data, world, Control())
    scores = _scored(loop, today, folder.path.with_name("today"))
    scores.trained_on = int(today.among(today.data.train)[row_ends(today.examples.rows)].sum())
    scores.seen_by_current, then = seen, None
    try:
        then = request.earlier and _earlier(request.earlier, today)
    except InputError as error:
        scores.earlier_problem = error.problems[0]
    if then:
        scores.earlier = _scored(loop, then, folder.path.with_name("earlier"))
        scores.earlier.has_other_rows = not then.contents <= today.contents
    # Last, since generating changes the model's attention.
    if config.task.generates_answers and (config.evaluate or EvaluateConfig()).generate:
        if plan.engine.offload_parameters:
            events.warn("the model does not fit one GPU, so no answers are generated")
            return scores
        _add_answers(scores, loop, today)
        if then and scores.earlier and config.retrain.gate.metric == "exact_match":
            _add_answers(scores.earlier, loop, then)
    return scores


def _is_float32(served: PinnedModel | None) -> bool:
    """Such a merge would lose its update again if it were loaded in half precision."""
    return bool(served and read_settings(served.path).get("dtype") == "float32")


def _unseen(today: _HeldOut, file: Path | None) -> tuple[_HeldOut, int]:
    """Without the current model's training rows, or if too few would be left, with their count."""
    if not file:
        return today, 0
    table, seen = today.examples.rows, np.fromfile(file, np.uint64)
    is_seen = np.isin(table["hash"], seen) | np.isin(table["prompt"], seen)
    if len(np.unique(table["prompt"][~is_seen])) >= today.config.retrain.gate.min_rows:
        return today.only(~is_seen), 0
    return today, int(is_seen[row_ends(table)].sum())


def _earlier(rows: RunRows, today: _HeldOut) -> _HeldOut | None:
    """Without those that the candidate was trained on. Nothing if they are just today's."""
    config = today.config.model_copy(update={"data": rows.settings}).with_plugins(rows.plugins)
    then = _HeldOut.of(config, today.model, rows.data)
    if not today.config.data.train_on_eval:
        then = then.only(~then.among(today.data.train))
    return then if len(then.examples) and then.contents != today.contents else None


def _scored(loop: Loop, rows: _HeldOut, name: Path) -> Scores:
    examples = rows.examples
    # What a task notes of the untrained model, as DPO does its reference, is noted of the base.
    start = name.with_name(f"{name.name}-{zlib.crc32(examples.lengths.tobytes())}")
    if not start.exists() and any(name.parent.glob(f"{name.name}-*")):
        raise InputError("its rows are tokenized unlike the base's, which is their reference.")
    loop = replace(loop, examples=rows.data.train, held_out=examples)
    loop.start(start, trained=[])
    loop.task.search_in(rows.data.corpus)
    parts, weights = loop.score(0)
    table = examples.rows
    prompts = table["prompt"].tolist()
    is_full = examples.lengths.max() >= max_length(rows.config, rows.model)
    return Scores(
        metrics={metric: math.fsum(own) / sum(weights) for metric, own in parts.items()},
        by_prompt={metric: by_prompt(prompts, own, weights) for metric, own in parts.items()},
        rows=table["hash"][row_ends(table)].tolist(),
        cut=bool(is_full) and rows.config.long_rows != "split",
        count=sum(weights),
        higher_is_better=dict(rows.config.task.measured(rows.config)),
    )


def _add_answers(scores: Scores, loop: Loop, rows: _HeldOut) -> None:
    if rows.config.data.train_on_prompt:
        # The loss mask is what tells a prompt from its answer.
        masked = rows.config.data.model_copy(update={"train_on_prompt": False})
        try:
            rows = _HeldOut.of(
                rows.config.model_copy(update={"data": masked}), rows.model, rows.pinned
            )
        except InputError:  # Every answer is cut off.
            return
        rows = rows.only(np.isin(rows.examples.rows["hash"], np.array(scores.rows, np.uint64)))
    scores.answers = answer(loop.task.module, rows.data, rows.examples, rows.config)
    if right := [float(one.right) for one in scores.answers]:
        prompts = dict(rows.examples.rows[["hash", "prompt"]].tolist())
        asked = (prompts[int(one.row)] for one in scores.answers)
        scores.metrics["exact_match"] = sum(right) / len(right)
        scores.by_prompt["exact_match"] = by_prompt(asked, right, [1] * len(right))
