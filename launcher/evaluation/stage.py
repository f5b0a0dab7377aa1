"""Comparing a run's model with its base and with the current model. No torch is imported here."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launcher.cluster import environment, layout
from launcher.config.schema import Config
from launcher.config.series import Evaluate
from launcher.errors import InputError, RunError
from launcher.evaluation import command, needs
from launcher.evaluation.results import OF_STAGE, Evaluation, Role, Sample, Scores
from launcher.evaluation.subjects import Subject, subjects
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault

SAMPLES = 8
"""How many answers are kept for the report."""


def evaluate_run(run: RunFolder, current: RunFolder | None) -> None:
    """The evaluate stage."""
    evaluation = evaluate(run, run.config(), current)
    run.write(OF_STAGE, evaluation)
    for role, metrics in evaluation.metrics.items():
        print(f"{role}: " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()))


def evaluate(run: RunFolder, config: Config, current: RunFolder | None) -> Evaluation:
    started, settings = time.monotonic(), config.evaluate or Evaluate()
    needs.require_something_to_measure(config)
    config = needs.on_one_rank(config)
    models = subjects(run, config, current)
    with tempfile.TemporaryDirectory(prefix="launcher-evaluate-") as name:
        scratch, scores = Path(name), {role: Scores() for role in models}
        if needs.has_held_out_rows(config):
            scores = _scored(models, scratch)
        own = scores["candidate"]
        if settings.command:
            held_out = scratch / "held_out.jsonl"
            command.write_rows(held_out, models["candidate"], own.rows)
            for role, subject in models.items():
                scores[role].metrics |= command.measure(settings.command, role, subject, held_out)
    return Evaluation(
        models={role: subject.name for role, subject in models.items()},
        metrics={role: theirs.metrics for role, theirs in scores.items()},
        rows=len(own.rows),
        answered=len(own.answers),
        samples=_samples(scores),
        gpu_seconds=(time.monotonic() - started) * layout.planned(config).gpus,
    )


def _scored(models: dict[Role, Subject], scratch: Path) -> dict[Role, Scores]:
    folders = {role: RunFolder(scratch / role) for role in models}
    for role, folder in folders.items():
        folder.store(models[role].config, models[role].plan)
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


def _samples(scores: dict[Role, Scores]) -> list[Sample]:
    given = {role: {one.row: one.given for one in own.answers} for role, own in scores.items()}
    answers = scores["candidate"].answers
    return [
        Sample(
            prompt=one.prompt,
            expected=one.expected,
            answers={role: theirs[one.row] for role, theirs in given.items() if one.row in theirs},
        )
        for one in answers[:: max(1, len(answers) // SAMPLES)][:SAMPLES]
    ]
