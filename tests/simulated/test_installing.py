"""Where the device cannot be simulated, the reason is given."""

import pytest
import torch

from tests import simulated
from tests.simulated import library


def test_a_build_for_gpus_is_refused_with_the_reason(monkeypatch, tmp_path):
    (tmp_path / "version.py").write_text("__version__ = '2.9.1+cu128'\ncuda = '12.8'\nhip = None")
    monkeypatch.setattr(library, "_torch_folder", lambda: tmp_path)
    with pytest.raises(RuntimeError, match=r"2\.9\.1\+cu128 is a build for GPUs.*a CPU build"):
        library.built()


def test_another_source_or_torch_is_built_anew(monkeypatch, tmp_path):
    paths = {library._path()}
    (tmp_path / "device.cpp").write_text("// Another.")
    monkeypatch.setattr(library, "SOURCES", [tmp_path / "device.cpp"])
    paths.add(library._path())
    monkeypatch.setattr(library, "_torch_build", lambda: {"__version__": "3", "git_version": ""})
    assert len(paths | {library._path()}) == 3


def test_it_is_too_late_once_torch_is_imported():
    with pytest.raises(RuntimeError, match="before torch is imported"):
        simulated.install()
    assert not torch.cuda.is_available()
