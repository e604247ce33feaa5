"""Disks that fill, files that rot, and what reaches the disk before a reply."""

import asyncio
import errno
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import mcp_evalenv
from mcp_evalenv.server.toolbox import AttemptToolbox, HarnessFailed
from support.servers import http_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's namespaces, limits and strace")

NEUTRAL = {"code": "internal_error", "message": "The call failed because of an internal error."}


def run_out_of_room(post, url, attempt, bystander, fill, free):
    """Gives the tags that were acknowledged."""

    def note(tag):
        return post(url, attempt, "note", {"tag": tag, "body": random.Random(tag).randbytes(9000).hex()}, key=tag)

    tags = ["first"]
    assert note("first")[0] == 200
    fill()
    while (reply := note(f"n{len(tags)}"))[0] == 200:
        tags.append(f"n{len(tags)}")
        assert len(tags) < 50, "the disk never filled"
    assert (reply[0], reply[1]["error"]) == (503, NEUTRAL)
    assert note("never")[0] == 503
    free()
    tags.append(f"n{len(tags)}")
    assert note(tags[-1]) == (200, {"outcome": "ok", "result": {"count": len(tags)}})
    assert post(url, bystander, "note", {"tag": "wanted"})[0] == 200
    return tags


def assert_unharmed(ledger, home, attempt, bystander, tags):
    assert ledger.tags(attempt, home) == tags
    assert [ledger.reopened(one, home).audit().verdict for one in (attempt, bystander)] == ["errored", "passed"]
    assert ledger.verify(home=home).problems == []


def test_a_full_disk_acknowledges_nothing_and_blames_no_agent(ledger, post, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["unshare", "-rm", "sh", "-c"]
    script = 'mount -t tmpfs -o size=2m none "$0" && cp -R "$1" "$0/home" && shift && exec "$@"'
    under = [*mount, script, str(disk), str(ledger.home)]
    if not shutil.which("unshare") or subprocess.run([*under, "true"], capture_output=True).returncode:
        pytest.skip("this kernel gives no mount namespace; the file-size limit stands in")
    attempt, bystander = ledger.start(), ledger.start()
    ledger.manager.home.store.close()
    with http_server(disk / "home", under=under) as server:
        inside = Path(f"/proc/{server.process.pid}/root{disk}")

        def fill():
            with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
                (inside / "ballast").write_bytes(bytes(3_000_000))
            # Room for some calls and a part of the next.
            os.truncate(inside / "ballast", (inside / "ballast").stat().st_size - 70_000)

        tags = run_out_of_room(post, server.url, attempt, bystander, fill, (inside / "ballast").unlink)
        shutil.copytree(inside / "home", tmp_path / "rescued")
        assert "disk is full" in server.stderr
    assert_unharmed(ledger, tmp_path / "rescued", attempt, bystander, tags)


def test_a_file_size_limit_acknowledges_nothing_and_blames_no_agent(ledger, serve, post):
    attempt, bystander, server = ledger.start(), ledger.start(), serve()
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill():
        room = (ledger.home / "store.db-wal").stat().st_size + 70_000
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (room, usual[1]))

    def free():
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, usual)

    tags = run_out_of_room(post, server.url, attempt, bystander, fill, free)
    assert_unharmed(ledger, ledger.home, attempt, bystander, tags)


def damage(template, how):
    """In place, as a failing disk or a careless copy would."""
    data = template.read_bytes()
    if how == "deleted":
        template.unlink()
    else:
        template.write_bytes(b"" if how == "cut" else data.replace(b"all", b"odd"))
    return data


@pytest.mark.parametrize("how", ["deleted", "cut", "overwritten"])
def test_a_bad_template_errors_only_its_own_attempts_until_it_is_restored(ledger, make_ledger, serve, post, how):
    attempt, server = ledger.start(), serve()
    other = make_ledger(("{id: seen, count: 0}", "{id: seen, count: 1}")).start()
    sound = damage(ledger.loaded_env.compiled.template, how)
    status, reply = post(server.url, attempt, "note", {"tag": "lost"})
    assert (status, reply["error"]) == (503, NEUTRAL)
    assert "the template of ledger" in server.log.read_text()
    assert post(server.url, other, "note", {"tag": "wanted"})[1]["outcome"] == "ok"
    assert [problem.kind for problem in ledger.verify().problems] == ["environment"]
    ledger.loaded_env.compiled.template.write_bytes(sound)
    assert post(server.url, attempt, "tags") == (200, {"outcome": "ok", "result": []})
    assert [ledger.reopened(one).audit().verdict for one in (attempt, other)] == ["errored", "passed"]


@pytest.mark.parametrize("how", ["deleted", "cut", "overwritten"])
def test_a_template_in_use_can_go_bad_without_harm_to_the_server(ledger, serve, post, how):
    attempt, later, server = ledger.start(), ledger.start(), serve()
    assert post(server.url, attempt, "note", {"tag": "a"})[1]["result"] == {"count": 1}
    sound = damage(ledger.loaded_env.compiled.template, how)
    assert post(server.url, later, "note", {"tag": "b"})[1]["result"] == {"count": 1}
    assert post(server.url, attempt, "note", {"tag": "c"})[1]["result"] == {"count": 2}
    ledger.loaded_env.compiled.template.write_bytes(sound)
    assert ledger.verify().problems == []


