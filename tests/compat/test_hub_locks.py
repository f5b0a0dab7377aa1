"""huggingface_hub still takes its lock where launcher/compat/hub_locks.py replaces it."""

import errno
import fcntl

import pytest
from huggingface_hub import file_download, hf_hub_download

from launcher.artifacts import hub
from tests.checks.test_hub import NEEDED
from tests.hub import contents, server  # noqa: F401
from tests.test_locks import flock_with


@pytest.mark.parametrize("number", [524, errno.ENOLCK])
def test_a_model_is_downloaded_where_the_library_alone_fails(server, monkeypatch, number):  # noqa: F811
    server.add("owner/open", NEEDED)
    monkeypatch.setattr(file_download, "WeakFileLock", file_download.WeakFileLock)
    monkeypatch.setattr(fcntl, "flock", flock_with(number))
    with pytest.raises(OSError, match=f"Errno {number}"):
        hf_hub_download("owner/open", "config.json")
    assert contents(hub.pin("owner/open").path) == NEEDED
