import pytest

from tests import tiny


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run full matrices and real models")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("llama"))
