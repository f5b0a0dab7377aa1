from tests.series.story import story  # noqa: F401
