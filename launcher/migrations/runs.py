"""Run folders whose records have no spare copy, and whose only config is config.yaml."""

import shlex
from pathlib import Path
from typing import Any

import yaml

from launcher import secrets

STAGES = ("prepare", "train", "merge", "evaluate", "promote")
"""All that there were before a submission listed them."""


def config(path: Path) -> dict[str, Any] | None:
    try:
        stored = yaml.safe_load(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, yaml.YAMLError):
        return None
    # Defaults would fill in for the rest of a file that is cut short. `trackers` came last.
    if not (isinstance(stored, dict) and "trackers" in stored):
        return None
    # It may hold what now counts as a secret, which must not be copied on.
    for section in (stored, stored.get("merge")):
        if isinstance(section, dict) and (env := (section.get("slurm") or {}).get("env")):
            env |= secrets.public({k: v if v is None else str(v) for k, v in env.items()})
    return stored


def completed(settings: dict[str, Any]) -> dict[str, Any]:
    """A stored config with the keys that came later, set to what was done without them."""
    added = {
        "data": {"split_by": "row", "train_on_eval": True},
        "federated": {"leave_out_non_finite": True},
    }
    stored = (name for name in added if isinstance(settings.get(name), dict))
    return settings | {name: added[name] | settings[name] for name in stored}


def origin(output: Path, state: Path) -> dict[str, Any]:
    """For a submission that has only the ids of its jobs. Its cluster stays unknown."""
    records = (state / name for name in ("submission.json", "plan.json"))
    written = next((path for path in records if path.exists()), state).stat()
    return {"folder": output, "uid": written.st_uid, "time": written.st_mtime}


def submission(records: dict[str, dict[str, Any]], logs: Path) -> dict[str, Any]:
    """For one that is lost: from the batch scripts and the attempts, which name the jobs too."""
    scripts = {path.name.partition("_")[0]: path for path in logs.glob("submitit/*_submission.sh")}
    jobs: dict[str, str] = {}
    for job in sorted(filter(str.isdigit, scripts), key=int):
        lines = scripts[job].read_text(errors="replace").splitlines()
        for stage in records:
            if f"#SBATCH --output={shlex.quote(str(logs / stage) + '.log')}" in lines:
                jobs[stage] = job
    train, borrowed = records["train"], None
    for attempt in train["attempts"][train["earlier_attempts"] :][-1:]:
        if attempt["job"] is None:
            jobs = {}
        elif attempt["job"] not in scripts:
            borrowed = attempt["job"]
            jobs = dict.fromkeys(records, borrowed)
    return {"stages": list(records), "jobs": jobs, "borrowed": borrowed}
