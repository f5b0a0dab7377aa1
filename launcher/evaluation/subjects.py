"""The models to compare, each described as a run that starts from it."""

from dataclasses import dataclass
from pathlib import Path

from launcher.config.schema import Adapter, Config
from launcher.data import sources
from launcher.errors import InputError
from launcher.evaluation.needs import frozen
from launcher.evaluation.results import Role
from launcher.merging import report
from launcher.models import hub
from launcher.runs import result
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedData, Plan

_HOW_IT_IS_USED = {"pooling", "normalize", "question", "query_instruction", "passage_instruction"}
"""The task's settings that belong to a model. The others define the loss, so all share them."""
_HOW_IT_IS_ASKED = {"template", "template_options"}


@dataclass(frozen=True)
class Subject:
    name: str
    config: Config
    plan: Plan
    """`init_from` is the adapter to score. `data.cache` is the parent folder still."""
    whole: Path | None
    """The same model as one transformers folder, if there is one."""


def subjects(run: RunFolder, config: Config, current: RunFolder | None) -> dict[Role, Subject]:
    """All are given the held-out rows of `config`."""
    config, plan = frozen(config, run.plan())
    data = plan.data.model_copy(update={"cache": plan.data.cache.parent})
    if config.data != run.config().data:
        data = sources.locate(config)
    data = data.model_copy(update={"tokenizer": _tokenizer(run)})
    # A fresh adapter changes nothing, unless it is asked to start from random values.
    fresh = {k: v for k, v in config.adapter.model_dump().items() if not k.startswith("init_")}
    base = Subject(
        plan.model.name,
        config.model_copy(update={"adapter": Adapter(**fresh)}),
        plan.model_copy(update={"init_from": None, "data": data}),
        plan.model.path,
    )
    found: dict[Role, Subject] = {"base": base}
    if current:
        found["current"] = _trained(current, config, data)
    return found | {"candidate": _trained(run, config, data)}


def _trained(run: RunFolder, asked: Config, data: PinnedData) -> Subject:
    """A model keeps the base, tokens and template that it was trained with."""
    as_adapter, whole = model_files(run, asked)
    own, plan = frozen(run.config(), run.plan())
    if own.task.type != asked.task.type:
        raise InputError(f"{run.path} was trained for {own.task.type}, not {asked.task.type}.")
    settings = {
        "model": own.model,
        "task": asked.task.model_copy(update=own.task.model_dump(include=_HOW_IT_IS_USED)),
        "adapter": Adapter(type=own.adapter.type),
        "data": asked.data.model_copy(update=own.data.model_dump(include=_HOW_IT_IS_ASKED)),
    }
    tokenizer = _tokenizer(run) if as_adapter else None
    plan.data = data.model_copy(update={"template": plan.data.template, "tokenizer": tokenizer})
    if as_adapter:
        plan.init_from = hub.pin(str(run.adapter), adapter=True, key=str(run.path))
    else:
        plan.model, plan.init_from = hub.pin(str(whole), key=str(run.path)), None
    return Subject(str(run.path), asked.model_copy(update=settings), plan, whole)


def model_files(run: RunFolder, asked: Config) -> tuple[bool, Path | None]:
    """Whether the run's adapter is scored, and its model as one folder. Refuses damaged ones."""
    if run.record("train").state != "completed":
        raise InputError(f"{run.path} has not finished training, so there is nothing to score.")
    if run.result == run.model:
        result.require_whole(run)
        return False, run.model
    # In a run that does not merge, a folder of that name may be anything.
    merged = run.merged.exists() and bool(run.config().merges or report.survey(run.merged).sizes)
    as_adapter = not merged or (run.adapter.exists() and _base_is_intact(run.plan()))
    if as_adapter:
        result.require_whole(run)
    given = not as_adapter or (asked.evaluate and asked.evaluate.command)
    if merged and given and (problem := report.problem(run.merged)):
        raise InputError(f"{problem}. Restore it, or move {run.merged} away and merge again.")
    return as_adapter, run.merged if merged else None


def _tokenizer(run: RunFolder) -> Path | None:
    """A run that continued an adapter took its tokens and template, and has saved them."""
    if not run.plan().data.tokenizer:
        return None
    return run.adapter if run.adapter.exists() else run.merged


def _base_is_intact(plan: Plan) -> bool:
    try:
        return not hub.has_changed(plan.model, key="model.name")
    except InputError:
        return False
