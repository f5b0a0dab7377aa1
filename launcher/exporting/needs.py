"""What an export needs, and what of that can be found out before the queue."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from launcher.artifacts import header
from launcher.artifacts.files import read_settings
from launcher.config.export import ExportConfig
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.exporting import plain_lora
from launcher.exporting.llama_cpp import CONVERTER, QUANTIZER, SERVER, LlamaCpp, ToolMissing
from launcher.runs.checksums import WEIGHTS
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan

CPUS = 4
_FLOAT32_UP_TO = 15e9
"""Parameters. CPUs are slow in bfloat16, but a larger model would not fit a node."""


def reference_dtype(plan: Plan) -> str:
    return "float32" if plan.size.parameters <= _FLOAT32_UP_TO else "bfloat16"


def memory(plan: Plan) -> int:
    """Bytes. The trained model, the converter and the server run one after another."""
    weights = plan.size.parameters * (4 if reference_dtype(plan) == "float32" else 2)
    return round(1.25 * weights) + 3 * 2**30


def disk(exports: list[ExportConfig], plan: Plan) -> int:
    """Bytes for models of 16 bits: each export's own, and the scratch copies of one at a time."""
    whole = [one for one in exports if not one.is_adapter]
    copies = sum(0.55 if one.is_quantized else 1 for one in whole)
    copies += any(one.format != "vllm" for one in exports)
    return round(2 * plan.size.parameters * copies)


def require_language_model(config: Config) -> None:
    if not config.task.converses:
        raise InputError(
            f"export: is for models that write text, and not for those of {config.task.name}. "
            "`merged/` loads in transformers and sentence-transformers."
        )


def require_servable(run: RunFolder, settings: ExportConfig) -> None:
    """Of a run that has its result."""
    if settings.is_adapter:
        has_adapter = (run.adapter / WEIGHTS).is_file()
        adapter = read_settings(run.adapter, "adapter_config.json") if has_adapter else None
        plain_lora.require(
            settings, adapter, header.entries(run.adapter / WEIGHTS) if adapter else ()
        )


def check(
    config: Config,
    exports: Iterable[ExportConfig],
    model: Path | None,
    queued: bool,
) -> list[str]:
    """Raise for a missing tool, or a `model` that the converter does not know. Returns warnings."""
    slurm, warnings, tried = config.slurm if queued else None, list[str](), set[Path]()
    given = {name: one for name, one in (slurm.env if slurm else {}).items() if one is not None}
    variables = dict(os.environ) | given
    may_come = bool(
        slurm and (slurm.setup or (slurm.side_resources and slurm.side_resources.setup))
    )
    for settings in (one for one in exports if one.format != "vllm"):
        tools = LlamaCpp.of(settings, variables)
        try:
            script = tools.require(CONVERTER)
            if model and script not in tried:
                tried.add(script)
                _try_converter(tools, config, model)
            if settings.is_quantized:
                tools.require(QUANTIZER)
        except ToolMissing as error:
            if not may_come:
                raise
            warnings.append(f"{error} (Unless slurm.setup sees to it.)")
        lacking = [SERVER] * (not tools.find(SERVER))
        if settings.format == "ollama" and not shutil.which("ollama", path=variables.get("PATH")):
            lacking.append("ollama")
        if lacking and config.retrain.gate.export and not may_come:
            raise InputError(f"retrain.gate.export: needs {lacking[0]}, which is not on the PATH.")
        warnings += [
            f"export: {name} is not on the PATH, so it cannot check the export. conda-forge has it."
            for name in lacking * settings.check * (not may_come)
        ]
    return list(dict.fromkeys(warnings))


def _try_converter(tools: LlamaCpp, config: Config, model: Path) -> None:
    """It reads no weights for that."""
    with tempfile.TemporaryDirectory(prefix="launcher-vocabulary-") as name:
        options = ["--vocab-only", "--outtype", "f16"]
        tools.convert(model, Path(name, "vocabulary.gguf"), options, config.model.trust_remote_code)
