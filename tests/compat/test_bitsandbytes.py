"""What importing bitsandbytes may do, and what its int8 layer keeps."""

import os
import subprocess
import sys

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from launcher.models.kernels.table import fuse


@pytest.mark.parametrize("training", [True, False], ids=["a CPU's product", "a GPU's product"])
def test_an_int8_layer_drops_its_input_and_gives_the_same_gradient(training):
    from bitsandbytes.nn import Linear8bitLt

    layer = Linear8bitLt(32, 16, bias=False, has_fp16_weights=False).to("cpu").train(training)
    source = torch.randn(4, 32, requires_grad=True)

    def kept_and_gradient():
        inputs = source * 2
        storage, loss = StorageWeakRef(inputs.untyped_storage()), layer(inputs).sum()
        del inputs
        return not storage.expired(), torch.autograd.grad(loss, source)[0]

    kept, expected = kept_and_gradient()
    fuse(layer)
    still_kept, gradient = kept_and_gradient()
    assert (kept, still_kept) == (True, False)
    assert gradient.equal(expected)


@pytest.mark.parametrize("guarded", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_importing_bitsandbytes_fetches_no_kernel_and_advises_no_trust(guarded, tmp_path):
    """The import itself is shown to do both, so that the guard's case can fail."""
    (tmp_path / "kernels.py").write_text(
        "def get_kernel(*args, **options):\n"
        "    print('fetching')\n"
        "    raise ValueError('Set trust_remote_code=True')\n"
    )
    script = (
        "import ctypes; from launcher.compat.bitsandbytes import import_offline\n"
        "symbol = ctypes.CDLL.__getitem__\n"
        "ctypes.CDLL.__getitem__ = lambda library, name: (\n"
        "    (lambda: True) if name == 'has_avx512bf16_cpu' else symbol(library, name))\n"
        + ("import_offline()\n" if guarded else "")
        + "import bitsandbytes; from kernels import get_kernel"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    if guarded:
        assert done.stdout + done.stderr == ""
    else:
        assert "fetching" in done.stdout and "trust_remote_code" in done.stderr
