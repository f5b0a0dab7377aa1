"""Whether a run's model is fit to be served."""

from launcher.errors import RunError
from launcher.exporting import report as export_report
from launcher.merging import report
from launcher.runs import result
from launcher.runs.folder import RunFolder


def require_whole(run: RunFolder) -> None:
    if not run.result.exists():
        raise RunError(f"{run.path} holds no model, so `current` stays as it is.")
    config = run.config()
    problem = result.damage(run) or (config.merges and report.problem(run.merged))
    exports = (export_report.problem(run.exports / one.name) for one in config.export)
    if problem := problem or next(filter(None, exports), None):
        raise RunError(f"{problem}, so `current` stays as it is.")


def served_damage(run: RunFolder) -> str | None:
    """One of `merged/` and the adapter may have been deleted to free disk."""
    is_merged = bool(report.survey(run.merged).sizes)
    if not (is_merged or run.result.exists()):
        return f"{run.path} holds no model"
    problem = report.problem(run.merged) if is_merged else None
    return problem or (result.damage(run) if run.result.exists() else None)
