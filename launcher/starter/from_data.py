"""A first config for a source of rows and a model."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

from launcher import install
from launcher.artifacts import hub, kinds, sentence
from launcher.artifacts.files import read_settings
from launcher.artifacts.pinned import PinnedModel
from launcher.config import tree
from launcher.config.fields import Location
from launcher.config.locations import locate
from launcher.config.schema import Config
from launcher.data.cells import UnknownColumns
from launcher.data.listing import some
from launcher.errors import InputError
from launcher.runs.plan import PinnedData
from launcher.starter import survey
from launcher.starter.draft import Draft, Line, path_from
from launcher.starter.survey import Lengths, RowSurvey
from launcher.tasks.grpo_spec import GrpoSpec

_TASKS = {
    "sft": "supervised fine-tuning",
    "dpo": "the rows have a chosen and a rejected answer",
    "classification": "the rows have a text and a label",
    "reward": "the model scores a chosen answer above a rejected one",
    "grpo": "the model learns from the rewards of its own answers",
    "embedding": "or reranker, to score each query together with a passage",
    "reranker": "the model scores each query together with a passage",
}
_SOURCE_KEYS = ("path", "subset", "split", "revision")
_MOST_OBJECTIONS = 8
_FEWEST_TO_SPLIT = 10
_LENGTH_STEP = 256
_LONGEST_PIECE = 4096
_USUAL_PASSAGE = 512


def draft(given: str, model_name: str, file: Path, task: str | None = None) -> Draft:
    """`file` is where it will be written. Paths are given from the working directory."""
    folder = file.parent.resolve()
    options = _source(given)
    source, source_as_written = _located("DATA", options.pop("path"), folder)
    other_split = {key: value for key, value in options.items() if key != "split"}
    model_name, model_as_written = _located("--model", model_name, folder)
    output = _free_output(folder, source if file.stem == "run" else file.stem)

    def configured(task: str, **data: Any) -> Config:
        sections = {"model": {"name": model_name}, "task": {"type": task}}
        data["train"] = _with_options(source, options)
        return Config.model_validate({"output": folder / output, "data": data, **sections})

    data = survey.pinned(configured("sft"))
    model, unknown = _model(model_name)
    task = task or survey.task_of(data, _retriever(model) if model else None)
    settings: dict[str, Any] = {"eval": _with_options(source, other_split)}
    data = survey.with_held_out(configured(task, **settings)) or data
    held_out = [file.path for file in data.files if file.side == "eval"]
    settings = settings if held_out else {}
    of_columns: dict[str, Line] = {}
    for _ in range(_MOST_OBJECTIONS):  # Taking the advice of one shows what lies behind it.
        config = configured(task, **settings)
        data = survey.read_as(config, data)
        found = survey.of(config, data)
        if not found.objection:
            break
        line = _column_line(found.objection, settings)
        of_columns[line.key] = line
        key = line.key.removeprefix("data.")
        if not line.value or settings.get(key) == line.value or _has_blank(line.value):
            break
        settings[key] = line.value
    if not (found.rows or found.objection):
        raise InputError(*found.problems[:5] or [f"{source}: has no rows."])

    lengths, unknown = _lengths(config, model, data, found, unknown)
    positions = kinds.positions(read_settings(model.path)) if model else None
    rows = f"{'' if found.whole else 'at least '}{len(found.hashes):,} rows"
    rows = rows.removesuffix("s" * (len(found.hashes) == 1))
    refused = found.problems and (
        f"`check` refuses {len(found.problems):,} of the rows that were read. The first is "
        + found.problems[0]
    )
    train = _with_options(source_as_written, options)
    lines = [
        Line("output", output),
        Line("model.name", model_as_written, todo=unknown),
        Line("task.type", task, "plain text is trained whole" if found.texts else _TASKS[task]),
        *_reward_lines(config, found),
        Line("data.train", train, rows if found.rows else "", todo=refused or ""),
        *of_columns.values(),
    ]
    if held_out:
        own = _with_options(source_as_written, other_split)
        lines.append(Line("data.eval", own, some(path.name for path in held_out)))
    else:
        lines += _split(found)
    lines += _length_lines(config, found, lengths, positions, is_guess=bool(unknown))
    if lengths.lacks_template:
        said = "the model has no chat template, so the default is alpaca"
        lines.append(Line("data.template", "chatml", said, off=True))
    lines += [
        Line("train.epochs", 1),
        Line("train.batch_size", config.train.batch_size, "of a step, over all GPUs together"),
        Line("train.learning_rate", config.train.learning_rate),
        Line("merge", True, "also write the base with the adapter merged in", off=True),
    ]
    notes = [f'The column "{name}" is not used. {said}' for name, said in found.warnings.items()]
    heading = "Written by `launcher init`. `launcher check` shows the plan, and `submit` trains."
    return Draft(heading, lines, notes=[*data.warnings, *notes])


def _reward_lines(config: Config, found: RowSurvey) -> list[Line]:
    if not isinstance(config.task, GrpoSpec):
        return []
    own = "Name your own reward functions, as file.py:name."
    match = "An answer must equal the row's own. To compare a part of it, set the pattern below."
    return [
        Line("task.rewards", config.task.rewards, todo=match if found.answered else own),
        Line("task.answer_pattern", r"(-?\d+)", "compares the last number", off=True),
        Line("task.max_new_tokens", config.task.max_new_tokens, "of an answer"),
    ]


def _source(text: str) -> dict[str, str]:
    """A path or name, or a mapping as in a config."""
    if not text.startswith("{") or os.path.lexists(text):
        return {"path": text}
    problems: list[str] = []
    found = tree.parse(text, "DATA", problems).value
    nodes = found if isinstance(found, dict) else {}
    source = {key: node.value for key, node in nodes.items() if isinstance(node.value, str)}
    if problems or "path" not in source or nodes.keys() - (source.keys() & _SOURCE_KEYS):
        raise InputError(
            *problems
            or [f"DATA: a mapping has a path, and may have {', '.join(_SOURCE_KEYS[1:])}."]
        )
    return source


def _with_options(path: str, options: dict[str, str]) -> str | dict[str, str]:
    return {"path": path, **options} if options else path


def _located(argument: str, text: str, folder: Path) -> tuple[str, str]:
    """Absolute, and as the config must name it. A name on the hub is both."""
    try:
        found = locate(text, Location.PATH_OR_NAME, Path.cwd())
        if not Path(found).is_absolute():
            if os.path.lexists(folder / found):
                raise ValueError(
                    f"is not here, but the config would take it for {folder / found}. "
                    "To use that, give its path."
                )
            return found, found
        if "$" in text and not os.path.lexists(text):  # Its variables stay in the config.
            return found, text if text.startswith(("$", "/", "~")) else path_from(folder, text)
        written = path_from(folder, text)
        if "$" in written and locate(written, Location.PATH, folder) != str(
            Path(os.path.normpath(folder / written))
        ):
            raise ValueError("a config would take a part of this path for a variable. Rename it.")
        return locate(written, Location.PATH, folder), written
    except ValueError as error:
        raise InputError(f"{argument}: {text}: {error}") from None


def _free_output(folder: Path, name: str) -> str:
    path = Path(name)
    stem = path.parent.name if "*" in path.name else path.name.partition(".")[0]
    stem = re.sub(r"[^\w-]+", "-", stem).strip("-")[:40] or "first"
    names = (f"runs/{stem}" + f"-{number}" * (number > 1) for number in range(1, 2**31))
    return next(name for name in names if not os.path.lexists(folder / name))


def _model(name: str) -> tuple[PinnedModel | None, str]:
    """Its small files, or why they cannot be had. A folder that is no model is a mistake."""
    try:
        return hub.pin(name, weights=False, modules=True, key="--model"), ""
    except InputError as error:
        if Path(name).is_absolute():
            raise
        cause = error.problems[0].removeprefix("--model: ")
        return None, f"the task follows from the rows alone, and max_length is a guess: {cause}"


def _retriever(model: PinnedModel) -> str | None:
    settings = read_settings(model.path)
    if (
        kinds.saved_as(settings, "ForSequenceClassification")
        or (model.path / "reranker_config.json").is_file()
        # A language model that was tuned to rerank differs from any other only by its name.
        or "rerank" in Path(model.name).name.lower()
    ):
        return "reranker"
    can_ask = not install.missing(("transformers",))
    is_encoder = kinds.is_encoder(settings) if can_ask else kinds.saved_as(settings, "ForMaskedLM")
    return "embedding" if is_encoder or (model.path / sentence.MODULES).is_file() else None


def _column_line(objection: UnknownColumns, settings: dict[str, Any]) -> Line:
    """Putting a column to use loses nothing, so that is done. Leaving one out is for the user."""
    cause = " ".join(str(objection).split())
    cause = re.split(r" (?:Say which is which|To (?:use|train without|generate))", cause)[0]
    named = objection.columns
    if named and _has_blank(named):
        return Line("data.columns", named, todo=f"{cause} Name your columns below.", off=True)
    if named and named.items() > settings.get("columns", {}).items():
        return Line("data.columns", named, todo=f"{cause} This setting is a guess.")
    if objection.ignore:
        advice = "To ignore the column and train on every row as it is, uncomment this line."
        return Line("data.ignore_columns", objection.ignore, todo=f"{cause} {advice}", off=True)
    if "columns" in settings:
        return Line("data.columns", settings["columns"], todo=cause)
    return Line("data.columns", {}, todo=cause, off=True)


def _has_blank(value: Any) -> bool:
    return isinstance(value, dict) and "NAME" in value.values()


def _split(found: RowSurvey) -> list[Line]:
    """A tenth of few rows and a twentieth of many, but no more than an evaluation needs."""
    count = len(found.hashes)
    size = min(max(min(count // 10, 50), count // 20), 1000)
    lines = [Line("data.eval_size", size, "rows that are held out to evaluate on")]
    if count >= _FEWEST_TO_SPLIT:
        own, prompts = map(Counter, zip(*found.hashes, strict=True))
        if _held_out(prompts, size) <= 2 * size + count // 10:
            return lines
        if _held_out(own, size) <= count // 2:
            return [*lines, Line("data.split_by", "row", "many rows share their prompt")]
    why = "too few different rows to hold any out" if found.rows else ""
    return [Line("data.eval_size", 0.05, why, off=bool(why))]


def _held_out(hashes: Counter[int], size: int) -> int:
    """Rows with the same hash stay together, so they may be more than asked for."""
    last = sorted(hashes.elements())[size - 1]
    return sum(count for one, count in hashes.items() if one <= last)


def _lengths(
    config: Config, model: PinnedModel | None, data: PinnedData, found: RowSurvey, unknown: str
) -> tuple[Lengths, str]:
    """And why they are a guess, if they are."""
    if model and install.missing(("transformers",)):
        unknown = "max_length is a guess, since transformers is not installed here."
    elif model:
        try:
            return survey.measured(config, model, data, found), ""
        except InputError as error:
            unknown = f"max_length is a guess: {error.problems[0]}"
    return survey.guessed(found), unknown


def _length_lines(
    config: Config, found: RowSurvey, lengths: Lengths, positions: int | None, is_guess: bool
) -> list[Line]:
    if not found.rows:
        return []
    # Rows that were not read may be longer. Of those that were, only the largest were tokenized.
    room = 1.1 if found.whole and not is_guess else 2
    _, answer = config.task.sampled
    wanted = ((int(lengths.longest * room) + answer) // _LENGTH_STEP + 1) * _LENGTH_STEP
    among = "" if found.whole else " of a sample"
    longest = f"the longest row{among} has {lengths.longest:,} tokens"
    if is_guess:
        longest = f"a guess from the rows' characters: {longest.replace(' has ', ' has about ')}"
    over = f"{lengths.too_long:,} or more rows are longer than the model takes."
    if config.task.truncates:
        limit = min(max(wanted, _USUAL_PASSAGE), positions or 2**31)
        cut = f"{over} They are cut, as they will be in use, and `check` counts them."
        return [
            Line("data.max_length", limit, longest.replace(" row", " text", 1)),
            Line("data.long_rows", "truncate", "as in use", todo=cut * bool(lengths.too_long)),
        ]
    if found.texts == found.rows:
        limit = min(wanted, _LONGEST_PIECE, positions or wanted)
        policy = Line("data.long_rows", "split", "a longer text is trained in pieces")
        return [Line("data.max_length", limit, longest), policy]
    if lengths.too_long:
        many = lengths.all_too_long or 10 * lengths.too_long > found.rows
        fate = "cut" if many else "left out"
        todo = f"{over} They are {fate}, and `check` counts them. Or take a longer model."
        policy = Line("data.long_rows", "truncate" if many else "drop", todo=todo)
    elif found.whole:
        policy = Line("data.long_rows", "refuse", "a longer row is an error, and is never cut")
    else:
        policy = Line("data.long_rows", "drop", "a longer row is left out and counted, never cut")
    return [Line("data.max_length", min(wanted, positions or wanted), longest), policy]
