"""Libraries run what they find in a compile cache, so it must be the user's alone."""

import os
import stat
import tempfile
from pathlib import Path

import pytest

from launcher.cluster import environment

CACHES = ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR")


@pytest.fixture
def usual(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"launcher-{os.getuid()}"


def settled(**given):
    with environment.replaced(given):
        environment.settle_in(1)
        return {name: Path(os.environ[name]) for name in CACHES}


def private_folder(**given):
    (folder,) = {path.parent for path in settled(**given).values()}
    assert folder.lstat().st_mode == stat.S_IFDIR | 0o700
    return folder


def test_they_are_node_local_and_private_unless_the_user_set_them(usual):
    assert private_folder() == usual
    caches = settled(TRITON_CACHE_DIR="/mine")
    assert caches["TRITON_CACHE_DIR"] == Path("/mine")
    assert caches["TORCH_EXTENSIONS_DIR"].parent == usual


def test_a_readable_cache_of_an_earlier_release_is_closed_and_kept(usual):
    usual.mkdir()
    usual.chmod(0o755)
    assert private_folder() == usual


@pytest.mark.parametrize("obstacle", ["link", "dangling link", "file", "writable"])
def test_a_name_that_is_not_safe_is_left_alone_for_a_spare_one(usual, obstacle, tmp_path):
    target = tmp_path / "target"
    if obstacle == "file":
        usual.touch()
    elif obstacle == "writable":
        usual.mkdir()
        usual.chmod(0o777)
    else:
        usual.symlink_to(target)
    if obstacle == "link":
        target.mkdir()
        target.chmod(0o755)

    def modes():
        return [os.path.lexists(path) and path.lstat().st_mode for path in (usual, target)]

    before = modes()
    assert private_folder() == private_folder() == tmp_path / f"{usual.name}-1"
    assert modes() == before


def test_if_every_fixed_name_is_anothers_a_new_folder_is_made(usual, monkeypatch):
    # To a process with another uid, all that this one makes is someone else's.
    uid = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: uid)
    assert private_folder() != private_folder()


def test_what_a_parent_chose_on_another_node_is_checked_again(usual, tmp_path):
    inherited = {name: str(path) for name, path in settled().items()}
    inherited["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "torchinductor_me")
    usual.chmod(0o777)
    assert private_folder(**inherited) != usual
