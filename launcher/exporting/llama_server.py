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
from launcher.exporting.samples import LONGEST, CheckQuestion, ScoredText
from launcher.exporting.serving import Endpoint

_LEAST = -104.0
"""The logarithm of the smallest float32."""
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

    def prompt(self, question: CheckQuestion) -> ServedPrompt:
        if isinstance(question.row, str):
            text = question.row
        else:
            text = self.endpoint.ask("/apply-template", as_request(question.row))["prompt"]
        # As its endpoints for chats and completions tokenize.
        asked = {"content": text, "add_special": True, "parse_special": True}
        ids = self.endpoint.ask("/tokenize", asked)["tokens"]
        return ServedPrompt(text, ids, len(ids))

    def stops_at(self, token: int) -> bool:
        return bool(self._forced(self.reference.rows.questions[0].ids, token)["stop_type"] == "eos")

    def answer(self, question: CheckQuestion, most: int) -> tuple[str, bool]:
        ids, text = list[int](), self.reference.prompter.text
        while len(ids) < most:
            [token] = self._likeliest(question.ids + ids, 1)
            if token in self.reference.trained.stops and self.stops_at(token):
                return text(ids), True
            ids.append(token)
        return text(ids), False

    def log_probs(self, text: ScoredText) -> list[float]:
        return [max(self._log_prob(text.ids[:at], text.ids[at]), _LEAST) for at in text.places]

    def _log_prob(self, ids: list[int], token: int) -> float:
        """It scores no prompt. But it tells what a forced token's probability would have been."""
        if "\ufffd" not in self.reference.prompter.text([token]):
            return float(self._forced(ids, token)["completion_probabilities"][0]["logprob"])
        for count in (32, 2048, len(self.reference.prompter.tokenizer)):
            if token in (found := self._likeliest(ids, count)):
                return found[token]
        return _LEAST

    def _likeliest(self, ids: list[int], count: int) -> dict[int, float]:
        """It fails on an answer that ends within a character, so it is made to write a stop."""
        stop = self.reference.stops[0]
        [step] = self._forced(ids, stop, count)["completion_probabilities"]
        return {one["id"]: one["logprob"] for one in step["top_logprobs"]}

    def _forced(self, ids: list[int], token: int, count: int = 1) -> Any:
        asked = {"prompt": ids, "logit_bias": [[token, 1e4]], "n_predict": 1, "n_probs": count}
        return self.endpoint.ask("/completion", asked | {"temperature": 0, "cache_prompt": True})


def as_request(row: Conversation) -> dict[str, Any]:
    """As a client of OpenAI's API sends it, with a call's arguments as text."""
    messages = json.loads(json.dumps(row.messages))
    for function in (call["function"] for one in messages for call in one.get("tool_calls", ())):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    request = {"messages": messages, "tools": row.tools, "chat_template_kwargs": row.options}
    return {key: value for key, value in request.items() if value}
