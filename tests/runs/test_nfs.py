"""What NFS does to a reader on another host. There is no NFS here, so its errors are injected."""

import errno
from pathlib import Path

import pytest

from launcher.runs import stored
from tests.runs.recorded import recorded


@pytest.mark.parametrize(("failures", "works"), [(2, True), (99, False)])
def test_a_record_that_is_replaced_while_it_is_read(tmp_path, monkeypatch, failures, works):
    run, read, tries = recorded(tmp_path), Path.read_bytes, iter(range(99))

    def stale(path):
        if next(tries) < failures:
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", stale)
    monkeypatch.setattr(stored.time, "sleep", lambda _: None)
    if works:
        assert run.record("train").state == "stopped"
    else:  # Taking the record for missing would make the stage look as if it had not begun.
        with pytest.raises(OSError, match="Stale"):
            run.record("train")


def test_the_cancel_marker_is_found_though_its_name_is_remembered_as_missing(tmp_path, monkeypatch):
    run = recorded(tmp_path / "run")
    assert not run.is_cancelled()
    run.cancel_marker.touch()
    monkeypatch.setattr(Path, "exists", lambda *_, **__: False)
    assert run.is_cancelled()
    run.path.rename(tmp_path / "moved")
    assert not run.is_cancelled()
