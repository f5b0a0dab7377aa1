from launcher.api.workflows import finish as workflow
from launcher.cli.options import Json, Overrides, RunPath, Wait
from launcher.cli.reporter import CommandReporter
from launcher.cli.submit import follow


def finish(
    run: RunPath, overrides: Overrides = None, wait: Wait = False, json: Json = False
) -> None:
    reporter = CommandReporter(json)
    finished = workflow.finish(run, overrides or (), reporter)
    follow(finished, wait or not finished.on_slurm, reporter, json)
