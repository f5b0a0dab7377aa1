"""The models to compare, each described as a run that starts from it."""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from launcher import manifest
from launcher.artifacts import hub
from launcher.artifacts.pinned import PinnedModel
from launcher.config.data import DataConfig
from launcher.config.schema import AdapterConfig, Config
from launcher.data import mined, sources, transform
from launcher.errors import InputError
from launcher.evaluation.needs import frozen, unquantized
from launcher.evaluation.results import Role
from launcher.merging import report
from launcher.merging.inputs import result_fingerprint
from launcher.plugins import Plugin
from launcher.runs import checksums, delivery, length, result
from launcher.runs.folder import RunFolder, checkpoint_at
from launcher.runs.plan import PinnedData, Plan
from launcher.training import checkpoint_files

_HOW_IT_IS_ASKED = {"template", "template_options", "system_prompt"}


class RunRows(BaseModel):
    """Those of another run."""

    settings: DataConfig
    data: PinnedData
    plugins: dict[str, Plugin] = {}
    """Its transform, which made those rows."""


class ScoringRequest(BaseModel):
    """What the scoring process is given besides a config and a plan."""

    served: PinnedModel | None = None
    """A merged model to score in the place of the plan's base and adapter, whose tokens it has."""
    earlier: RunRows | None = None
    seen: Path | None = None
    """A file of the hashes that the current model was trained on."""


@dataclass(frozen=True)
class Subject:
    name: str
    config: Config
    plan: Plan
    """`init_from` is the adapter to score. `data.cache` is the parent folder still."""
    whole: Path | None
    """The same model as one transformers folder, if there is one."""
    served: PinnedModel | None = None

    def rows_of(self, run: RunFolder) -> RunRows:
        """That run's data, as this model is asked."""
        asked = self.config.data.model_dump(include=_HOW_IT_IS_ASKED)
        (config, data), own = mined.for_scoring(run, run.config(), run.plan().data), self.plan.data
        mine = {"template": own.template, "tokenizer": own.tokenizer, "cache": data.cache.parent}
        settings = config.data.model_copy(update=asked)
        code = {key: one for key, one in config.plugins.items() if key == transform.KEY}
        return RunRows(settings=settings, data=data.model_copy(update=mine), plugins=code)


def subjects(
    run: RunFolder, config: Config, current: RunFolder | None, part: Path | None = None
) -> dict[Role, Subject]:
    """All are given the held-out rows of `config`."""
    config, plan = frozen(config, run.plan())
    data = plan.data.model_copy(update={"cache": plan.data.cache.parent})
    if config.data != run.config().data:
        data = sources.locate(config)
        # Nothing is trained here, so it does not matter if no row would be left for that.
        settings = config.data.model_copy(update={"train_on_eval": True})
        config = mined.without_mining(config.model_copy(update={"data": settings}))
        if run.config().task.mining and config.data.eval:  # Its own rows may lack negatives.
            trained = mined.for_scoring(run, run.config(), plan.data)[1].files
            data.files = [one for one in trained if one.side == "train"] + [
                one.model_copy(update={"source": len(trained) + one.source})
                for one in data.files
                if one.side == "eval"
            ]
    else:
        config, data = mined.for_scoring(run, config, data)
    data = data.model_copy(update={"tokenizer": _tokenizer(run)})
    # A fresh adapter changes nothing, unless it is asked to start from random values.
    fresh = {k: v for k, v in config.adapter.model_dump().items() if not k.startswith("init_")}
    candidate, plain = (
        _trained(run, config, data, plan.model, part),
        config.model_copy(update={"adapter": AdapterConfig(**fresh)}),
    )
    # Targets that were an initial adapter's say nothing about a fresh one.
    anew = {"init_from": None, "targets": None} if plan.init_from else {}
    base = Subject(
        plan.model.name,
        unquantized(plain) if candidate.whole else plain,
        plan.model_copy(update=anew | {"data": data, "end_tokens": []}),
        plan.model.path,
    )
    found: dict[Role, Subject] = {"base": base}
    if current:
        found["current"] = _trained(current, config, data, plan.model)
        found["current"].plan.other_models = plan.other_models  # Rivals have the same judge.
    return found | {"candidate": candidate}


