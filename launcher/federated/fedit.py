"""A copy of a round in FedIT's layout, whose rounds count from 0."""

import shutil

from launcher import atomic
from launcher.runs.folder import RunFolder
from launcher.training.adapter import CONFIG, pickle_adapter


def write_round(run: RunFolder, number: int, clients: list[str]) -> None:
    target, adapter = run.fedit / str(number - 1), run.rounds.adapter(number)
    for earlier in [target, *run.fedit.glob(atomic.PARTIAL)]:
        shutil.rmtree(earlier, ignore_errors=True)
    with atomic.new_folder(target) as folder:
        pickle_adapter(adapter, folder / "adapter_model.bin")
        for name in clients:
            own = folder / f"local_output_{name}" / "pytorch_model.bin"
            pickle_adapter(run.rounds.clients(number) / name, own)
    atomic.write_text(run.fedit / CONFIG, (adapter / CONFIG).read_text(encoding="utf-8"))
