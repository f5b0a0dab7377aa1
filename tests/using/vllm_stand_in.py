"""What the check uses of `vllm serve`, on plain PEFT. It shows that our side works, and no more."""

import argparse
import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

parser = argparse.ArgumentParser()
parser.add_argument("command", choices=["serve"])
parser.add_argument("base")
for name in ("lora-modules", "generation-config", "chat-template", "host", "port", "max-model-len"):
    parser.add_argument(f"--{name}", required=True)
parser.add_argument("--max-lora-rank", choices=["8", "16", "32", "64", "128", "256", "320", "512"])
for name in ("enable-lora", "enforce-eager"):
    parser.add_argument(f"--{name}", action="store_true")
options = parser.parse_args()

served, _, folder = options.lora_modules.partition("=")
tokenizer = AutoTokenizer.from_pretrained(options.base)
tokenizer.chat_template = Path(options.chat_template).read_text()
stops = GenerationConfig.from_pretrained(options.generation_config).eos_token_id
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(options.base), folder)


@torch.no_grad()
def complete(asked):
    ids, new = asked["prompt"], []
    while len(new) < asked["max_tokens"] and not set(new) & set(stops):
        logits = model(torch.tensor([ids + new])).logits[0]
        for token, bias in asked.get("logit_bias", {}).items():
            logits[-1, int(token)] += bias
        new.append(int(logits[-1].argmax()))
    scores = zip(ids[1:], logits.log_softmax(1), strict=False)
    ended = new[-1] in stops
    return {
        "text": tokenizer.decode(new[: len(new) - ended]),
        "finish_reason": "stop" if ended else "length",
        "prompt_logprobs": [None, *({t: {"logprob": own[t].item()}} for t, own in scores)],
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(b"")

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.headers["Authorization"] == f"Bearer {os.environ['VLLM_API_KEY']}"
        assert asked["model"] == served
        if self.path == "/tokenize":
            prompt = tokenizer.apply_chat_template(asked["messages"], add_generation_prompt=True)
            self.send(json.dumps({"tokens": prompt["input_ids"]}).encode())
        else:
            self.send(json.dumps({"choices": [complete(asked)]}).encode())

    def send(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(content)


HTTPServer((options.host, int(options.port)), Handler).serve_forever()
