"""Finds a classifier's labels in its rows, and names those that it could never predict."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.artifacts import kinds
from launcher.artifacts.files import read_settings
from launcher.artifacts.heads import ClassifierHead, Problem
from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data import rows
from launcher.data.cells import BadRow, shown
from launcher.data.labels import MOST_LABELS, Census, LabelledText, LabelTargets, key_of
from launcher.errors import InputError, did_you_mean
from launcher.runs.plan import PinnedData, PinnedFile

_VALUE = "value"


def head_for(
    config: Config,
    model: PinnedModel,
    data: PinnedData,
    init_from: PinnedModel | None,
    problem: Problem | None,
    given: Sequence[str],
) -> ClassifierHead:
    """`problem` and `given` are the config's. This reads every row."""
    census = Census(label for *_, label in _labels(config, data, "train"))
    problem = problem or ("single_label" if given and census.problem == "regression" else None)
    problem = problem or census.problem
    names = [*given] or ([_VALUE] if problem == "regression" else census.names)
    if init_from:
        names = _continued(init_from, problem, names, is_given=bool(given))
    elif not given and _covers(own := _own_labels(model.path), problem, names):
        names = own  # Its head has been trained for those.
    if len(names) > MOST_LABELS:
        raise InputError(
            f"data.train: has more than {MOST_LABELS:,} different labels. If they are amounts, set "
            "task.problem: regression. If that is the wrong column, set data.columns.label."
        )
    if len(names) < 1 + (problem == "single_label"):
        raise InputError(f"data.train: its only labels are {shown(names)}, which teaches nothing.")
    marks = census.marks if problem == "multi_label" else None
    if marks and marks != len(names):
        raise InputError(f"data.train: its rows mark {marks} labels, but there are {len(names)}.")
    pad = kinds.pad_token(model)
    head = ClassifierHead(problem=problem, labels=names, pad_token_id=pad, from_marks=bool(marks))
    _require_known(config, data, LabelTargets(head), names, is_given=bool(given))
    return head


def _labels(
    config: Config, data: PinnedData, side: str
) -> Iterator[tuple[PinnedFile, int, str | list[str]]]:
    for file in (one for one in data.files if one.side == side):
        for row, record in rows.good(config, file):
            assert isinstance(row, LabelledText)
            yield file, record.line, row.label


def _own_labels(folder: Path) -> list[str]:
    settings = read_settings(folder)
    has_head = kinds.saved_as(settings, "ForSequenceClassification")
    named = (settings.get("id2label") or {}) if has_head else {}
    return [str(named[place]) for place in sorted(named, key=int)]


def _covers(own: list[str], problem: Problem, names: list[str]) -> bool:
    return problem != "regression" and {*key_of(names)} <= {*key_of(own)}


def _continued(
    init_from: PinnedModel, problem: Problem, names: list[str], is_given: bool
) -> list[str]:
    if not (own := ClassifierHead.saved_in(init_from.path)):
        return names
    is_known = problem == "regression" or not any(map(LabelTargets(own).unknown, names))
    if own.problem != problem or not (own.labels == names if is_given else is_known):
        raise InputError(
            f"adapter.init_from: its head is for {own.problem} with {shown(own.labels)}, but this "
            f"run is {problem} with {shown(names)}. Merge it and give that as model.name, or in a "
            "series set retrain.warm_start: false."
        )
    return own.labels


def _require_known(
    config: Config, data: PinnedData, targets: LabelTargets, names: list[str], is_given: bool
) -> None:
    problems, said = rows.BadRows(), set[str]()
    where = "is not in task.labels" if is_given else "is in no training row"
    advice = "" if is_given else " To score it all the same, list all labels in task.labels."
    for side in ("train", "eval"):
        for file, line, label in _labels(config, data, side):
            try:
                unknown = [one for one in targets.unknown(label) if key_of(one) not in said]
            except BadRow as error:
                problems.add(file, line, error)
                continue
            for name in unknown:
                said.add(key_of(name))
                text = f"the label {shown([name])} {where}.{did_you_mean(name, names)}{advice}"
                problems.add(file, line, BadRow(text))
    problems.report()
