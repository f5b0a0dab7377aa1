"""The format `ollama`: a GGUF file with a Modelfile, checked by an Ollama of its own."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from launcher.artifacts.files import read_settings
from launcher.errors import RunError
from launcher.exporting import gguf_model, serving
from launcher.exporting.comparison import HALF, ServedPrompt
from launcher.exporting.llama_cpp import failure_of, threads
from launcher.exporting.modelfile import GoTemplate, modelfile
from launcher.exporting.reference import Reference
from launcher.exporting.samples import LONGEST, CheckQuestion, ScoredText
from launcher.exporting.serving import Endpoint
from launcher.exporting.work import ExportWork

MODELFILE, _NAME = "Modelfile", "Ollama"
_MODEL = "export"
_TOOLS = "conversations with tools, for which the Modelfile's template has no place."


def export(work: ExportWork) -> None:
    reference, prompter = work.reference, work.reference.prompter
    template = GoTemplate.of(prompter, gguf_model.adds_bos(work))
    tolerance = gguf_model.write_model(work)
    source, name = work.whole_model(), "generation_config.json"
    generation = read_settings(source, name) if (source / name).is_file() else {}
    stops = [prompter.tokenizer.decode([token]) for token in reference.trained.stops]
    text = modelfile(gguf_model.MODEL, template, stops, generation, reference.trained.plan.longest)
    (work.folder / MODELFILE).write_text(text, encoding="utf-8")
    work.report.command = f"ollama create {work.name} && ollama run {work.name}"
    if any(getattr(one.row, "uses_tools", False) for one in reference.rows.questions):
        work.report.not_checked.append(_TOOLS)
    program = shutil.which("ollama")
    if work.can_check(_NAME, program, "the Modelfile" if work.report.checked_by else None):
        assert program
        with _serve(program, work) as server:
            work.check.compare(server, tolerance and HALF)  # Its cache has 16 bits.
        work.report.is_served = True


@contextmanager
def _serve(program: str, work: ExportWork) -> Iterator["OllamaServer"]:
    """The user's own server and models stay untouched."""
    endpoint, home = Endpoint.free(_NAME), work.scratch / "ollama"
    home.mkdir()
    own = {"HOME": str(home), "OLLAMA_HOST": f"{serving.HOST}:{endpoint.port}"}
    own |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(home / "models")}
    variables = serving.without("OLLAMA_") | own
    with serving.running(endpoint, [program, "serve"], variables, "/api/version", home / "log"):
        create = [program, "create", _MODEL, "--file", str(work.folder / MODELFILE)]
        if said := failure_of(create, home / "create.log", own):
            raise RunError(f"Ollama does not take the export: {said[-1]}")
        yield OllamaServer(endpoint, work.reference)


@dataclass
class OllamaServer:
    endpoint: Endpoint
    reference: Reference
    name: str = _NAME

    def prompt(self, question: CheckQuestion) -> ServedPrompt | None:
        if not isinstance(row := question.row, str):
            roles = [message["role"] for message in row.messages]
            alternates = all(one != other for one, other in pairwise(roles))
            is_plain = all(message.keys() == {"role", "content"} for message in row.messages)
            if (
                row.uses_tools
                or row.options
                or "system" in roles[1:]
                or not (alternates and is_plain)
            ):
                return None
        rendered = self._chat(question, 1, _debug_render_only=True).get("_debug_info") or {}
        length = self._chat(question, 1)["prompt_eval_count"]
        return ServedPrompt(rendered.get("rendered_template"), None, length)

    def stops_at(self, token: int) -> bool:
        shown = self.endpoint.ask("/api/show", {"model": _MODEL})
        ends = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
        text = self.reference.prompter.tokenizer.decode([token])
        stops = [line for line in shown.get("parameters", "").splitlines() if line[:5] == "stop "]
        return token in map(shown["model_info"].get, ends) or any(text in line for line in stops)

    def answer(self, question: CheckQuestion, most: int) -> tuple[str, bool]:
        done = self._chat(question, most)
        return done["message"]["content"], done["done_reason"] == "stop"

    def log_probs(self, text: ScoredText) -> None:
        """It cannot be made to score a given text."""

    def _chat(self, question: CheckQuestion, most: int, **more: Any) -> Any:
        row = question.row
        messages = [{"role": "user", "content": row}] if isinstance(row, str) else row.messages
        options = {"temperature": 0, "num_predict": most, "num_ctx": LONGEST + 256}
        options |= {"num_gpu": 0, "num_thread": threads()}
        asked = {"model": _MODEL, "messages": messages, "stream": False, "options": options}
        return self.endpoint.ask("/api/chat", asked | more)
