import pytest

from tests.driver import Run


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, llama):
    """One process, which nothing interrupts."""
    run = Run(tmp_path_factory.mktemp("undisturbed"), llama, merge=True)
    run.result = run.submit()
    return run
