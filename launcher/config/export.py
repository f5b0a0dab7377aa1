"""The `export:` section."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, field_validator

from launcher.config.fields import Conflict, LocalPath, Section
from launcher.errors import did_you_mean

FLOATS = ("f32", "f16", "bf16")
_QUANTIZED = (
    *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_k", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_k"),
    *("q4_1", "q4_0", "iq4_xs", "iq4_nl", "q3_k_l", "q3_k_m", "q3_k_s", "q3_k", "iq3_m", "iq3_s"),
    *("q2_k", "mxfp4_moe"),
)
"""Those of llama.cpp's types that need no importance matrix."""


class ExportConfig(Section):
    """The result for a server, [checked against the trained model](export.md)."""

    format: Literal["gguf", "ollama", "vllm"]
    """`gguf` is for llama.cpp, `ollama` adds a Modelfile, and `vllm` is a plain LoRA."""
    quantize: str | None = None
    """For `gguf` and `ollama`, a type of llama.cpp's, such as `q8_0`, `q4_k_m` or `f16`. The
    default is the dtype of the merged model."""
    adapter: bool = False
    """For `gguf`, write the adapter alone."""
    llama_cpp: LocalPath | None = None
    """The folder of llama.cpp. What is not there is looked for in `$LLAMA_CPP` and on the PATH."""
    check: bool = True
    """Compare the server with the trained model, if the server is installed."""
    prompts: PositiveInt = 8
    """The number of held-out rows whose greedy answers are compared."""
    min_retained: float = Field(default=0.5, le=1)
    """A quantized export fails if it clearly keeps less than this share of the gain in held-out
    loss."""

    @field_validator("quantize")
    @classmethod
    def _is_a_type(cls, given: str | None) -> str | None:
        known = (*FLOATS, *_QUANTIZED)
        if given is None or given.lower() in known:
            return given and given.lower()
        advice = did_you_mean(given.lower(), known) or f" The types are {', '.join(known)}."
        raise ValueError(f'"{given[:20]}" is not a type that can be written.{advice}')

    @property
    def name(self) -> str:
        """Of its folder."""
        return "-".join(filter(None, [self.format, "adapter" * self.adapter, self.quantize]))

    @property
    def is_quantized(self) -> bool:
        return self.quantize in _QUANTIZED

    @property
    def is_adapter(self) -> bool:
        return self.adapter or self.format == "vllm"

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.adapter and self.format != "gguf":
            yield "adapter", "is for the format gguf. Leave it out."
        if self.quantize and self.is_adapter:
            yield "quantize", "is for a whole model, and this export is an adapter. Leave it out."


def _listed(value: Any) -> Any:
    items = [] if value in (None, False) else value if isinstance(value, list) else [value]
    if value is True:
        raise ValueError("must name a format, as in {format: gguf}")
    return [{"format": one} if isinstance(one, str) else one for one in items]


_Written = ExportConfig | Literal["gguf", "ollama", "vllm"]
Exports = Annotated[
    list[ExportConfig],
    BeforeValidator(_listed, json_schema_input_type=list[_Written] | _Written | None),
]


def conflicts(exports: list[ExportConfig]) -> Iterator[Conflict]:
    names = [one.name for one in exports]
    for number, one in enumerate(exports):
        key = f"export.{number}" if len(exports) > 1 else "export"
        yield from (((f"{key}.{name}",), problem) for name, problem in one.conflicts())
        if one.name in names[:number]:
            yield (key,), f"asks for {one.name} a second time."
