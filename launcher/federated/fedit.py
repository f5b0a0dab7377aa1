"""A copy of a round in FedIT's layout, whose rounds count from 0."""

from launcher import atomic, manifest
from launcher.federated.store import Store
from launcher.training.adapter import CONFIG, pickle_adapter


def write_round(store: Store, number: int, clients: list[str]) -> None:
    run = store.run
    target, adapter = run.fedit / str(number - 1), run.rounds.adapter(number)
    store.make_room(target)
    with atomic.new_folder(target) as folder:
        pickle_adapter(adapter, folder / "adapter_model.bin")
        for name in clients:
            own = folder / f"local_output_{name}" / "pytorch_model.bin"
            pickle_adapter(run.rounds.clients(number) / name, own)
        manifest.write(folder, "fedit")
    config, settings = run.fedit / CONFIG, (adapter / CONFIG).read_bytes()
    if not config.is_file() or config.read_bytes() != settings:
        store.make_room(config)
        atomic.write_bytes(config, settings)
