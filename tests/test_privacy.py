import stat

import pytest

from launcher import atomic
from launcher.privacy import Readers


@pytest.mark.parametrize(
    ("folder_mode", "file_mode", "expected"),
    [
        (0o755, 0o644, 0o644),
        (0o711, 0o644, 0o644),
        (0o755, 0o640, 0o640),
        (0o755, 0o600, 0o600),
        (0o755, 0o604, 0o600),
        (0o750, 0o644, 0o640),
        (0o700, 0o644, 0o600),
    ],
)
def test_copy_is_no_more_readable_than_its_source(tmp_path, folder_mode, file_mode, expected):
    (tmp_path / "data").mkdir()
    (source := tmp_path / "data" / "rows").touch()
    source.chmod(file_mode)
    source.parent.chmod(folder_mode)
    copy = tmp_path / "copy"
    atomic.write_bytes(copy, b"", Readers.of([source], copy))
    assert stat.S_IMODE(copy.stat().st_mode) == expected


def test_copy_takes_the_sources_group_and_two_groups_make_it_private(tmp_path):
    import os

    sources = [tmp_path / "a", tmp_path / "b"]
    for group, source in enumerate(sources, 4000):
        source.touch(0o640)
        os.chown(source, -1, group)
    for count, expected in ((1, (0o640, 4000)), (2, (0o600, os.getgid()))):
        copy = tmp_path / f"copy-{count}"
        atomic.write_bytes(copy, b"", Readers.of(sources[:count], copy))
        assert (stat.S_IMODE(copy.stat().st_mode), copy.stat().st_gid) == expected
