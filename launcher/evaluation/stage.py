"""Comparing a run's model with its base and with the current model. No torch is imported here."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launcher import events
from launcher.cluster import environment, topology
from launcher.config.schema import Config
from launcher.config.series import Command, EvaluateConfig
from launcher.data import mined
from launcher.errors import InputError, RunError
from launcher.evaluation import command, needs, results
from launcher.evaluation.paired import difference
from launcher.evaluation.results import OF_STAGE, AnswerSample, Comparison, Evaluation, Role, Scores
from launcher.evaluation.subjects import ScoringRequest, Subject, subjects
from launcher.runs import warnings
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import POOL_SIZE, in_words
from launcher.runs.plan import PinnedData
from launcher.runs.records import Fault

SAMPLES = 8
"""How many answers are kept for the report."""


def evaluate_run(run: RunFolder, current: RunFolder | None) -> None:
    """The evaluate stage."""
    evaluation, data = evaluate(run, run.config(), current, for_gate=True)
    results.write(run, OF_STAGE, evaluation, data)
    for role, metrics in evaluation.metrics.items():
        print(f"{role}: " + ", ".join(f"{n} {in_words(n, value)}" for n, value in metrics.items()))


def evaluate(
    run: RunFolder,
    config: Config,
    current: RunFolder | None,
    for_gate: bool = False,
    part: Path | None = None,
) -> tuple[Evaluation, list[Path]]:
    """With the data's files. The gate needs the rows that `current` was promoted on too.

    With `part`, that checkpoint, round or client is the candidate.
    """
    started, settings = time.monotonic(), config.evaluate or EvaluateConfig()
    needs.require_something_to_measure(config)
    config = needs.on_one_rank(config)
    models = subjects(run, config, current, part)
    candidate, former = models["candidate"], current if for_gate else None
    with tempfile.TemporaryDirectory(prefix="launcher-evaluate-") as name:
        scratch, scores = Path(name), {role: Scores() for role in models}
        if config.holds_out:
            scores = _scored(models, former, scratch)
        own, (earlier, problem) = scores["candidate"], _on_earlier_rows(scores)
        if settings.command:
            _by_command(
                models, scores, candidate.config, candidate.plan.data, scratch, settings.command
            )
        if settings.command and former and earlier and earlier["candidate"].has_other_rows:
            rows = mined.for_scoring(former, former.config(), former.plan().data)
            if config.retrain.gate.metric not in earlier["candidate"].metrics:
                _by_command(models, earlier, *rows, scratch, settings.command)
    evaluation = Evaluation(
        **dict(_compared(scores)),
        models={role: subject.name for role, subject in models.items()},
        answered=len(own.answers),
        trained_on=own.trained_on,
        seen_by_current=own.seen_by_current,
        earlier=_compared(earlier) if earlier else None,
        earlier_still_held_out=bool(earlier) and not earlier["candidate"].has_other_rows,
        earlier_problem=problem,
        samples=_samples(scores),
        gpu_seconds=(time.monotonic() - started) * topology.planned(config).gpus,
    )
    return evaluation, [file.path for file in candidate.plan.data.inputs]


def _by_command(
    models: dict[Role, Subject],
    scores: dict[Role, Scores],
    config: Config,
    data: PinnedData,
    scratch: Path,
    given: Command,
) -> None:
    held_out = scratch / "held_out.jsonl"
    prompts = command.write_rows(held_out, config, data, scores["candidate"].rows)
    for role, own in scores.items():
        command.measure(given, role, models[role], held_out, prompts, own)


def _on_earlier_rows(scores: dict[Role, Scores]) -> tuple[dict[Role, Scores], str | None]:
    """The scores of both rivals or of neither, and what went wrong."""
    rivals = {role: own for role, own in scores.items() if role != "base"}
    earlier: dict[Role, Scores] = {r: own.earlier for r, own in rivals.items() if own.earlier}
    problem = next(filter(None, (own.earlier_problem for own in rivals.values())), None)
    if problem or len(earlier) < 2:
        return {}, problem
    try:
        make_comparable(earlier)
    except InputError as error:
        return {}, str(error)
    return earlier, None


def _compared(scores: dict[Role, Scores]) -> Comparison:
    own, rival = scores["candidate"], scores.get("current") or scores["base"]
    shared = [name for name in own.by_prompt if name in rival.by_prompt and name != POOL_SIZE]
    found = {name: difference(own.by_prompt[name], rival.by_prompt[name]) for name in shared}
    return Comparison(
        metrics={role: theirs.metrics for role, theirs in scores.items()},
        higher_is_better=own.higher_is_better,
        rows=len(own.rows),
        prompts=len(own.by_prompt.get("loss", ())) or None,
        differences={name: one for name, one in found.items() if one},
    )


def _scored(
    models: dict[Role, Subject], former: RunFolder | None, scratch: Path
) -> dict[Role, Scores]:
    folders = {role: RunFolder(scratch / role) for role in models}
    config, known = models["candidate"].config, None
    if former and not config.data.train_on_eval:
        from launcher.evaluation import seen

        seen.hashes(former, config).tofile(known := scratch / "seen.bin")
    for role, subject in models.items():
        folders[role].store(subject.config, subject.plan)
        # The base is no rival there, but DPO's reference.
        is_needed = role != "base" or subject.config.task.has_reference_model
        earlier = subject.rows_of(former) if former and is_needed else None
        folders[role].write(
            "request", ScoringRequest(served=subject.served, earlier=earlier, seen=known)
        )
    sys.stdout.flush()
    done = subprocess.run(
        [sys.executable, "-um", "launcher.evaluation.scoring", *(f.path for f in folders.values())],
        env=environment.for_ranks(),
        stdin=subprocess.DEVNULL,
        stdout=sys.stdout,
        stderr=sys.stdout,
    )
    scores = {}
    for role, folder in folders.items():
        for warning in warnings.of_stages(folder):
            events.warn(warning)
        if fault := folder.read("fault", Fault):
            kind = InputError if fault.kind == "input" else RunError
            raise kind(f"the {role} model cannot be scored: {fault}")
        if not (found := folder.read("scores", Scores)):
            raise RunError(f"the process that scores the {role} model died ({done.returncode}).")
        scores[role] = found
    make_comparable(scores)
    return scores


def make_comparable(scores: dict[Role, Scores]) -> None:
    """Another tokenizer cuts the same text into more or fewer tokens. The summed loss compares."""
    own = scores["candidate"]
    for role, theirs in scores.items():
        if theirs.rows != own.rows or (theirs.count != own.count and (theirs.cut or own.cut)):
            raise InputError(
                f"data.max_length: it cuts the held-out rows differently for the {role} model and "
                "the candidate, so their losses do not compare. Raise it."
            )
        theirs.metrics["loss"] *= theirs.count / own.count


def _samples(scores: dict[Role, Scores]) -> list[AnswerSample]:
    given = {role: {one.row: one.given for one in own.answers} for role, own in scores.items()}
    answers = scores["candidate"].answers
    return [
        AnswerSample(
            prompt=one.prompt,
            expected=one.expected,
            answers={role: theirs[one.row] for role, theirs in given.items() if one.row in theirs},
        )
        for one in answers[:: max(1, len(answers) // SAMPLES)][:SAMPLES]
    ]
