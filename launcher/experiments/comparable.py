"""Which runs' held-out figures mean the same, so that they can be ranked together."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from launcher import manifest
from launcher.config.federated import OVER_CLIENTS
from launcher.config.mining import RETRIEVER
from launcher.config.schema import Config
from launcher.errors import RunError
from launcher.experiments.settings import digest
from launcher.experiments.summary import LOSS, RunSummary
from launcher.runs.plan import Plan

_VOCABULARY = re.compile(r"tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|.*\.model")
_NOT_THE_TEXT = {"train", "eval", "corpus", "columns", "template", "transform", "shuffle", "cache"}
_THE_SPLIT = {"eval_size", "split_by", "train_on_eval", "max_rows"}
_TASK = "task or loss"
_SCORING = "evaluate section"
_CLIENTS = "clients or their held-out rows"
_POOL = "corpus or retriever"
_ROWS = "held-out rows"


@dataclass
class Group:
    """Runs that were scored alike."""

    basis: dict[str, str]
    """A hash of each thing that their figures depend on, by its name."""
    members: list[RunSummary] = field(default_factory=list)

    def differences(self, other: "Group") -> list[str]:
        return [name for name, value in self.basis.items() if other.basis[name] != value]


def groups(runs: Sequence[RunSummary], metric: str) -> list[Group]:
    """Of the runs that hold out rows. Those with the most finished runs come first.

    A task's options change what its loss is. Its other metrics are there to compare across them.
    """
    known = [(run, run.config, run.plan) for run in runs if run.config and run.plan]
    known = [one for one in known if one[0].metrics or one[1].holds_out]
    vocabulary = cache(_vocabulary)
    models = {(plan.model.fingerprint, plan.data.tokenizer) for _, _, plan in known}
    by_stage = metric != LOSS and not any(
        r.status and metric in r.status.eval_metrics for r in runs
    )
    found: dict[str, Group] = {}
    for run, config, plan in known:
        folder = plan.data.tokenizer or plan.model.path
        tokenizer = (vocabulary(folder) or plan.model.fingerprint) if len(models) > 1 else ""
        basis = _basis(config, plan, tokenizer, by_loss=metric == LOSS)
        if metric.removeprefix("eval_").startswith(OVER_CLIENTS):
            clients = [file.fingerprint for file in plan.data.files if file.side == "train"]
            share = config.federated and config.federated.local_eval_size
            basis[_CLIENTS] = digest([clients, share])
        scoring = config.evaluate if by_stage else None
        basis[_SCORING] = digest(scoring and scoring.model_dump(exclude={"gpus", "time"}))
        found.setdefault(digest(basis), Group(basis)).members.append(run)
    joined = _joined(_joined(list(found.values()), prompts=True), prompts=False)
    return sorted(joined, key=lambda group: -sum(r.outcome == "finished" for r in group.members))


def _basis(config: Config, plan: Plan, tokenizer: str, by_loss: bool) -> dict[str, str]:
    task, data = config.task, config.data
    options = task.loss_options
    models = [model and model.fingerprint for model in (plan.model, plan.init_from)]
    code = {key: plugin.digest for key, plugin in config.plugins.items()}
    losses = {key: value for key, value in code.items() if key.startswith("task.")}
    apart = [file for file in plan.data.files if file.side == "eval"]
    files = [
        [file.fingerprint, file.rows, file.columns, file.weight if data.eval else None]
        for file in apart or plan.data.files
    ]
    split = data.model_dump(include={"max_rows"} if apart else _THE_SPLIT)
    text = data.model_dump(mode="json", exclude=_NOT_THE_TEXT | _THE_SPLIT)
    loss = [options, losses, models if task.has_reference_model else None]
    parts = {
        _TASK: [task.name, loss if by_loss else None],
        _ROWS: [files, split, code.get("data.transform")],
        _POOL: pool(config, plan),
        "tokenizer": [tokenizer, config.model.new_tokens],
        "template, loss mask or length limit": [text, plan.data.template or data.template],
    }
    return {name: digest(value) for name, value in parts.items()}


def pool(config: Config, plan: Plan) -> object:
    """What a held-out query is ranked among, besides the held-out rows' passages."""
    corpus, mine = [[one.fingerprint, one.rows] for one in plan.data.corpus], config.task.mining
    if not (mine and config.task.reranks):
        return corpus
    return corpus, plan.other_models.get(RETRIEVER, plan.model).fingerprint, mine.depth


def _vocabulary(folder: Path) -> str | None:
    with suppress(OSError):
        files = [path for path in sorted(folder.iterdir()) if _VOCABULARY.fullmatch(path.name)]
        return digest(list(map(manifest.digest, files))) if files else None
    return None


def _joined(found: list[Group], prompts: bool) -> list[Group]:
    """Other settings may give the same tokens, as a `max_length` does that no row reaches.

    The same rows compare under other `prompts` too, such as those of another system prompt.
    """
    joined: dict[object, Group] = {}
    for number, group in enumerate(found):
        hashes = (_scored_tokens(run, prompts) for run in group.members if len(found) > 1)
        alike = _TASK, _SCORING, _CLIENTS, _POOL, *[_ROWS] * (not prompts)
        same = [group.basis.get(name) for name in alike]
        first = joined.setdefault((*same, next(filter(None, hashes), number)), group)
        if first is not group:
            first.members += group.members
    return list(joined.values())


def _scored_tokens(run: RunSummary, prompts: bool) -> str | None:
    """A hash of the held-out tokens that the loss is taken on, while the cache has them."""
    from launcher.data.cache import Examples  # It needs numpy.

    assert run.config and run.plan
    with suppress(OSError, ValueError, IndexError, RunError):
        examples = Examples(run.plan.data.cache, "eval", [])
        rows = (examples[number] for number in range(len(examples)))
        if run.config.task.generates_answers and not prompts:
            scored = [hash(ids[mask].tobytes()) for ids, mask in rows]
        else:
            each = zip(rows, map(examples.written_cells, range(len(examples))), strict=True)
            scored = [hash((ids.tobytes(), mask.tobytes(), own)) for (ids, mask), own in each]
        return digest(sorted(scored)) if scored else None
    return None
