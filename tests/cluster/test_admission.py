from importlib.machinery import ModuleSpec

import pytest

from launcher.cluster import admission, gpus
from launcher.config.slurm import SlurmConfig
from launcher.errors import InputError


@pytest.mark.parametrize(
    ("cuda", "settings", "outcome"),
    [
        (None, {"gpus_per_node": 1}, "refused"),
        (None, {"gpus_per_node": 1, "setup": ["module load pytorch"]}, "warned"),
        (None, {"gpus_per_node": 1, "python": "/other/python"}, "queued"),
        (None, {}, "queued"),
        ("12.8", {"gpus_per_node": 1}, "queued"),
    ],
)
def test_a_job_that_torch_cannot_run_is_not_queued(tmp_path, monkeypatch, cuda, settings, outcome):
    (tmp_path / "version.py").write_text(f"__version__ = '2.13.0'\ncuda = {cuda!r}\nhip = None")
    torch = ModuleSpec("torch", None, origin=str(tmp_path / "a.py"))
    monkeypatch.setattr(gpus, "find_spec", lambda _: torch)
    resources = SlurmConfig.model_validate(settings)
    assert bool(admission.gpu_build_warnings(resources)) == (outcome != "queued")
    if outcome == "refused":
        with pytest.raises(InputError, match=r"torch 2\.13\.0, which is built without"):
            admission.require_gpu_build(resources)
    else:
        admission.require_gpu_build(resources)
