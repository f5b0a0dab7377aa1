"""Acting on the decision: a round is the trials that train to one rung, or to their end."""

import math

from launcher.errors import RunError
from launcher.runs import locks, pausing
from launcher.runs.folder import RunFolder
from launcher.runs.records import Stage, Submission
from launcher.runs.sweep import SweepFolder, SweepRecord
from launcher.stages import claim, requests, table
from launcher.sweeps import scores
from launcher.sweeps.decision import decide

_TRAINING = ("prepare", "train")
"""A trial that mines does so as a part of `train`, which needs it."""


def next_round(sweep: SweepFolder) -> list[RunFolder]:
    """The trials that must train now, each told where to pause. If none must, `best` is linked."""
    decision = decide(sweep)
    sweep.link_best(decision.winner)
    if decision.failed:
        raise RunError(scores.why_all_failed(sweep))
    for due in decision.due:
        run, reason = sweep.trial(due.name), f"for rung {decision.rung + 1} of its sweep"
        if pausing.requested(run).step != due.step:
            pausing.pause_at(run, due.step, reason)
    return [sweep.trial(due.name) for due in decision.due]


def is_done(sweep: SweepFolder) -> bool:
    """Whether it is decided, and its winner has no stage left."""
    decision = decide(sweep)
    winner = decision.winner and sweep.trial(decision.winner)
    return not (decision.due or (winner and stages_left(winner, won=True)))


def sizes(record: SweepRecord) -> list[int]:
    """How many trials train in each round of a fresh sweep, unless a whole round fails.

    The last round trains to the end. It comes early if only one setting is left.
    """
    settings = len({trial.setting for trial in record.trials})
    seeds, found = math.ceil(len(record.trials) / settings), [len(record.trials)]
    for _ in record.rungs:
        if settings > 1:
            settings = math.ceil(settings / record.factor)
            found.append(settings * seeds)
    return found


def rounds_left(sweep: SweepFolder, record: SweepRecord) -> list[int]:
    """The same for the rounds that this sweep has left."""
    decision = decide(sweep, record)
    later = sizes(record)[decision.rung + 1 :]
    return [len(decision.due), *later] if decision.due else []


def stages_left(run: RunFolder, won: bool) -> list[Stage]:
    """Only the winner has stages after training."""
    config = run.config()
    wanted = (stage for stage in requests.stages(config, run.plan()) if won or stage in _TRAINING)
    return [stage for stage in wanted if not table.spec(stage).is_done(run, config)]


def never_given(winner: RunFolder) -> list[Stage]:
    """Its later stages that no job or process has been made responsible for."""
    config, plan, listed = winner.config(), winner.plan(), winner.submission().stages
    later = (one for one in table.STAGES if one.name not in (*_TRAINING, "mine", *listed))
    wanted = (one.name for one in later if one.wanted(config, plan))
    return [stage for stage in wanted if not table.completed(winner, stage)]


def ready(run: RunFolder, left: list[Stage]) -> Submission:
    """Make these stages pending. The caller adds their jobs to the submission, and writes it."""
    with locks.submitting(run):
        for stage in left:
            record, log = run.record(stage), run.stage_log(stage)
            record.state, record.fault = "pending", None
            record.earlier_attempts = len(record.attempts)
            record.log_offset = log.stat().st_size if log.exists() else 0
            run.write(stage, record)
    later = set(left) - set(_TRAINING)
    stages = [s for s in requests.stages(run.config(), run.plan()) if later or s in _TRAINING]
    return claim.submission_of(stages, left)
