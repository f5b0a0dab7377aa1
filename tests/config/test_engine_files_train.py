"""Presets and people's own engine files train, to the result of one plain process."""

import pytest

from launcher.config.engine_file import presets
from tests.driver import Run

pytestmark = [pytest.mark.slow, pytest.mark.ranks]


@pytest.fixture(scope="module")
def plain(tmp_path_factory, llama):
    run = Run(tmp_path_factory.mktemp("plain"), llama, steps=3)
    run.submit()
    return run


def assert_trains_like(plain, file, folder, model):
    run = Run(folder, model, steps=3, engine={"config": str(file), "ranks_per_node": 2})
    run.submit()
    run.assert_ends_like(plain)


@pytest.mark.parametrize("name", presets())
def test_a_preset_trains(name, plain, llama, tmp_path):
    assert_trains_like(plain, name, tmp_path, llama)


@pytest.mark.parametrize("kind", ["deepspeed", "accelerate"])
def test_files_of_other_projects_train_as_they_are(kind, real_data, plain, llama, tmp_path):
    files = sorted((real_data / "configs" / kind).iterdir())
    assert files
    for file in files:
        assert_trains_like(plain, file, tmp_path / file.stem, llama)
