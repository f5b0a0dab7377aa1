from typing import Annotated

import typer

from launcher.cli.console import err, print_json, warn
from launcher.cli.options import ConfigFile, Json, Overrides
from launcher.cluster.admission import check_request
from launcher.config.loading import load
from launcher.errors import InputError
from launcher.retrain import scheduling
from launcher.retrain.cron import Table, checked_times
from launcher.series.settings import for_series


def schedule(
    config: ConfigFile,
    overrides: Overrides = None,
    cron: Annotated[str, typer.Option(help='When, such as "0 2 * * *" or @daily.')] = "",
    install: Annotated[
        bool, typer.Option("--install", help="Add the entry, or replace this config's.")
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove this config's entry.")] = False,
    scrontab: Annotated[
        bool, typer.Option("--scrontab", help="For Slurm's scrontab in place of cron.")
    ] = False,
    json: Json = False,
) -> None:
    table, overrides = Table("scrontab" if scrontab else "crontab"), overrides or []
    key = scheduling.key(config, overrides)
    if remove:
        if install:
            raise InputError("Give --install or --remove, not both.")
        removed = table.replace(key, "")
        err.print("Removed the entry." if removed else f"Your {table.program} has no such entry.")
        if json:
            print_json({"removed": removed})
        return
    times, loaded = checked_times(cron), load(config, overrides)
    whole = for_series(loaded).config
    options = scheduling.scron_options(whole) if scrontab else {}
    if whole.slurm:
        check_request(whole, every=True)
    command, warnings = scheduling.command(table, config, overrides, loaded.config)
    entry = table.entry(key, times, command, options)
    for warning in warnings:
        warn(warning)
    if install:
        replaced = table.replace(key, entry)
        err.print(f"{'Replaced' if replaced else 'Installed'} the entry in your {table.program}.")
    if json:
        print_json({"entry": entry, "installed": install})
    else:
        print(entry, end="")
