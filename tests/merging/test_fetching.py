from launcher.models import hub
from tests.checks.test_hub import FILES, WEIGHTS, server  # noqa: F401


def test_an_encoders_modules_are_fetched_with_it(server, monkeypatch):  # noqa: F811
    monkeypatch.setitem(FILES, "2_Dense/model.safetensors", WEIGHTS)
    assert (hub.pin("owner/open").path / "2_Dense/model.safetensors").read_bytes() == WEIGHTS
