"""`merge` beside PEFT's `merge_and_unload` plus `save_pretrained`, as whole processes.

    python -m benchmarks.merge SCRATCH [--pairs 3] [--outputs FOLDER]
    python -m benchmarks.merge SCRATCH --depth

The model has the shapes of Llama 3.2 3B and random bfloat16 weights; the adapter is a LoRA of
rank 16 on every linear layer. Both stay in SCRATCH (7 GB, and as much again while measuring).
A plain copy of the base's files, by `cp`, shows what reading and writing alone take.
`--outputs` has all of them write elsewhere: in /dev/shm, no disk is measured.
`--depth` measures the merge's memory at 2 and at 20 layers. Its vocabulary keeps both models
above 1B parameters, below which a merge also loads the model to compare logits.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEER = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM
base, adapter, output = sys.argv[1:]
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
model.merge_and_unload().save_pretrained(output)
"""
IMPORTS = "from peft import PeftModel; from transformers import AutoModelForCausalLM"


def build(folder: Path, layers: int, vocabulary: int) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    from launcher.config.merge import MergeConfig
    from launcher.merging.tensors import Spec, blocks, create_weights

    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=24,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    config.save_pretrained(folder / "base")
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    layout = {name: Spec(torch.bfloat16, tuple(p.shape)) for name, p in model.named_parameters()}
    torch.manual_seed(0)
    # Drawing every value would take longer than the merge.
    pool = torch.randn(2**24).mul_(0.02).bfloat16()
    for target in create_weights(folder / "base", layout, MergeConfig()).values():
        for rows in blocks(target.shape):
            shape = torch.Size([rows.stop - rows.start, *target.shape[1:]])
            values = pool[torch.randint(len(pool) - shape.numel(), ()) :][: shape.numel()]
            target.write(rows.start, values.view(shape))
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(model, lora)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    state = {name: 0.01 * torch.randn(p.shape) for name, p in trained.items()}
    model.save_pretrained(folder / "adapter", state_dict=state, save_embedding_layers=False)


def prepared(scratch: Path, layers: int, vocabulary: int) -> Path:
    folder = scratch / f"layers-{layers}"
    if not (folder / "adapter" / "adapter_config.json").exists():
        # In a process of its own: a child's peak memory starts at its parent's.
        command = [sys.executable, __file__, str(folder), "--build", str(layers), str(vocabulary)]
        subprocess.run(command, check=True)
    return folder


def measure(arguments: list[str | Path]) -> tuple[float, float, float]:
    """Seconds, processor seconds, and the peak resident memory in MiB."""
    os.sync()
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([sys.executable, *arguments], **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {process.args}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def warm(folder: Path) -> None:
    """Both sides find their inputs in the page cache."""
    for path in folder.glob("*/*.safetensors"):
        with path.open("rb") as file:
            while file.read(2**22):
                pass


def ours(folder: Path, output: Path) -> dict[str, float]:
    warm(folder)
    paths = [folder / "adapter", "--base", folder / "base", "--output", output]
    seconds, cpu, memory = measure(["-m", "launcher", "merge", *paths])
    report = json.loads((output / "merge_report.json").read_text())
    shutil.rmtree(output)
    verification = sum(value for name, value in report["seconds"].items() if name != "merge")
    return {
        "ours s": seconds,
        "of which verification s": verification,
        "ours CPU s": cpu,
        "ours MiB": memory,
    }


def peer(folder: Path, output: Path) -> dict[str, float]:
    warm(folder)
    seconds, cpu, memory = measure(["-c", PEER, folder / "base", folder / "adapter", output])
    # Ours ends only once its output is on the disk. PEFT leaves that to the system.
    started = time.perf_counter()
    os.sync()
    flush = time.perf_counter() - started
    shutil.rmtree(output)
    return {"peer s": seconds, "peer's flush s": flush, "peer CPU s": cpu, "peer MiB": memory}


def copy(folder: Path, output: Path) -> dict[str, float]:
    """Every byte is copied, also on a file system that could share the blocks."""
    warm(folder)
    os.sync()
    started = time.perf_counter()
    subprocess.run(["cp", "--recursive", "--reflink=never", folder / "base", output], check=True)
    copied = time.perf_counter() - started
    subprocess.run(["sync", *output.iterdir()], check=True)
    flushed = time.perf_counter() - started
    shutil.rmtree(output)
    return {"copy s": copied, "copy with fsync s": flushed}


def show(title: str, figures: dict[str, float]) -> None:
    print(f"{title}:", ", ".join(f"{name} {x:.2f}" for name, x in figures.items()), flush=True)


def compare(folder: Path, output: Path, count: int) -> None:
    show("imports alone", dict(zip(("s", "CPU s", "MiB"), measure(["-c", IMPORTS]), strict=True)))
    pairs = []
    for pair in range(count):
        # In turns, as the second finds memory that the first has just freed, which is faster.
        first, second = (peer, ours) if pair % 2 else (ours, peer)
        row = first(folder, output) | second(folder, output) | copy(folder, output)
        row["speed-up"] = row["peer s"] / row["ours s"]
        row["without verification"] = row["peer s"] / (
            row["ours s"] - row["of which verification s"]
        )
        row["both flushed"] = (row["peer s"] + row["peer's flush s"]) / row["ours s"]
        row["memory ratio"] = row["peer MiB"] / row["ours MiB"]
        show(f"pair {pair + 1}", row)
        pairs.append(row)
    show("median", {name: statistics.median(row[name] for row in pairs) for name in pairs[0]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--outputs", type=Path)
    parser.add_argument("--depth", action="store_true")
    parser.add_argument("--build", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # Otherwise the peer may wait for the hub as it imports.
    if options.build:
        return build(options.scratch, *options.build)
    options.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.outputs or options.scratch) as name:
        output = Path(name) / "merged"
        if options.depth:
            for layers in (2, 20):
                show(f"{layers} layers", ours(prepared(options.scratch, layers, 270000), output))
        else:
            compare(prepared(options.scratch, 28, 128256), output, options.pairs)


if __name__ == "__main__":
    main()
