"""Mistakes that people make, each with the place and cause that `submit` must name."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

ROW = '{"prompt": "Hi", "completion": "Hello"}\n'


@dataclass
class Mistake:
    said: str
    """A regular expression."""
    yaml: str = ""
    """Added to the config from line 7 on, where `data:` is still open."""
    overrides: str = ""
    files: dict[str, str] = field(default_factory=dict)
    base: dict | None = None
    """Settings for the config.json of a copy of the model."""

    def make(self, folder: Path, model: Path) -> list[str]:
        """Spoil the project in this folder, and return the arguments of `submit`."""
        with (folder / "run.yaml").open("a") as file:
            file.write(self.yaml)
        overrides = self.overrides.split()
        if self.base is not None:
            settings = shutil.copytree(model, folder / "base") / "config.json"
            settings.write_text(json.dumps(json.loads(settings.read_text()) | self.base))
            overrides.append("model.name=./base")
        for name, text in self.files.items():
            (folder / name).write_text(text)
        return ["submit", "run.yaml", *overrides]


def rows(said, text):
    return Mistake(said, files={"train.jsonl": text})


def chat(*roles):
    return json.dumps({"messages": [{"role": role, "content": "Hi"} for role in roles]}) + "\n"


WITHOUT_TORCH = {
    "misspelt key": Mistake(r'run.yaml:8: train.stpes: .*"steps"', "train:\n  stpes: 3\n"),
    "key in the wrong section": Mistake(r"run.yaml:7: data.epochs: .*`train:`", "  epochs: 3\n"),
    "key of another trainer": Mistake(r'run.yaml:7: train.lr: .*"learning_rate"', "train: {lr: 1}"),
    "key given twice": Mistake(r'run.yaml:7: "output" is given twice', "output: other\n"),
    "broken generation settings": Mistake(
        r"generation_config.json is not valid JSON",
        base={},
        files={"base/generation_config.json": "{"},
    ),
    "tab": Mistake(r"run.yaml:8: is not valid YAML.*spaces", "train:\n\tsteps: 3\n"),
    "open bracket": Mistake(r"run.yaml:7: is not valid YAML", "train: {steps: 3\nmerge: true\n"),
    "decimal comma": Mistake(
        r'run.yaml:8: train.learning_rate: must be a number.*"0,002"',
        "train:\n  learning_rate: 0,002\n",
    ),
    "batch of zero": Mistake(
        r"command line: train.batch_size: .*0", overrides="train.batch_size=0"
    ),
    "unknown engine": Mistake(r'run.yaml:7: engine.type: .*"zero3"\?', "engine: {type: zero}"),
    "steps and epochs": Mistake(
        r"run.yaml:7: train.epochs: .*steps", "train: {steps: 1, epochs: 1}"
    ),
    "best without evaluation": Mistake(r"run.yaml:7: train.keep_best", "train: {keep_best: true}"),
    "override without a value": Mistake(
        r"override 1 is not of the form", overrides="train.steps 3"
    ),
    "missing parent": Mistake(r"run.yaml:7: extends: .*site.yaml", "extends: site.yaml"),
    "empty slurm": Mistake(r"run.yaml:7: slurm: is empty", "slurm:\n"),
    "time in words": Mistake(r"run.yaml:7: slurm.time: .*duration", "slurm: {time: four hours}"),
    "memory without unit": Mistake(r"run.yaml:7: slurm.memory: .*unit", "slurm: {memory: 64}"),
    "GPU type without GPUs": Mistake(r"run.yaml:7: slurm.gpu_type", "slurm: {gpu_type: a100}"),
    "more ranks than GPUs": Mistake(
        r"run.yaml:8: engine.ranks_per_node: 8 ranks cannot share 4",
        "slurm: {gpus_per_node: 4}\nengine: {ranks_per_node: 8}",
    ),
    "merge on a GPU it lacks": Mistake(
        r"run.yaml:8: merge.device: needs a GPU", "slurm: {}\nmerge: {device: cuda}"
    ),
    "percent in output": Mistake(r"command line: output: .*%", "slurm: {}", "output=run-%j"),
    "no Slurm here": Mistake(r"run.yaml:7: slurm: sbatch is not on the PATH", "slurm: {}"),
    "unset variable": Mistake(r"output: .*NO_SCRATCH is not set", overrides="output=$NO_SCRATCH/a"),
    "output is a file": Mistake(r"run.yaml:1: output: .*not a folder", files={"run": ""}),
    "output not writable": Mistake(
        r"output: you cannot write to /proc", overrides="output=/proc/a"
    ),
    "missing data": Mistake(
        r'command line: data.train: .*no such file.*"train.jsonl"',
        overrides="data.train=trian.jsonl",
    ),
    "glob without a match": Mistake(r"run.yaml:7: data.eval: .*matches no", "  eval: test-*.csv"),
    "empty data": rows(r"train.jsonl: .*no rows", ""),
    "broken JSON": rows(r"train.jsonl:3: .*JSON", ROW * 2 + '{"prompt": "Hi",\n' + ROW),
    "misspelt role": rows(
        r'train.jsonl:2: .*"asistant".*"assistant"',
        chat("user", "assistant") + chat("user", "asistant"),
    ),
    "unknown columns": rows(r"(?s)train.jsonl:1: .*query.*columns", '{"query": "a", "reply": "b"}'),
    "row without an answer": rows(r"train.jsonl:2: .*completion", ROW + '{"prompt": "Hi"}\n'),
    "cache not writable": Mistake(r"data.cache: you cannot write", overrides="data.cache=/proc/a"),
    "merge on a GPU here": Mistake(r"run.yaml:7: merge.device: .*no GPU", "merge: {device: cuda}"),
    "missing model": Mistake(r"model.name: there is no folder", overrides="model.name=./bsae"),
    "unfinished download": Mistake(
        r"model.name: .*cut short", base={}, files={"base/model.safetensors": "0" * 99}
    ),
    "base stored quantized": Mistake(
        r"model.name: .*stored quantized \(awq\).*model.quantize",
        base={"quantization_config": {"quant_method": "awq"}},
    ),
    "longer than the model": Mistake(r"run.yaml:7: data.max_length: .*2048", "  max_length: 4096"),
    "QLoRA under ZeRO-3": Mistake(
        r"model.quantize: does not work with zero3", "engine: {type: zero3}", "model.quantize=nf4"
    ),
    "int8 under FSDP": Mistake(
        r"model.quantize: does not work with fsdp",
        overrides="model.quantize=int8 engine.config=a.yaml",
        files={"a.yaml": "distributed_type: FSDP"},
    ),
    "model as first adapter": Mistake(
        r"run.yaml:7: adapter.init_from: .*not a PEFT adapter",
        "adapter: {init_from: base}",
        base={},
    ),
    "missing engine file": Mistake(
        r"run.yaml:7: engine.config: .*ds.json", "engine: {config: ds.json}"
    ),
    "ZeRO stage 4": Mistake(
        r"ds.json:2: stage: must be one of",
        "engine: {config: ds.json}",
        files={"ds.json": '{"zero_optimization":\n  {"stage": 4}}'},
    ),
}

WITH_TORCH = {
    "misspelt PEFT key": Mistake(
        r'run.yaml:8: adapter.alpha: .*"lora_alpha"', "adapter:\n  alpha: 8"
    ),
    "one wrong target": Mistake(
        r'run.yaml:8: adapter.target_modules: "vproj" matches nothing. Did you mean "v_proj"',
        "adapter:\n  target_modules: [q_proj, vproj]",
    ),
    "targets as one text": Mistake(
        r"run.yaml:8: adapter.target_modules: .*list", "adapter:\n  target_modules: q_proj,v_proj"
    ),
    "wrong module to save": Mistake(
        r'run.yaml:7: adapter.modules_to_save: "lmhead" .*"lm_head"',
        "adapter: {modules_to_save: [lmhead]}",
    ),
    "wrong rank pattern": Mistake(
        r'run.yaml:7: adapter.rank_pattern: "query"', "adapter: {rank_pattern: {query: 4}}"
    ),
    "every answer cut off": Mistake(r"run.yaml:5: data.train: .*max_length", "  max_length: 8"),
    "not a language model": Mistake(r"model.name: .*cannot build", base={"model_type": "vit"}),
    "an encoder": Mistake(r"model.name: .*is an encoder", base={"model_type": "bert"}),
    "untrusted code": Mistake(
        r"model.trust_remote_code: .*set this to true",
        base={"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}},
    ),
    "misspelt ZeRO key": Mistake(
        r'run.yaml:7: engine.config: .*overlap_com .*"overlap_comm"',
        "engine: {config: ds.json}",
        files={"ds.json": '{"zero_optimization": {"stage": 3, "overlap_com": true}}'},
    ),
}
