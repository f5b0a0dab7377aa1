"""The format `vllm`: a PEFT folder with one rank and the scale 1, which no reader can get wrong."""

import json
import secrets
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher import events
from launcher.artifacts import hub
from launcher.artifacts.files import read_settings
from launcher.artifacts.settings import token_ids
from launcher.cluster import gpus
from launcher.exporting import serving
from launcher.exporting.comparison import FLOAT32, HALF, ServedPrompt
from launcher.exporting.factors import rank_of
from launcher.exporting.llama_server import as_request
from launcher.exporting.plain_lora import VLLM_RANKS
from launcher.exporting.reference import Reference, load, log_probs
from launcher.exporting.samples import LONGEST, CheckQuestion, ScoredText
from launcher.exporting.serving import Endpoint, ServerFailure
from launcher.exporting.work import ExportWork
from launcher.models.generation import Prompt
from launcher.training.adapter import CONFIG, WEIGHTS, save_weights
from launcher.training.result import write_generation_config

TEMPLATE, GENERATION, _NAME = "chat_template.jinja", "generation_config.json", "vLLM"
_KEPT = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)


def export(work: ExportWork) -> None:
    _write(work)
    name, revision = work.card.found_as or ("BASE", None)
    base = [name, *["--revision", revision or ""] * bool(revision)]
    work.report.command = shlex.join(["vllm", "serve", *base, *_options(work, Path())])
    if work.settings.check:
        tolerance = FLOAT32 if work.reference.is_float32 else HALF
        work.check.compare(PeftFolder(work.folder, work.reference), tolerance)
    program = shutil.which("vllm") if gpus.usable() else None
    if work.can_check("vLLM with a GPU", program, "that vLLM itself serves it so"):
        assert program
        try:
            with _serve(program, work) as server:
                work.check.compare(server, HALF)
            work.report.is_served = True
        except ServerFailure as failure:  # Such as a GPU that is too small, or another API.
            events.warn(str(failure))
            work.report.not_checked.append("that vLLM itself serves it so, as it did not answer.")


def _write(work: ExportWork) -> None:
    reference, folder = work.reference, work.folder
    factors, plan = reference.factors, reference.trained.plan
    tensors = {f"{name}.lora_A.weight": one.a for name, one in factors.items()}
    tensors |= {f"{name}.lora_B.weight": one.b for name, one in factors.items()}
    save_weights(tensors, folder / WEIGHTS)
    assert plan.init_from
    own = read_settings(plan.init_from.path, CONFIG)
    settings = {key: own[key] for key in _KEPT if own.get(key) is not None}
    settings |= {"r": rank_of(factors), "lora_alpha": rank_of(factors), "bias": "none"}
    if found := work.card.found_as:
        settings |= {"base_model_name_or_path": found.name, "revision": found.revision}
    (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    write_generation_config(folder, plan.model.path, reference.trained.stops)
    if reference.prompter.has_template:
        template = reference.prompter.tokenizer.get_chat_template()
        (folder / TEMPLATE).write_text(template, encoding="utf-8")


def _options(work: ExportWork, folder: Path) -> list[str]:
    """vLLM takes the template and the stop tokens from the base, and not from an adapter."""
    rank = next(rank for rank in VLLM_RANKS if rank >= rank_of(work.reference.factors))
    options = ["--enable-lora", "--max-lora-rank", str(rank)]
    options += ["--lora-modules", f"{work.name}={folder}", "--generation-config", str(folder)]
    options += ["--chat-template", str(folder / TEMPLATE)] * work.reference.prompter.has_template
    return options + ["--trust-remote-code"] * work.job.config.model.trust_remote_code


class PeftFolder:
    """The written files, read back as PEFT and transformers read them."""

    name = "PEFT"

    def __init__(self, folder: Path, reference: Reference) -> None:
        self._folder, self._prompter, trained = folder, reference.prompter, reference.trained
        self._stops = token_ids(read_settings(folder, GENERATION).get("eos_token_id"))
        plan = trained.plan.model_copy(update={"init_from": hub.pin(str(folder), adapter=True)})
        written = replace(trained, plan=plan, stops=self._stops)
        self._generator = load(written, self._prompter).generator()

    def prompt(self, question: CheckQuestion) -> ServedPrompt:
        tokenizer, row = self._prompter.tokenizer, question.row
        if isinstance(row, str):
            return ServedPrompt(None, ids := tokenizer.encode(row), len(ids))
        template = (self._folder / TEMPLATE).read_text(encoding="utf-8")
        options = {"add_generation_prompt": True, "tokenize": False, **(row.options or {})}
        text = tokenizer.apply_chat_template(
            row.messages, tools=row.tools or None, chat_template=template, **options
        )
        return ServedPrompt(text, ids := tokenizer.encode(text, add_special_tokens=False), len(ids))

    def stops_at(self, token: int) -> bool:
        return token in self._stops

    def answer(self, question: CheckQuestion, most: int) -> tuple[str, bool]:
        generator = self._generator
        [ids] = generator.generate([Prompt(question.ids, most)])
        return self._prompter.text(generator.without_stop(ids)), generator.has_ended(ids)

    def log_probs(self, text: ScoredText) -> list[float]:
        return list(log_probs(self._generator, [text]))


@contextmanager
def _serve(program: str, work: ExportWork) -> Iterator["VllmServer"]:
    endpoint = Endpoint.free(_NAME, secrets.token_hex(16))
    base, positions = work.reference.trained.plan.model.path, work.reference.positions
    command = [program, "serve", str(base), *_options(work, work.folder), "--enforce-eager"]
    command += ["--host", serving.HOST, "--port", str(endpoint.port)]
    command += ["--max-model-len", str(min(LONGEST + 256, positions))]
    own = {"VLLM_API_KEY": endpoint.key, "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    variables = serving.without("VLLM_API") | own
    with serving.running(endpoint, command, variables, "/health", work.scratch / "vllm.log"):
        yield VllmServer(endpoint, work.name)


@dataclass
class VllmServer:
    endpoint: Endpoint
    model: str
    name: str = _NAME

    def prompt(self, question: CheckQuestion) -> ServedPrompt:
        row = question.row
        asked = {"prompt": row} if isinstance(row, str) else as_request(row)
        ids = self.endpoint.ask("/tokenize", {"model": self.model} | asked)["tokens"]
        return ServedPrompt(None, ids, len(ids))

    def stops_at(self, token: int) -> bool:
        done = self._complete([token], 2, logit_bias={str(token): 100})
        return bool(done["finish_reason"] == "stop")

    def answer(self, question: CheckQuestion, most: int) -> tuple[str, bool]:
        done = self._complete(question.ids, most, skip_special_tokens=False)
        return done["text"], done["finish_reason"] == "stop"

    def log_probs(self, text: ScoredText) -> list[float]:
        scored = self._complete(text.ids, 1, prompt_logprobs=0)["prompt_logprobs"]
        return [scored[place][str(text.ids[place])]["logprob"] for place in text.places]

    def _complete(self, ids: list[int], most: int, **more: Any) -> Any:
        asked = {"model": self.model, "prompt": ids, "max_tokens": most, "temperature": 0}
        asked |= {"repetition_penalty": 1}
        return self.endpoint.ask("/v1/completions", asked | more)["choices"][0]
