"""Runs commands on full and read-only homes, inside a mount namespace, and writes what they said to ROOT/seen.json."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import mcp_evalenv
from mcp_evalenv.cli import main
from mcp_evalenv.store.home import Home

root = Path(sys.argv[1])
home, made, spare = root / "home", root / "made", root / "spare"
RUN = {"environments": ["refunds"], "agents": ["reference"]}
READS = [
    "runs",
    "report latest",
    "report latest --format html --out report.html",
    "compare FIRST latest",
    "audit PASSED",
    "audit PASSED --with refunds",
    "audit LOST",
    "attempt list --json",
    "list refunds",
    "verify",
    "export latest --out run.zip",
    "export latest --format trace",
]


def forked(work):
    """So that nothing stays open, and no exit handler closes the store."""
    if not (child := os.fork()):
        code = 70
        try:
            work()
            code = 0
        except SystemExit as end:
            code = end.code or 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def command(line):
    def run():
        os.dup2(output.fileno(), 1)
        sys.argv = ["mcp-evalenv", *(names.get(word, word) for word in line.split()), "--home", str(home)]
        main()

    with (root / "output").open("w") as output:
        return forked(run), (root / "output").read_text()


def mount(*arguments):
    subprocess.run(["mount", *arguments, home], check=True)


def first_run():
    mcp_evalenv.run(RUN | {"runs": 3}, home=made)
    Home(made).store.rows("pragma wal_checkpoint(truncate)")


def second_run():
    lost = mcp_evalenv.load("refunds").start("damaged-item", made)
    Home(made).attempts.lost_calls.note(lost.id, "the disk is full")
    mcp_evalenv.run(RUN | {"cases": ["damaged-item"]}, home=made)
    stored = Home(made)
    found = {"FIRST": stored.runs.newest()[1].id, "LOST": lost.id, "PASSED": stored.attempts.find("latest").id}
    (root / "names.json").write_text(json.dumps(found))


def put_home(left):
    mount("-t", "tmpfs", "-o", "size=8m", "none")
    shutil.copytree(made, home, dirs_exist_ok=True)
    assert (home / "store.db-wal").stat().st_size
    if left == "closed":
        stored = Home(home)
        stored.prepare()
        stored.store.close()
        assert not (home / "store.db-wal").exists()
    elif left == "wal":
        (home / "store.db-shm").unlink()


# Once, and not in each child.
for module in ("runner.run", "results.exports.exporting", "results.formats.outline", "runtime.verify.home"):
    importlib.import_module(f"mcp_evalenv.{module}")
os.chdir(root)
for folder in (home, spare):
    folder.mkdir()
os.environ["TMPDIR"] = str(spare)
assert (forked(first_run), forked(second_run)) == (0, 0)
names = json.loads((root / "names.json").read_text())
put_home("closed")
seen = {"sound": {line: command(line) for line in READS}}
for disk in ("read-only", "full"):
    for left in ("closed", "wal", "wal and index"):
        put_home(left)
        if disk == "read-only":
            mount("-o", "remount,ro")
        else:
            with suppress(OSError):
                (home / "ballast").write_bytes(bytes(9_000_000))
        lines = READS if (disk, left) == ("full", "wal") else ["runs", "audit LOST"]
        seen[f"{disk}, {left}"] = now = {"read": {line: command(line) for line in lines}}
        now["write"] = command("attempt new refunds --case damaged-item")
        if disk == "full":
            before = set(spare.iterdir())
            now["after"] = [command(line) for line in ("prune --keep 1 --yes", "verify")]
            now["freed"], now["runs"] = shutil.disk_usage(home).free, len(Home(home).runs.newest())
            now["spare"] = sorted(map(str, set(spare.iterdir()) - before))
(root / "seen.json").write_text(json.dumps(seen))
