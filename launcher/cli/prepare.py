from launcher.api.workflows import prepare as workflow
from launcher.cli.console import err, out, print_json, warn
from launcher.cli.options import ConfigFile, Json, Overrides


def prepare(config: ConfigFile, overrides: Overrides = None, json: Json = False) -> None:
    say = None if err.is_terminal else err.print
    summary, cache = workflow.prepare(config, overrides or (), say)
    if json:
        print_json({**summary.public(), "cache": cache})
        return
    out.print(summary.counts(), *summary.notes, f"The tokens are in {cache}.", sep="\n")
    for warning in summary.warnings:
        warn(warning)
