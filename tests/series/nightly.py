"""A series on this machine, whose commands are forked so that hundreds of them are quick."""

import json
from functools import cache

import yaml

from tests import tiny
from tests.safety.commands import launch

TOPICS = {
    "nature": {"sky": "blue", "rose": "red"},
    "food": {"lime": "green", "milk": "white"},
    "stone": {"coal": "black", "gold": "yellow"},
}
COLOURS = {thing: colour for topic in TOPICS.values() for thing, colour in topic.items()}


def rows(topic, numbers):
    things = list(TOPICS[topic])
    asked = ((number, things[number % 2]) for number in numbers)
    return [{"prompt": f"{n}: {thing}", "completion": COLOURS[thing]} for n, thing in asked]


TEST_SET = [row for topic in TOPICS for row in rows(topic, range(980, 1000))]


class Nightly:
    def __init__(self, folder, model, **sections):
        self.folder, self.output = folder, folder / "models"
        (folder / "data").mkdir(parents=True, exist_ok=True)
        self.settings = {
            "output": "models",
            "model": {"name": str(model)},
            "data": {"train": "data/*.jsonl", "eval_size": 0.25},
            "adapter": {"r": 4, "modules_to_save": ["lm_head"]},
            "train": {"batch_size": 12, "steps": 40, "learning_rate": 1e-2},
            "evaluate": {"generate": 0},
            "retrain": {"notify": "cat >> notified", "on_promote": "echo $LAUNCHER_EVENT "},
        }
        self.configure(**sections)
        self._heard = 0

    def configure(self, **sections):
        for name, values in sections.items():
            joined = isinstance(values, dict) and name in self.settings
            self.settings[name] = self.settings[name] | values if joined else values
        (self.folder / "run.yaml").write_text(yaml.safe_dump(self.settings))

    def file(self, topic):
        return self.folder / "data" / f"{topic}.jsonl"

    def write(self, topic, records):
        tiny.write_jsonl(self.file(topic), records)

    def give(self, command, code=0, **options):
        done = launch(self.folder, command, **options)
        assert "Traceback" not in done.out + done.err, str(done)
        assert code is None or done.code == code, str(done)
        return done

    def retrain(self, arguments="", code=0):
        return json.loads(self.give(f"retrain run.yaml --json {arguments}", code).out)

    def status(self):
        return json.loads(self.give(f"status {self.output} --json").out)

    def verdict(self):
        return self.status()["history"][-1]["verdict"]

    def current(self):
        link = self.output / "current"
        return link.readlink().name if link.is_symlink() else None

    def news(self):
        """What `notify` was given since this was last asked."""
        path = self.folder / "notified"
        lines = path.read_text().splitlines() if path.exists() else []
        fresh, self._heard = lines[self._heard :], len(lines)
        return list(map(json.loads, fresh))

    def events(self):
        return [one["event"] for one in self.news()]


def losses(model, records=TEST_SET):
    """Of each row's answer, per token, by plain transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    loaded, found = AutoModelForCausalLM.from_pretrained(model), []
    for row in records:
        asked = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        prompt, answer = _ids(asked), _ids(row["completion"] + "<|im_end|>")
        ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
        with torch.no_grad():
            found.append((loaded(ids, labels=labels).loss.item(), len(answer)))
    return found


@cache
def _tokenizer():
    return tiny.tokenizer()


def _ids(text):
    return _tokenizer().encode(text)
