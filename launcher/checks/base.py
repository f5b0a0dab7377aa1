"""What the base model's config.json and the engine rule out. No torch."""

from collections.abc import Iterator
from importlib.util import find_spec

from launcher.artifacts import kinds
from launcher.artifacts.files import read_settings
from launcher.artifacts.pinned import PinnedModel
from launcher.artifacts.settings import of_text
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config
from launcher.sizing.strategy import engine_name


def quantization_problems(config: Config, engine: EngineRequest) -> Iterator[str]:
    if not config.model.quantize:
        return
    if engine.kind not in ("auto", "ddp"):
        yield (
            f"model.quantize: does not work with {engine_name(engine)}, which cannot hold "
            "quantized weights. Use engine.type: ddp, or shard the base without quantizing it."
        )
    elif engine.offload_parameters:
        yield "model.quantize: does not work with engine.offload. Leave out one of them."
    if not find_spec("bitsandbytes"):
        yield "model.quantize: needs bitsandbytes. Install it, or this package's `qlora` extra."


def model_problems(config: Config, model: PinnedModel) -> Iterator[str]:
    settings = read_settings(model.path)
    text_settings = of_text(settings)
    if quantization := text_settings.get("quantization_config"):
        yield (
            f"model.name: {model.name} is stored quantized "
            f"({quantization.get('quant_method', 'bitsandbytes')}), and no adapter can be merged "
            "into it. Name the original model, and set model.quantize: nf4 to save memory."
        )
    if settings.get("is_encoder_decoder"):
        yield f"model.name: {model.name} is an encoder-decoder, which no task here trains."

    if kinds.saved_as(settings, "ForMaskedLM") and not config.task.takes_encoder_models:
        yield kinds.encoder_refusal(model)
        return

    positions = kinds.positions(settings)
    if positions and positions < (config.data.max_length or 0) and not config.task.truncates:
        yield (
            f"data.max_length: is {config.data.max_length}, but {model.name} has only {positions} "
            f"positions. Set it to {positions} or less."
        )
