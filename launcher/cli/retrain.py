from typing import Annotated

import typer

from launcher.api.workflows import retrain as workflow
from launcher.cli.console import err, out, print_json
from launcher.cli.options import ConfigFile, Json, Overrides
from launcher.cli.reporter import CommandReporter
from launcher.retrain.decision import RetrainDecision
from launcher.retrain.outcomes import Outcome


def retrain(
    config: ConfigFile,
    overrides: Overrides = None,
    force: Annotated[
        bool, typer.Option("--force", help="Start a new run even if nothing has changed.")
    ] = False,
    accept: Annotated[
        bool, typer.Option("--accept", help="Go on with data or a model that is being held.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the run to its outcome.")] = False,
    quiet: Annotated[
        bool, typer.Option("--quiet", help="Print only promotions and trouble, for cron's mail.")
    ] = False,
    json: Json = False,
) -> None:
    reporter = _RetrainConsole(json, quiet)
    try:
        result = workflow.retrain(
            config, overrides or (), reporter, force=force, accept=accept, wait=wait, by_cron=quiet
        )
    except workflow.WaitInterrupted:
        raise typer.Exit(1) from None
    if json:
        series, done = result.series, result.decision
        entry = series.history()[done.run] if done.run else None
        print_json(
            {
                "action": done.action,
                "text": done.text,
                "run": str(series.run(done.run).path) if done.run else None,
                "outcome": entry and entry.outcome,
                "current": series.current(),
                "news": [outcome.model_dump(mode="json") for outcome in result.news],
            }
        )
    raise typer.Exit(int(result.failed))


class _RetrainConsole(CommandReporter):
    def show_decision(self, done: RetrainDecision) -> None:
        for warning in done.lasting if self.quiet else done.warnings:
            self.warn(warning)
        if done.action in workflow.STUCK:
            err.print(f"error: {done.text}", style="red")
        elif not self.quiet:
            (err if self.json else out).print(done.text)

    def show_outcome(self, outcome: Outcome) -> None:
        if outcome.event == "failed":
            err.print(f"error: {outcome.text}", style="red")
        elif not self.json and (outcome.event not in ("rejected", "rolled back") or not self.quiet):
            out.print(outcome.text)
