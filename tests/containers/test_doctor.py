"""`doctor` from the small install, with its ranks in a real image."""

import sys

import pytest

from launcher.doctor.report import NEEDS
from tests.doctor.conftest import Doctor
from tests.driver import ROOT


@pytest.mark.slurm
@pytest.mark.slow
def test_doctor_passes_in_an_image(tmp_path, small, cluster, apptainer):
    doctor, python = Doctor(tmp_path), [*apptainer.prefix, "env", f"PYTHONPATH={ROOT}"]
    config = doctor.config(slurm={"nodes": 2, "python": [*python, sys.executable]})
    checks = doctor(config, code=0, cluster=cluster, python=[small], env={"PYTHONPATH": ""})
    assert doctor.having("ok") == list(NEEDS)
    assert "the small install" in checks["login"]["message"]


def test_the_small_install_cannot_try_this_machine(tmp_path, small):
    doctor = Doctor(tmp_path)
    doctor(code=2, python=[small], env={"PYTHONPATH": ""})
    assert "give a config with `slurm:`" in doctor.report["errors"][0]
