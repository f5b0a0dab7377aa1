"""llama.cpp's server, as the check asks it."""

import json
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.data.shapes import Conversation
from launcher.exporting import serving
from launcher.exporting.comparison import ServedPrompt
from launcher.exporting.llama_cpp import SERVER, threads
from launcher.exporting.reference import Reference
from launcher.exporting.samples import LONGEST, Question, ScoredText
from launcher.exporting.serving import Endpoint

_GREEDY = {"temperature": 0, "cache_prompt": True, "return_tokens": True}
_EXACT = (
    *("--device", "none", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"),
    *("--parallel", "1", "--ctx-size", str(LONGEST + 256), "--no-warmup"),
)
"""So that a difference is the file's, and not that of a GPU's arithmetic."""


@contextmanager
def serve(
    program: Path, options: Sequence[str | Path], reference: Reference, scratch: Path
) -> Iterator["LlamaServer"]:
    endpoint = Endpoint.free(SERVER, secrets.token_hex(16))
    place = ["--host", serving.HOST, "--port", str(endpoint.port), "--threads", str(threads())]
    variables = serving.without("LLAMA_ARG_") | {"LLAMA_API_KEY": endpoint.key}
    log = scratch / f"{SERVER}-{endpoint.port}.log"
    with serving.running(endpoint, [program, *options, *_EXACT, *place], variables, "/health", log):
        yield LlamaServer(endpoint, reference)


@dataclass
class LlamaServer:
    endpoint: Endpoint
    reference: Reference
    name: str = SERVER

    def prompt(self, question: Question) -> ServedPrompt:
        if isinstance(question.row, str):
            text = question.row
        else:
            text = self.endpoint.ask("/apply-template", as_request(question.row))["prompt"]
        # As its endpoints for chats and completions tokenize.
        asked = {"content": text, "add_special": True, "parse_special": True}
        ids = self.endpoint.ask("/tokenize", asked)["tokens"]
        return ServedPrompt(text, ids, len(ids))

    def stops_at(self, token: int) -> bool:
        done = self._complete(self.reference.rows.questions[0].ids, 2, forced=token)
        return bool(done["stop_type"] == "eos")

    def answer(self, question: Question, most: int) -> tuple[str, bool]:
        done = self._complete(question.ids, most)
        has_ended = done["stop_type"] == "eos"
        ids = done["tokens"][: len(done["tokens"]) - has_ended]
        return self.reference.prompter.text(ids), has_ended

    def log_probs(self, text: ScoredText) -> list[float]:
        """It scores no prompt. But it tells what a forced token's probability would have been."""
        answers = (self._complete(text.ids[:at], 1, text.ids[at], n_probs=1) for at in text.places)
        return [max(done["completion_probabilities"][0]["logprob"], -104) for done in answers]

    def _complete(self, ids: list[int], most: int, forced: int | None = None, **more: Any) -> Any:
        bias = {} if forced is None else {"logit_bias": [[forced, 1e4]]}
        asked = {"prompt": ids, "n_predict": most} | _GREEDY | bias | more
        return self.endpoint.ask("/completion", asked)


def as_request(row: Conversation) -> dict[str, Any]:
    """As a client of OpenAI's API sends it, with a call's arguments as text."""
    messages = json.loads(json.dumps(row.messages))
    for function in (call["function"] for one in messages for call in one.get("tool_calls", ())):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    request = {"messages": messages, "tools": row.tools, "chat_template_kwargs": row.options}
    return {key: value for key, value in request.items() if value}
