"""LoRA fine-tuning on Slurm from one YAML file, with checked results.

    import launcher

    run = launcher.submit("run.yaml", {"train.steps": 20}, wait=True)
    print(run.metrics()[-1], run.adapter)

The names in `__all__` are the Python interface. All other modules of the package are internal.
"""

from importlib import import_module

__all__ = [
    "ExportResult",
    "InputError",
    "MergeResult",
    "PlanSummary",
    "PredictionResult",
    "PushResult",
    "Run",
    "RunError",
    "Sweep",
    "__version__",
    "check",
    "clean",
    "compare",
    "evaluate",
    "events",
    "export",
    "extend",
    "init",
    "merge",
    "predict",
    "push",
    "submit",
]

TYPE_CHECKING = False  # Importing it from typing would take longer than the rest of this file.
if TYPE_CHECKING:
    from launcher import events, extend
    from launcher.api.functions import check, evaluate, merge, submit
    from launcher.api.many_runs import clean, compare
    from launcher.api.results import (
        ExportResult,
        MergeResult,
        PlanSummary,
        PredictionResult,
        PushResult,
    )
    from launcher.api.run import Run
    from launcher.api.starting import init
    from launcher.api.sweep import Sweep
    from launcher.api.using import export, predict, push
    from launcher.errors import InputError, RunError
    from launcher.version import __version__
else:
    # Every command, job and rank imports this file, and none of them needs these.
    _MODULES = {
        **dict.fromkeys(["check", "evaluate", "merge", "submit"], "api.functions"),
        **dict.fromkeys(["MergeResult", "PlanSummary"], "api.results"),
        **dict.fromkeys(["ExportResult", "PredictionResult", "PushResult"], "api.results"),
        **dict.fromkeys(["export", "predict", "push"], "api.using"),
        **dict.fromkeys(["InputError", "RunError"], "errors"),
        **dict.fromkeys(["clean", "compare"], "api.many_runs"),
        "Run": "api.run",
        "Sweep": "api.sweep",
        "init": "api.starting",
        "__version__": "version",
    }

    def __getattr__(name: str) -> object:
        if name in ("events", "extend"):
            return import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted(__all__)
