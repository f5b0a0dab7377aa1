from launcher.cli.console import err, out, print_json, warn
from launcher.cli.options import ConfigFile, Json, Overrides
from launcher.stages.settings import load_run


def prepare(config: ConfigFile, overrides: Overrides = None, json: Json = False) -> None:
    loaded = load_run(config, overrides or ())
    from launcher.artifacts import hub
    from launcher.checks.problems import Problems
    from launcher.data import cache_key, rows, sources
    from launcher.data.prepare import summarize_all

    settings, problems = loaded.config, Problems(loaded.place)
    with problems.gathered():
        located = sources.locate(settings)
        warnings = rows.check_rows(settings, located)
        model, init_from = hub.pin_base(settings), None
        if first := settings.adapter.init_from:
            init_from = hub.pin(first, adapter=True, weights=False, key="adapter.init_from")
        data = cache_key.pin(settings, model, located, init_from)
        summary = summarize_all(settings, model, data, None if err.is_terminal else err.print)
    problems.stop_if_any()
    summary.warnings = warnings + summary.warnings
    if json:
        print_json({**summary.public(), "cache": data.cache})
        return
    out.print(summary.counts(), *summary.notes, f"The tokens are in {data.cache}.", sep="\n")
    for warning in summary.warnings:
        warn(warning)
