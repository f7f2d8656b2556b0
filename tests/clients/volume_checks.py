"""What holds for a tenant's volume wherever it is stored. The server's `volume_size` must be 8 MiB."""

import io
import os

import pytest
from e2b import VolumeException, VolumePathNotFoundException

MIB = 1 << 20


def check_files(volume):
    """Leaves the volume empty."""

    def paths(path, **more):
        return [entry.path for entry in volume.list(path, **more)]

    content = os.urandom(5 * MIB)
    entry = volume.write_file("/deep/er/naïve & odd.bin", io.BytesIO(content))
    assert (entry.name, entry.type, entry.size, entry.mode) == ("naïve & odd.bin", "file", 5 * MIB, 0o644)
    assert volume.read_file(entry.path, format="bytes") == content
    for size in [4 * MIB, 9 * MIB]:
        with pytest.raises(VolumeException, match="507.*quota of 8"):
            volume.write_file("/more", iter_bytes(size) if size < 8 * MIB else bytes(size))
    assert not volume.exists("/more")

    volume.write_file("run.sh", "old", mode=0o755)
    assert volume.write_file("run.sh", "new").mode == 0o755
    with pytest.raises(VolumeException, match="409"):
        volume.write_file("run.sh", "newer", force=False)
    assert (volume.read_file("/run.sh"), volume.update_metadata("run.sh", mode=0o644).mode) == ("new", 0o644)
    volume.write_file("deep/empty", "")
    assert volume.read_file("deep/empty") == ""

    with pytest.raises(VolumePathNotFoundException):
        volume.make_dir("/a/b")
    assert [volume.make_dir("/a/b", force=True).type for _ in range(2)] == ["directory"] * 2
    for attempt, cause in [
        (lambda: volume.make_dir("/a/b"), "409"),
        (lambda: volume.write_file("/a", "x"), "409"),
        (lambda: volume.write_file("/run.sh/x", "x"), "409"),
        (lambda: volume.read_file("/a"), "409"),
        (lambda: volume.read_file("/a/../../other"), r"no `\.\.`"),
        (lambda: volume.remove("/"), "root"),
        (lambda: volume.make_dir("/closed", mode=0o300), "read and enter"),
        (lambda: volume.update_metadata("/a", uid=0), "keeps no owners"),
    ]:
        with pytest.raises(VolumeException, match=cause):
            attempt()
    assert paths("/") == ["/a", "/deep", "/run.sh"]
    assert paths("/deep", depth=2) == ["/deep/empty", "/deep/er", entry.path]

    for path in ["/a/b", "/a", "/deep", "/run.sh"]:
        volume.remove(path)
    volume.write_file("/more", bytes(4 * MIB))
    volume.remove("/more")
    assert paths("/") == []


def iter_bytes(size):
    """A file whose length the SDK does not announce."""
    return io.TextIOWrapper(io.BytesIO(b"x" * size))
