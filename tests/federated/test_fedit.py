import resource

import pytest
import torch
from safetensors.torch import save_file

from launcher.errors import is_out_of_room
from launcher.federated import fedit
from launcher.federated.store import Store
from launcher.runs.folder import RunFolder


def test_running_out_of_room_is_known_as_that_and_leaves_no_round(tmp_path):
    run = RunFolder(tmp_path)
    run.rounds.adapter(1).mkdir(parents=True)
    save_file({"a": torch.ones(2**20)}, run.rounds.adapter(1) / "adapter_model.safetensors")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, usual[1]))
    try:
        with pytest.raises(OSError) as caught:
            fedit.write_round(Store(run), 1, [])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert is_out_of_room(caught.value)
    assert not list(run.fedit.iterdir())
