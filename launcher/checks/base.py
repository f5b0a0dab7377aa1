"""What the base model's config.json and the engine rule out. No torch."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec

from launcher.artifacts import kinds, quantization
from launcher.artifacts.files import read_settings
from launcher.artifacts.pinned import PinnedModel
from launcher.config.engine_file import engine_request
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.sizing.strategy import engine_name


def quantization_problems(config: Config, engine: EngineRequest) -> Iterator[str]:
    if config.model.quantize:
        yield from _holding_problems(
            "model.quantize:",
            config.model.quantize,
            engine,
            "shard the base without quantizing it",
        )


def stored_problems(config: Config, model: PinnedModel) -> Iterator[str]:
    """Of a base that is stored quantized. Its tensors count once they have been downloaded."""
    original = f"name {quantization.original(model)}"
    if reason := quantization.why_unreadable(model):
        yield (
            f"model.name: {reason}. Instead, {original}. To save memory with that, "
            "model.quantize: nf4 shrinks its linear layers, but not a mixture's experts."
        )
    elif (kind := quantization.stored_as(model.path)) in quantization.BITSANDBYTES:
        subject = f"model.name: {model.name}, which is stored as {kind},"
        if config.full:
            yield f"{subject} can only be trained with an adapter. Use one, or {original}."
        elif kind != config.model.quantize:
            with suppress(InputError):  # A wrong engine is reported by itself.
                yield from _holding_problems(subject, kind, engine_request(config)[0], original)


def _holding_problems(
    subject: str, kind: str, engine: EngineRequest, otherwise: str
) -> Iterator[str]:
    possible = ["ddp"] if kind == "int8" else ["ddp", "fsdp"]
    if engine.kind not in ("auto", *possible):
        finer = " fsdp can hold nf4 weights." if kind == "int8" else ""
        yield (
            f"{subject} does not work with {engine_name(engine)}, which cannot hold {kind} "
            f"weights. Use engine.type: {' or '.join(possible)}, or {otherwise}.{finer}"
        )
    elif engine.offload_parameters and kind == "int8":
        yield f"{subject} does not work with engine.offload. Leave that out, or use nf4 weights."
    if not find_spec("bitsandbytes"):
        yield f"{subject} needs bitsandbytes. Install it, or this package's `qlora` extra."


def model_problems(config: Config, model: PinnedModel) -> Iterator[str]:
    settings = read_settings(model.path)
    yield from stored_problems(config, model)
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
