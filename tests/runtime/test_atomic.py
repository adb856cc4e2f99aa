import errno
import os
import stat
import sys

import pytest

from atlasweave.runtime.atomic import published

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot sync a folder")


def test_every_name_on_the_way_to_a_published_file_is_synced(tmp_path, monkeypatch):
    destination = tmp_path / "new" / "group"
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, destination.exists()))
    )
    with published(destination) as draft:
        draft.mkdir()
        (draft / "file").write_text("text")
    before = [(path.stat().st_ino, False) for path in (destination / "file", destination)]
    after = [(path.stat().st_ino, True) for path in (destination.parent, tmp_path)]
    assert synced == before + after


def fail_on_folders(monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_file_system_that_cannot_sync_folders_is_written_to(tmp_path, monkeypatch):
    fail_on_folders(monkeypatch, errno.EINVAL)
    with published(tmp_path / "file") as draft:
        draft.write_text("text")
    assert (tmp_path / "file").read_text() == "text"


def test_a_failing_disk_is_not_hidden(tmp_path, monkeypatch):
    fail_on_folders(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"), published(tmp_path / "file") as draft:
        draft.write_text("text")
