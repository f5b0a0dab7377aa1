"""Whether the model that a run will train can be written in the formats that it asks for."""

from typing import Any

from launcher.config.schema import Config
from launcher.exporting import plain_lora
from launcher.exporting.modelfile import GoTemplate
from launcher.inference.prompts import Prompter
from launcher.inference.trained import Trained
from launcher.models.tensors import saved_tensors
from launcher.runs.plan import Plan


def require_servable(config: Config, plan: Plan, adapted: Any) -> None:
    """`adapted` is the model's skeleton."""
    for settings in config.export:
        if settings.is_adapter:
            adapter = None if config.full else vars(adapted.active_peft_config)
            plain_lora.require(settings, adapter, saved_tensors(adapted) if adapter else ())
        if settings.format == "ollama":
            GoTemplate.of(Prompter(Trained(config, plan, [])), adds_bos=False)
