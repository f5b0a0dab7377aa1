"""A manifest tells our files from others, and is quick about it."""

import os
import shutil

import pytest

from launcher import atomic, manifest
from tests import damage


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out/inner").mkdir(parents=True)
    for name in ("large", "inner/small"):
        (tmp_path / "out" / name).write_text(name * (100 if name == "large" else 1))
    return tmp_path / "out"


def test_a_large_file_is_read_again_only_once_it_was_touched(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "ALWAYS_HASHED", 100)
    manifest.write(folder, "test")
    digest, read = manifest.digest, []
    monkeypatch.setattr(manifest, "digest", lambda path: read.append(path.name) or digest(path))
    copy = shutil.copytree(folder, tmp_path / "copy")
    for place, times in [(folder, 0), (copy, 1), (copy, 1)]:
        assert manifest.holds(place, manifest.read(place))
        assert read.count("large") == times

    before = (folder / "large").stat()
    while (folder / "large").stat().st_ctime_ns == before.st_ctime_ns:
        damage.zero_inside(folder / "large")
    os.utime(folder / "large", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert manifest.changed(folder, manifest.read(folder)) == ["large"]


def test_removal_passes_through_no_link(folder, tmp_path):
    written = manifest.write(folder, "test")
    (folder / "inner").symlink_to((folder / "inner").rename(tmp_path / "moved"))
    (folder / "empty").mkdir()
    (tmp_path / "link").symlink_to(folder)
    assert manifest.survey(folder, written).foreign == ["inner", "empty/"]
    manifest.remove(tmp_path / "link", written.files)
    assert (folder / "large").exists()
    manifest.remove(folder, written.files)
    assert sorted(path.name for path in folder.iterdir()) == ["empty", "inner"]
    assert (tmp_path / "moved/small").exists()


def test_a_manifest_that_reaches_outside_its_folder_is_void(folder):
    manifest.write(folder, "test")
    file = folder / manifest.NAME
    file.write_text(file.read_text().replace('"large"', '"../large"'))
    assert manifest.read(folder) is None


def test_only_our_own_leftovers_are_taken_for_such(tmp_path):
    ours = atomic.partial_path(tmp_path / "a[1]")
    for path in (ours, tmp_path / ".a[1].old.partial", tmp_path / ".notes.partial"):
        path.mkdir()
    assert atomic.leftovers(tmp_path / "a[1]") == list(tmp_path.glob(atomic.PARTIAL)) == [ours]
