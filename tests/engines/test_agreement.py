"""Every engine and layout gives the result of plain transformers and PEFT."""

import pytest

from tests.training import runs

pytestmark = pytest.mark.ranks
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def expected(llama, tmp_path_factory):
    return runs.by_reference(runs.new_run(tmp_path_factory.mktemp("reference"), llama))


@pytest.mark.parametrize(
    ("engine", "ranks"),
    [
        ("ddp", 1),
        *[(engine, ranks) for engine in ("ddp", "fsdp", "zero3") for ranks in (2, 3)],
        pytest.param("fsdp", 1, marks=slow),
        pytest.param("zero3", 1, marks=slow),
    ],
)
def test_result_does_not_depend_on_engine_or_ranks(engine, ranks, llama, expected, tmp_path):
    run = runs.new_run(tmp_path, llama)
    assert runs.train(run, engine, ranks)
    runs.assert_matches_reference(run, expected)
