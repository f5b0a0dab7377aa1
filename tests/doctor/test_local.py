"""`doctor` on this machine, and the verdicts that a sound one never gives."""

import math
import os
from dataclasses import replace

import pytest

from launcher.cli.app import main
from launcher.doctor.network import binding
from launcher.doctor.reference import Curve
from launcher.doctor.report import NEEDS, OF_SLURM
from launcher.doctor.training import compared

EXPECTED = Curve([5.8, 5.5], [2.0, 1.9], 5.0)

BROKEN_FSDP = """
import sys

class Finder:
    def find_spec(self, name, *_):
        if name == "launcher.engines.fsdp":
            raise ImportError("this build has no FSDP")

sys.meta_path.insert(0, Finder())
"""


@pytest.mark.ranks
@pytest.mark.slow
def test_this_machine_passes_without_a_config_and_in_half_precision(doctor):
    checks = doctor("engine.ranks_per_node=2", "model.dtype=bfloat16", code=0)
    assert doctor.having("ok") == [name for name in NEEDS if name not in OF_SLURM]
    assert checks["zero3"]["figures"]["dtype"] == "bfloat16"
    assert list(doctor.folder.rglob("*")) == [doctor.shared]


@pytest.mark.ranks
@pytest.mark.slow
def test_the_other_engines_are_tried_after_one_has_failed(doctor):
    (doctor.folder / "sitecustomize.py").write_text(BROKEN_FSDP)
    path = os.pathsep.join([str(doctor.folder), os.environ.get("PYTHONPATH", "")])
    checks = doctor(code=1, env={"PYTHONPATH": path})
    assert doctor.having("failed") == ["fsdp"]
    assert not doctor.having("not_run")
    assert "this build has no FSDP" in checks["fsdp"]["message"]
    assert "engine.type" in checks["fsdp"]["fix"]
    assert "Traceback" in doctor.logs()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("slurm: {nodez: 2}", "slurm.nodez: is not a known key"),
        ("model: gpt2", "model: must be a section"),
        ("slurm: {setup: ['if true']}", "entry 1 is not a complete shell command"),
    ],
)
def test_a_bad_config_is_exit_code_2(text, problem, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "site.yaml"])
    assert problem in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("change", "in_float32", "in_bfloat16"),
    [
        ({}, "ok", "ok"),
        ({"losses": [5.8, 5.501]}, "failed", "ok"),
        ({"losses": [5.8, math.nan]}, "failed", "failed"),
        ({"grad_norms": [4.0, 3.8]}, "failed", "failed"),  # summed over ranks, and not averaged
        ({"final_loss": 5.8}, "failed", "failed"),  # the adapter was saved untrained
    ],
)
def test_an_engine_passes_only_if_it_follows_plain_peft(change, in_float32, in_bfloat16):
    found = replace(EXPECTED, **change)
    assert compared("ddp", found, EXPECTED, "float32").status == in_float32
    assert compared("ddp", found, EXPECTED, "bfloat16").status == in_bfloat16


@pytest.mark.parametrize(
    ("second", "status"),
    [({"id": "b"}, "ok"), ({}, "failed"), ({"id": "b", "gpu": "V100"}, "warning")],
)
def test_every_rank_must_have_a_gpu_of_its_own(second, status):
    first = {"node": "node1", "id": "a", "gpu": "A100"}
    assert binding([first, first | second]).status == status