def _trained(
    run: RunFolder,
    asked: Config,
    data: PinnedData,
    base: PinnedModel,
    checkpoint: Path | None = None,
) -> Subject:
    """A model keeps the base, tokens and template that it was trained with."""
    has_adapter, whole = (
        (True, checkpoint if run.config().full else None) if checkpoint else model_files(run)
    )
    name = str(checkpoint or run.path)
    own, plan = frozen(run.config(), run.plan())
    if plan.model.fingerprint == base.fingerprint:
        plan.model = plan.model.at(base.path)
    if not own.task.is_comparable_with(asked.task):
        raise InputError(f"{run.path} was trained for {own.task.name}, not {asked.task.name}.")
    settings = {
        "model": own.model.model_copy(update=asked.model.model_dump(include={"trust_remote_code"})),
        "task": asked.task.model_copy(
            update={key: getattr(own.task, key) for key in own.task.model_options}
        ),
        "adapter": AdapterConfig() if whole else AdapterConfig(type=own.adapter.type),
        "data": asked.data.model_copy(update=own.data.model_dump(include=_HOW_IT_IS_ASKED)),
    }
    tokenizer = _tokenizer(run) if has_adapter else None
    plan.data = data.model_copy(update={"template": plan.data.template, "tokenizer": tokenizer})
    plan.init_from, plan.end_tokens, config = None, [], asked.model_copy(update=settings)
    plan.targets = None
    if not whole:
        plan.init_from = hub.pin(str(checkpoint or run.adapter), adapter=True, key=name)
        return Subject(name, config, plan, None)
    served = _as_it_lies(whole).with_head_of(plan.model)
    if not has_adapter:
        plan.model = hub.pin(str(whole), key=str(run.path)).with_head_of(served)
    return Subject(name, unquantized(config), plan, whole, served)


def _as_it_lies(folder: Path) -> PinnedModel:
    return PinnedModel(name=str(folder), revision=None, path=folder, fingerprint="")


def checkpoint_of(run: RunFolder, step: int) -> Path:
    """Its folder. Refuses a damaged one."""
    folder = checkpoint_files.folder_of(run, step)
    try:
        checkpoint_files.check_weights(folder, step)
    except ValueError as damage:
        raise InputError(f"{folder} is damaged: {damage}. Name another checkpoint.") from None
    return folder


def part_at(path: Path) -> tuple[RunFolder, Path] | None:
    """The run and the folder, if this is a checkpoint, a round or a client. Refuses damage."""
    if found := checkpoint_at(path):
        return found[0], checkpoint_of(*found)
    named = re.fullmatch(r"(.*)/rounds/(\d+)(/adapter|/clients/[^/]+)?", str(path.resolve()))
    if not (named and (run := RunFolder(Path(named[1]))).exists()):
        return None
    folder = run.rounds.folder(int(named[2])) / (named[3] or "/adapter")[1:]
    if not (folder / checksums.WEIGHTS).is_file():
        others = ", ".join(sorted(one.name for one in folder.parent.glob("[!.]*/"))[:20])
        advice = (
            f"That round's clients are {others}."
            if folder.parent.name == "clients" and others
            else (f"The run has finished {max(len(run.rounds.finished()) - 1, 0)} rounds.")
        )
        raise InputError(f"{path} holds no adapter. {advice}")
    result.require_whole_part(run, folder)
    return run, folder


def require_result(run: RunFolder) -> None:
    """During an extension, the earlier one will do."""
    if run.record("train").state == "completed" or (
        length.is_extending(run) and run.result.exists()
    ):
        return
    step = delivery.best_checkpoint(run)
    advice = f" End it with `finish`, or name {run.checkpoints}/step-{step}." * bool(step)
    raise InputError(f"{run.path} has not finished training, so there is nothing to score.{advice}")


def model_files(run: RunFolder) -> tuple[bool, Path | None]:
    """Whether it has its adapter and base, and its model as one folder. Refuses damaged ones."""
    require_result(run)
    if run.result == run.model:
        result.require_whole(run)
        return False, run.model
    # In a run that does not merge, a folder of that name may be anything.
    merged = run.merged.exists() and bool(run.config().merges or report.survey(run.merged).sizes)
    merged = merged and not _is_merge_of_earlier_result(run)
    if run.adapter.exists() or not merged:
        result.require_whole(run)
    if not merged:
        return True, None
    if problem := report.problem(run.merged):
        raise InputError(f"{problem}. Restore it, or move {run.merged} away and merge again.")
    return run.adapter.exists() and _base_is_intact(run.plan()), run.merged


def _is_merge_of_earlier_result(run: RunFolder) -> bool:
    """As it is after an extension, until the merge stage has replaced it."""
    written = manifest.read(run.merged)
    weights = written.about.get("weights") if written else None
    return weights in length.earlier_weights(run) and result_fingerprint(run) not in (weights, None)


def _tokenizer(run: RunFolder) -> Path | None:
    """A run that started from an adapter took its tokens and template, and has saved them."""
    if not (first := run.plan().data.tokenizer):
        return None
    return next(filter(Path.exists, (run.adapter, run.merged)), first)


def _base_is_intact(plan: Plan) -> bool:
    try:
        return not hub.has_changed(plan.model, key="model.name")
    except InputError:
        return False
