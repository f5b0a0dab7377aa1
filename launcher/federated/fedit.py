"""A copy of a round in FedIT's layout, whose rounds count from 0."""

import io
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from launcher import atomic
from launcher.runs.folder import RunFolder
from launcher.training.adapter import CONFIG, WEIGHTS


def write_round(run: RunFolder, number: int, clients: list[str]) -> None:
    target, adapter = run.fedit / str(number - 1), run.rounds.adapter(number)
    for earlier in [target, *run.fedit.glob(atomic.PARTIAL)]:
        shutil.rmtree(earlier, ignore_errors=True)
    with atomic.new_folder(target) as folder:
        _pickle(adapter, folder / "adapter_model.bin")
        for name in clients:
            own = folder / f"local_output_{name}" / "pytorch_model.bin"
            _pickle(run.rounds.clients(number) / name, own)
    atomic.write_text(run.fedit / CONFIG, (adapter / CONFIG).read_text(encoding="utf-8"))


def _pickle(adapter: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    # Writing by itself, torch would turn a full disk into a RuntimeError.
    torch.save(load_file(adapter / WEIGHTS), content := io.BytesIO())
    target.write_bytes(content.getbuffer())
