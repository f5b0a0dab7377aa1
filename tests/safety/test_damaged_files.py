"""One damaged file gives a repair or a clear error: never a traceback or a false success."""

import json
import random

import pytest

from launcher import manifest
from tests import damage

pytestmark = pytest.mark.ranks


def outputs(folder):
    """The files that are handed on. The card, the report and the manifest may differ by run."""
    own = ("README.md", "merge_report.json", manifest.NAME)
    return {name: data for name, data in damage.contents(folder).items() if name not in own}


def finished(desk):
    desk.succeed("submit run.yaml", "report run")
    desk.keep()
    return {name: outputs(desk.folder / "run" / name) for name in ("adapter", "merged")}


def unfinish(desk):
    """As if the job had been killed just after its first checkpoint."""
    run = desk.folder / "run"
    for name in ("adapter", "merged", "checkpoints/step-3"):
        (run / name).rename(desk.folder / f"taken-{name[:5]}")
    for stage in ("train", "merge", "evaluate"):
        path = run / "state" / f"{stage}.json"
        state = "running" if stage == "train" else "pending"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"state": state}))
    desk.keep()


def assert_repaired_or_refused(desk, right, name, harm):
    desk.put_back()
    harm(desk.folder / name)
    case = f"{name} ({harm.__name__})"
    for command in ("status run", "status .", "logs run", "cancel run"):
        assert (done := desk.give(command)).code == 0, f"{case}: {done}"
    desk.give("report run")
    if (done := desk.give("merge run --output whole")).code == 0:
        weights = (desk.folder / "whole" / "model.safetensors").read_bytes()
        assert weights == right["merged"]["model.safetensors"], f"{case}: {done}"
    done = desk.give("submit run.yaml")
    if done.code:
        assert name.rpartition("/")[2] in done.err + done.out, f"{case} is not named: {done}"
        done = desk.give("submit run.yaml --restart")
        assert done.code == 0, f"{case}: {done}"
    if done.code == 0:
        for output, files in right.items():
            found = outputs(desk.folder / "run" / output)
            wrong = [one for one in files.keys() | found.keys() if files.get(one) != found.get(one)]
            assert not wrong, f"{case}: {output} differs in {wrong}, yet {done}"


def files(desk):
    found = (path for top in ("run", "cache") for path in sorted((desk.folder / top).rglob("*")))
    return [str(path.relative_to(desk.folder)) for path in found if path.is_file()]


def test_a_damaged_file_of_each_kind_is_repaired_or_refused(desk):
    right, draw = finished(desk), random.Random(0)
    for name in (
        *("config.yaml", "metrics.jsonl", "state/submission.json", "state/train.json"),
        *("adapter/adapter_model.safetensors", "merged/config.json"),
    ):
        assert_repaired_or_refused(desk, right, f"run/{name}", draw.choice(damage.KINDS))


@pytest.mark.slow
@pytest.mark.parametrize("harm", damage.KINDS)
@pytest.mark.parametrize("stopped", [False, True], ids=["finished", "stopped"])
def test_each_damaged_file_is_repaired_or_refused(desk, stopped, harm):
    right = finished(desk)
    if stopped:
        unfinish(desk)
    names, faults = files(desk), []
    assert len(names) > 25
    for name in names:
        try:
            assert_repaired_or_refused(desk, right, name, harm)
        except AssertionError as fault:
            faults.append(f"{name}: {str(fault)[:1200]}")
    assert not faults, "\n\n".join(faults)
