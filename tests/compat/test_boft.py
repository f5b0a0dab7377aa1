import peft
import torch
from peft.tuners.boft import layer

from launcher.compat.boft import do_without_extension


def test_boft_compiles_nothing_and_computes_on_a_cpu(monkeypatch):
    attempts = []
    monkeypatch.setattr(layer, "_FBD_CUDA", None)
    monkeypatch.setattr(
        "torch.utils.cpp_extension.load", lambda **_: attempts.append(1) or object()
    )
    do_without_extension()
    config = peft.BOFTConfig(target_modules="0", boft_block_size=4, init_weights=False)
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), config)
    inputs = torch.randn(2, 8)
    torch.testing.assert_close(model(inputs), model.merge_and_unload()(inputs))
    assert not attempts
