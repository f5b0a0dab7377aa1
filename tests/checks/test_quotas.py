import errno
import os
from types import SimpleNamespace

import psutil
import pytest

from launcher.checks import disk
from launcher.errors import InputError

NO_LIMIT = "8 0 0 - 8 0 0 -"


@pytest.fixture
def lustre(tmp_path, monkeypatch):
    """There is no Lustre here. This `lfs` prints what sites' guides show of the real one."""
    mount = SimpleNamespace(mountpoint=str(tmp_path), fstype="lustre")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    monkeypatch.setenv("PATH", str(tmp_path))

    def with_rows(u=NO_LIMIT, g=NO_LIMIT, p=NO_LIMIT):
        rows = "".join(f"-{k}) row='{row}';; " for k, row in {"u": u, "g": g, "p": p}.items())
        (tmp_path / "lfs").write_text(
            f"""#!/bin/sh
            case $2 in -d) echo " 110255 P $3"; exit;; {rows} esac
            echo "Disk quotas for prj $3 (pid $3):"
            echo "  Filesystem  kbytes   quota   limit   grace   files   quota   limit   grace"
            echo "$4"; echo "        $row"; echo "pid $3 is using default file quota setting"
            """
        )
        (tmp_path / "lfs").chmod(0o755)

    return with_rows


@pytest.mark.parametrize(
    ("flag", "owner"), [("u", "user"), ("g", "group"), ("p", "project 110255")]
)
def test_a_run_must_fit_the_hard_limit_of_each_lustre_quota(tmp_path, lustre, flag, owner):
    lustre(**{flag: "3072* 2048 4096 6d23h 48 0 0 -"})
    disk.require_room(tmp_path / "run", 2**20)
    with pytest.raises(InputError, match=rf"output: .* but the quota of {owner}.* has 1(\.0)? MiB"):
        disk.require_room(tmp_path / "run", 2**20 + 1)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "checkpoint").write_text("saved")
    disk.require_room(tmp_path / "run", 2**20 + 1)


def test_a_quota_on_files_counts_too(tmp_path, lustre):
    lustre(p="8 0 0 - 99995 0 100000 -")
    with pytest.raises(InputError, match="allows only 5 more files"):
        disk.require_room(tmp_path / "run", 1)


def test_an_lfs_that_is_missing_or_unsure_refuses_nothing(tmp_path, lustre):
    disk.require_room(tmp_path / "run", 2**20)
    lustre(u="[4096] 0 4096 - [8] 0 0 -")
    disk.require_room(tmp_path / "run", 2**20)


def test_a_spent_quota_is_found_on_any_disk(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    disk.require_room(tmp_path / "run", 1)
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(InputError, match=r"output: no file can be written in .*quota exceeded"):
        disk.require_room(tmp_path / "run", 1)
    assert not list(tmp_path.iterdir())
