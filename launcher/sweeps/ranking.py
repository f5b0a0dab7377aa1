"""By which metric a sweep's trials are ranked, and whether it means the same in all of them."""

from collections.abc import Mapping
from functools import cache, partial
from itertools import combinations
from pathlib import Path

import xxhash

from launcher.checks.report import CheckReport
from launcher.cluster import prefix
from launcher.config.federated import directions
from launcher.config.schema import Config
from launcher.data.cache import Prepared
from launcher.errors import InputError, did_you_mean
from launcher.experiments.comparable import pool
from launcher.runs.sweep import SweepRecord
from launcher.sweeps.loading import LoadedSweep

NONE = "none"
_OF_TRAINING_ROWS = {"train", "shuffle", "cache", "train_on_eval"}


def refuse_settings(sweep: LoadedSweep) -> None:
    """What shows without the data."""
    settings, place = sweep.swept.settings, sweep.swept.place
    configs = [trial.loaded.config for trial in sweep.trials]
    halving = f"{place('sweep.halving')}: sweep.halving:"
    if settings.halving and any(config.federated for config in configs):
        raise InputError(f"{halving} a federated run cannot pause at a step. Leave this out.")
    if settings.metric == NONE:
        if settings.halving:
            raise InputError(f"{halving} needs a metric to rank by, but sweep.metric is none.")
    elif not all(one.holds_out or one.federated for one in configs):
        raise InputError(
            f"{place('sweep')}: sweep: ranks its trials on held-out rows, and there are none. Add "
            "data.eval_size: 0.05 or data.eval, or set sweep.metric: none to pick no winner."
        )


def choose(sweep: LoadedSweep, reports: list[CheckReport], record: SweepRecord) -> None:
    """Note in the record how its trials are ranked."""
    asked, place = sweep.swept.settings.metric, sweep.swept.place
    if asked == NONE:
        record.metric = None
        return
    record.metric = (asked or "loss").removeprefix("eval_")
    if record.metric != "loss":
        record.higher_is_better = _direction(sweep, record.metric)
    if not (found := _difference(sweep, reports, record.metric)):
        return
    key, cause = found
    problem = f"{sweep.trials[0].loaded.place(key)}: {key}: {cause}"
    if asked:
        record.warnings.append(f"{problem}, so the ranking by {record.metric} may mislead.")
        return
    problem += ", so their losses cannot be compared"
    advice = "To rank them all the same, name a metric, as in sweep.metric: loss."
    if key in ("data.train", "data.max_rows") and sweep.trials[0].loaded.config.data.eval_size:
        advice = "Give them the same held-out rows with data.eval, in place of data.eval_size."
    if record.rungs:
        where = place("sweep.halving")
        raise InputError(f"{problem}, as sweep.halving ({where}) needs. {advice}")
    record.metric, record.unranked = None, f"{problem}, and no winner is picked. {advice}"
    record.warnings.append(record.unranked)


def _direction(sweep: LoadedSweep, metric: str) -> bool:
    every = (trial.loaded.config for trial in sweep.trials)
    configs = {repr((one.task, one.federated)): one for one in every}
    for config in configs.values():
        work = partial(_metrics, config)
        is_custom = config.task.is_custom
        known = prefix.call(config.slurm, work, "reading the task", {}) if is_custom else work()
        if metric not in known:
            names = ["loss", *known, NONE]
            raise InputError(
                f"{sweep.swept.place('sweep.metric')}: sweep.metric: the task {config.task.name} "
                f'has no metric "{metric}".{did_you_mean(metric, names)} The choices are '
                f"{', '.join(names)}."
            )
    return known[metric]


def _metrics(config: Config) -> Mapping[str, bool]:
    own = dict(config.task.measured(config))
    by_client = config.federated and config.federated.local_eval_size
    return own | directions({"loss": False} | own) if by_client else own


def _difference(
    sweep: LoadedSweep, reports: list[CheckReport], metric: str
) -> tuple[str, str] | None:
    """A swept key that changes what the metric measures, and how."""
    configs, digest = [trial.loaded.config for trial in sweep.trials], cache(_held_out_digest)
    pairs = list(zip(configs, reports, strict=True))
    exact = all(report.data.exact and report.data.eval_examples for report in reports)
    aspects: dict[str, list[object]] = {}
    if metric == "loss":
        aspects["gives the trials different loss functions"] = [_loss(*one) for one in pairs]
    aspects["gives the trials different held-out tokens"] = [
        digest(report.plan.data.cache) if exact else _held_out_settings(config, report)
        for config, report in pairs
    ]
    aspects["has the trials search different passages"] = [pool(c, r.plan) for c, r in pairs]
    for cause, values in aspects.items():
        if any(value != values[0] for value in values):
            return _to_blame(sweep, values), cause
    return None


def _loss(config: Config, report: CheckReport) -> object:
    task, plan = config.task, report.plan
    reference = [
        config.model.quantize,
        *(m and m.fingerprint for m in (plan.model, plan.init_from)),
    ]
    return task.type, task.loss_options, task.has_reference_model and reference


def _held_out_digest(folder: Path) -> str:
    digest, examples = xxhash.xxh3_128(), Prepared(folder).eval
    assert examples
    digest.update(examples.lengths.tobytes())
    for number in range(len(examples)):
        digest.update(examples.written_cells(number))
        for part in examples[number]:
            digest.update(part.tobytes())
    return digest.hexdigest()


def _held_out_settings(config: Config, report: CheckReport) -> object:
    """For data that is not tokenized yet: all that could make its held-out tokens differ."""
    if not config.data.eval:
        return report.plan.data.cache.name
    files = [one.fingerprint for one in report.plan.data.files if one.side == "eval"]
    model = report.plan.model.fingerprint, report.plan.data.tokenizer, config.model.new_tokens
    return files, model, config.data.model_dump(exclude=_OF_TRAINING_ROWS)


def _to_blame(sweep: LoadedSweep, values: list[object]) -> str:
    """From the two most alike trials that differ in this."""
    points = [{k: node.plain() for k, node in one.point.values.items()} for one in sweep.trials]
    differing = (
        [key for key in sweep.keys if points[a].get(key) != points[b].get(key)]
        for a, b in combinations(range(len(points)), 2)
        if values[a] != values[b]
    )
    keys = min(differing, key=len)
    return next((key for key in keys if not key.startswith(("train.", "engine."))), keys[0])
