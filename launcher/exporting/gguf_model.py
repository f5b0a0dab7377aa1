"""The format `gguf`: a model that llama.cpp's converter has written, or the adapter alone."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from launcher.artifacts.files import read_settings
from launcher.exporting import llama_server
from launcher.exporting.comparison import FLOAT32, HALF, Tolerance
from launcher.exporting.llama_cpp import SERVER, LlamaCpp
from launcher.exporting.work import ExportWork

MODEL, ADAPTER, TEMPLATE = "model.gguf", "adapter.gguf", "chat_template.jinja"
_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_WIDE_UP_TO = 2e9
"""Parameters of a base that is converted to float32 for its adapter's check."""


def export(work: ExportWork) -> None:
    if work.settings.adapter:
        _export_adapter(work)
    else:
        write_model(work)
        work.report.is_served = bool(work.report.checked_by)
        work.report.command = shlex.join([SERVER, "--model", MODEL, *_template_options(work)])


def write_model(work: ExportWork) -> Tolerance | None:
    """Returns how closely it must follow the trained model, unless it is quantized."""
    settings, tools, source = work.settings, LlamaCpp.of(work.settings), work.whole_model()
    stored = read_settings(source)
    own = _TYPES.get(stored.get("dtype") or stored.get("torch_dtype") or "", "f32")
    kind = own if settings.is_quantized else settings.quantize or own
    tolerance = FLOAT32 if kind == own == "f32" and work.reference.is_float32 else HALF
    converted, target, overrides = work.scratch / MODEL, work.folder / MODEL, _overrides(work)
    _convert(work, source, converted, kind)
    if settings.is_quantized:
        # Quantization's own error would hide a small mistake.
        _check(work, ["--model", converted, *_as_options(overrides)], tolerance)
    if settings.is_quantized or overrides:
        print(f"writing {settings.quantize or kind}", flush=True)
        quantized = settings.quantize if settings.is_quantized else None
        tools.quantize(converted, target, quantized or "copy", overrides)
        converted.unlink()
    else:
        converted.rename(target)
    allowed = None if settings.is_quantized else tolerance
    _check(work, ["--model", target], allowed)
    return allowed


def _export_adapter(work: ExportWork) -> None:
    from launcher.exporting import gguf_adapter

    reference, base = work.reference, work.scratch / MODEL
    weights = gguf_adapter.adapted_weights(reference)
    dtypes = {str(value().dtype).removeprefix("torch.") for value in weights.values()}
    is_wide = reference.trained.plan.size.parameters <= _WIDE_UP_TO or len(dtypes) > 1
    kind = "f32" if is_wide else _TYPES.get(dtypes.pop(), "f32")
    _convert(work, reference.trained.plan.model.path, base, kind)
    gguf_adapter.write(reference.factors, weights, base, work.folder / ADAPTER)
    # The template and the stop tokens that the server would use are the base's.
    files = {"--lora": ADAPTER}
    if reference.prompter.has_template:
        template = reference.prompter.tokenizer.get_chat_template()
        (work.folder / TEMPLATE).write_text(template, encoding="utf-8")
        files["--chat-template-file"] = TEMPLATE
    overrides = _as_options(_overrides(work, of_base=True))
    here = [word for option, name in files.items() for word in (option, work.folder / name)]
    tolerance = FLOAT32 if kind == "f32" and reference.is_float32 else HALF
    _check(work, ["--model", base, "--jinja", *here, *overrides], tolerance)
    named = [word for pair in files.items() for word in pair]
    options = [*_template_options(work), *named, *overrides]
    work.report.command = shlex.join([SERVER, "--model", "BASE.gguf", *options])
    work.report.is_served = bool(work.report.checked_by)


def _convert(work: ExportWork, source: Path, target: Path, kind: str) -> None:
    print(f"converting to {kind}", flush=True)
    LlamaCpp.of(work.settings).convert(
        source,
        target,
        ["--outtype", kind, "--model-name", work.card.base_name.rpartition("/")[2]],
        trusted=work.job.config.model.trust_remote_code,
        # Where nothing says so, llama.cpp goes by the kind of tokenizer.
        tokenizer={} if _tokenizer_adds_bos(work) else {"add_bos_token": False},
    )


def _check(work: ExportWork, options: Sequence[str | Path], tolerance: Tolerance | None) -> None:
    program = LlamaCpp.of(work.settings).find(SERVER)
    what = "the stop tokens, the scale and the retained gain"
    if work.can_check(SERVER, program, what if work.settings.format == "ollama" else None):
        assert program
        given = [*options, *_template_options(work)]
        with llama_server.serve(program, given, work.reference, work.scratch) as server:
            work.check.compare(server, tolerance)


def _template_options(work: ExportWork) -> list[str]:
    """The server gives `enable_thinking` a value of its own, so the template's default is idle."""
    options = work.job.run.config().data.template_options
    return ["--jinja", *["--chat-template-kwargs", json.dumps(options)] * bool(options)]


def _overrides(work: ExportWork, of_base: bool = False) -> list[str]:
    """The converter knows one stop token, and that a tokenizer adds BOS whatever the template."""
    reference = work.reference
    others = [one for one in reference.stops if one != reference.prompter.tokenizer.eos_token_id]
    ends = zip(("eot", "eom"), others, strict=False)
    overrides = [f"tokenizer.ggml.{name}_token_id=int:{token}" for name, token in ends]
    if (_tokenizer_adds_bos(work) or of_base) and not _starts_with_bos(work):
        overrides.append("tokenizer.ggml.add_bos_token=bool:false")
    return overrides


def adds_bos(work: ExportWork) -> bool:
    """Whether a server does, for the file that is written."""
    return _tokenizer_adds_bos(work) and _starts_with_bos(work)


def _tokenizer_adds_bos(work: ExportWork) -> bool:
    tokenizer = work.reference.prompter.tokenizer
    return bool(tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])


def _starts_with_bos(work: ExportWork) -> bool:
    first = (one.ids[0] for one in work.reference.rows.questions)
    return next(first, None) == work.reference.prompter.tokenizer.bos_token_id


def _as_options(overrides: list[str]) -> list[str]:
    return ["--override-kv", ",".join(overrides)] * bool(overrides)
