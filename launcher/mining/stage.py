"""Seeing the miner to its end, and tokenizing its rows. No torch is imported here."""

import signal
import sys
from functools import partial

from launcher import events
from launcher.artifacts import hub
from launcher.cluster import environment, ranks
from launcher.config.schema import Config
from launcher.data import cache_key, mined
from launcher.data.cache import Prepared
from launcher.data.mined import Mining
from launcher.data.prepare import summarize_all
from launcher.errors import InputError, RunError
from launcher.mining import needs
from launcher.runs import cache_users, stored
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.runs.records import Fault

FAULT = "mining-fault"


def is_done(run: RunFolder, config: Config, plan: Plan) -> bool:
    record = _current(run, config, plan)
    return bool(record and record.tokens and Prepared.exists(mined.tokens(run, config, plan)))


def mine(run: RunFolder) -> None:
    config, plan = run.config(), run.plan()
    if not (record := _current(run, config, plan)):
        record = _by_the_miner(run, config, plan)
    print(record.summary, flush=True)
    config, data = mined.applied(run, config, plan.data)
    data = cache_key.pin(config, plan.model, data.model_copy(update={"cache": data.cache.parent}))
    cache_users.note(data.cache, run.path)
    summary = summarize_all(config, plan.model, data, partial(print, flush=True))
    print(summary.counts(), *summary.notes, sep="\n", flush=True)
    for warning in summary.warnings:
        events.warn(warning)
    run.write(mined.RECORD, record.model_copy(update={"tokens": data.cache.name}))


def _current(run: RunFolder, config: Config, plan: Plan) -> Mining | None:
    record = mined.read(run)
    return record if record and record.fingerprint == needs.fingerprint(config, plan) else None


def _by_the_miner(run: RunFolder, config: Config, plan: Plan) -> Mining:
    """It is a process of its own, because training may follow in this one, on the same GPU."""
    for key, model in plan.other_models.items():
        if hub.has_changed(model, key=key):
            raise InputError(f"{key}: {model.path} has changed since the run was submitted.")
    stored.remove(run.record_file(FAULT))
    sys.stdout.flush()
    command = [sys.executable, "-um", "launcher.mining.miner", str(run.path)]
    variables = environment.for_ranks(on_cpus=not (plan.topology and plan.topology.gpus))
    process = ranks.start(command, run.stage_log("mine"), variables, signal.SIGKILL)
    try:
        code = process.wait()
    finally:
        process.kill()
    if fault := run.read(FAULT, Fault):
        raise (InputError if fault.kind == "input" else RunError)(str(fault))
    if not (record := _current(run, config, plan)):
        raise RunError(f"The miner died ({code}), perhaps for memory. Submit again to resume.")
    return record
