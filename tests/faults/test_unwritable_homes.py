"""Homes that are full or read-only: all that only reads still works, and `prune` makes room."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv.store import pruning, relocation
from mcp_evalenv.store.home import Home

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's namespaces")


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    """A home that was closed, and one whose second run is only in the WAL, as after a kill."""
    root = tmp_path_factory.mktemp("homes")
    script = Path(__file__).with_name("unwritable_homes.py")
    if subprocess.run(["sh", "-c", "unshare -rm mount -t tmpfs none /mnt"], capture_output=True).returncode:
        pytest.skip("this kernel gives no mount namespace")
    done = subprocess.run(["unshare", "-rm", sys.executable, script, root], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads((root / "seen.json").read_text())


@pytest.mark.parametrize("left", ["closed", "wal", "wal and index"])
@pytest.mark.parametrize("disk", ["read-only", "full"])
def test_commands_that_read_say_what_they_say_on_a_sound_home(homes, disk, left):
    seen = homes[f"{disk}, {left}"]
    assert seen["read"] == {line: homes["sound"][line] for line in seen["read"]}
    assert {command for command, (code, _) in seen["read"].items() if code} == {"audit LOST"}
    assert seen["read"]["audit LOST"][0] == 3
    # A full disk may still have room inside an old WAL.
    assert seen["write"][0] == 2 or (disk, left) == ("full", "wal and index")


@pytest.mark.parametrize("left", ["closed", "wal", "wal and index"])
def test_prune_frees_a_full_home_and_keeps_the_rest(homes, left):
    seen = homes[f"full, {left}"]
    assert [code for code, _ in seen["after"]] == [0, 0]
    assert seen["freed"] > 50_000
    assert seen["runs"] == 1
    assert seen["spare"] == []


def test_a_snapshot_sees_what_is_written_later(ledger, monkeypatch):
    first = ledger.start()
    ledger.manager.home.store.close()
    reader = Home(ledger.home)
    monkeypatch.setattr(reader.store, "_open", lambda or_snapshot: reader.store._open_snapshot())
    assert [row.id for row, _ in reader.attempts.newest()] == [first.id]
    second = ledger.start()
    assert [row.id for row, _ in reader.attempts.newest()] == [second.id, first.id]


def test_a_home_is_whole_if_prune_dies_while_it_writes_the_store_back(home, tmp_path, monkeypatch):
    for _ in range(2):
        mcp_evalenv.run(
            {"environments": ["refunds"], "agents": ["reference"], "cases": ["damaged-item"]}, home=tmp_path / "made"
        )
    shutil.copytree(tmp_path / "made", home)
    (spare := tmp_path / "spare").mkdir()
    monkeypatch.setenv("TMPDIR", str(spare))
    monkeypatch.setattr(relocation, "_free", lambda folder: 0 if folder == home else 2**40)
    stored, criteria, sync = Home(home), pruning.Criteria(keep=1), relocation._sync

    def die(*paths):
        if paths == (home,):
            (home / ".store.db.old").write_bytes(b"half")
            raise KeyboardInterrupt
        sync(*paths)

    monkeypatch.setattr(relocation, "_sync", die)
    with pytest.raises(KeyboardInterrupt):
        pruning.prune(stored, criteria, pruning.plan_pruning(stored, criteria))
    assert stored.store.path.is_symlink()
    assert len(stored.runs.newest()) == 1
    monkeypatch.setattr(relocation, "_sync", sync)
    relocation.finish_relocation(stored)
    assert not stored.store.path.is_symlink()
    assert (len(stored.runs.newest()), list(spare.iterdir())) == (1, [])