def strace(output, calls):
    command = ["strace", "-y", "-qq", "-o", str(output), "-e", f"trace={calls}"]
    if not shutil.which("strace") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs strace, and the right to use it")
    return command


@pytest.mark.parametrize("durable", ["1", ""], ids=["by the setting", "for an outside client"])
def test_a_sync_stands_between_each_write_and_its_reply(ledger, post, tmp_path, durable):
    attempt = ledger.start() if durable else ledger.manager.start_by_hand(ledger.loaded_env, "plain")
    trace = tmp_path / "trace"
    under = [*strace(trace, "pwrite64,fsync,fdatasync,sendto,write,writev"), "-f"]
    with http_server(ledger.home, env={"MCP_EVALENV_DURABLE": durable}, under=under) as server:
        tracer = server.process.pid
        (pid,) = Path(f"/proc/{tracer}/task/{tracer}/children").read_text().split()
        try:
            for tool, args in [("note", {"tag": "a"}), ("tags", {}), ("refuse", {})] * 2:
                assert post(server.url, attempt, tool, args)[0] == 200
        finally:
            os.kill(int(pid), signal.SIGTERM)
        server.process.wait(30)
    signs = {"W": r"pwrite64\(\d+<[^>]*-wal>", "S": r"f(data)?sync\(\d+<[^>]*-wal>\) += 0", "R": r".*HTTP/1.1 200"}
    lines = [line.split(maxsplit=1)[1] for line in trace.read_text().splitlines()]
    story = "".join(sign for line in lines for sign, pattern in signs.items() if re.match(pattern, line))
    # The first sync is for whatever an earlier process left in the WAL.
    assert re.fullmatch(("S+" if durable else "") + r"((W+S+)+R){6}S*", story), story


def test_concurrent_calls_share_syncs_and_none_is_answered_before_its_own(ledger, monkeypatch):
    attempts = [ledger.manager.start_by_hand(ledger.loaded_env, "plain") for _ in range(8)]
    on_disk, real_sync = [], os.fsync

    def slow_sync(file):
        committed = {attempt.id: len(ledger.manager.home.attempts.log(attempt.id)) for attempt in attempts}
        time.sleep(0.02)
        real_sync(file)
        on_disk.append(committed)

    async def keep_calling(attempt):
        for _ in range(5):
            call = await AttemptToolbox(attempt).call("note", {"tag": "wanted"})
            assert on_disk[-1][attempt.id] == call.n

    async def everyone():
        await asyncio.gather(*map(keep_calling, attempts))

    monkeypatch.setattr(os, "fsync", slow_sync)
    asyncio.run(everyone())
    assert 5 <= len(on_disk) <= 15


def test_a_sync_that_fails_answers_none_of_its_calls_and_blames_no_agent(ledger, monkeypatch):
    attempts = [ledger.manager.start_by_hand(ledger.loaded_env, "plain") for _ in range(3)]

    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    async def everyone():
        calls = (AttemptToolbox(attempt).call("tags", {}) for attempt in attempts)
        return await asyncio.gather(*calls, return_exceptions=True)

    monkeypatch.setattr(os, "fsync", fail)
    assert [type(reply) for reply in asyncio.run(everyone())] == [HarnessFailed] * 3
    assert all("cannot sync" in ledger.reopened(attempt).audit().error for attempt in attempts)


def test_what_an_attempt_pins_is_on_the_disk_before_the_attempt_is(ledger, tmp_path):
    trace, home = tmp_path / "trace", tmp_path / "new-home"
    command = [sys.executable, "-m", "mcp_evalenv", "attempt", "new", ledger.folder, "--case", "plain", "--home", home]
    under = strace(trace, "pwrite64,fsync,fdatasync,/^rename")
    subprocess.run([*under, *command], check=True, capture_output=True, env=os.environ | {"MCP_EVALENV_DURABLE": "1"})
    before, _, after = re.split(r"(rename.*/template.db.*)", trace.read_text())
    synced = r"sync\(\d+<(.*)>\)"
    pinned = {"template.db", "manifest.json", "env_spec.yaml", "tools.py"}
    assert pinned <= {Path(path).name for path in re.findall(synced, before)}
    until_the_attempt, _ = re.split(r"pwrite64\(\d+<[^>]*-wal>", after, maxsplit=1)
    folders = {tmp_path, home, home / "templates", home / "compiled", home / "compiled" / ledger.loaded_env.compiled.id}
    assert folders <= set(map(Path, re.findall(synced, until_the_attempt)))


def test_a_process_that_copies_its_own_home_loses_no_later_call(cli, home, tmp_path):
    attempt = mcp_evalenv.load("refunds").start("damaged-item", home)
    shutil.copytree(home, tmp_path / "copy")
    cli("attempt", "list")
    attempt.call("get_order", {"order_id": "TR-2041"})
    assert len(cli("audit", attempt.id, "--json", code=1).json["calls"]) == 1


def test_the_last_process_to_leave_folds_the_wal_into_the_store(cli, home):
    cli("run", "refunds", "--agent", "reference", "--case", "damaged-item")
    assert [path.name for path in home.glob("store.db*")] == ["store.db"]
