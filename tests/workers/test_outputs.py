import os
import sys

import pytest

import mcp_evalenv
from mcp_evalenv.agents import outputs
from mcp_evalenv.agents.outputs import Collection
from mcp_evalenv.agents.secrets import Redactor
from mcp_evalenv.cli.workers import save_outputs
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.limits import OUTPUT_FILE_BYTES, OUTPUT_FILES
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.outputs import Output
from support.agent_runs import stored_bytes, try_agent

AGENT = """
import json, os, pathlib, sys, time, urllib.request
text = pathlib.Path("inbox/信 1.txt").read_text()
os.mkdir("outputs")
os.symlink("../inbox", "outputs/link")
pathlib.Path("outputs/report.txt").write_text(f"{text} {os.environ['EVALENV_TOKEN']}")
url = "{EVALENV_URL}/attempts/{EVALENV_ATTEMPT}/tools/note".format(**os.environ)
for _ in range(int(sys.argv[1])):
    headers = {"Authorization": "Bearer " + os.environ["EVALENV_TOKEN"]}
    urllib.request.urlopen(urllib.request.Request(url, json.dumps({"text": text}).encode(), headers))
time.sleep(int(sys.argv[2]))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs"


@pytest.mark.parametrize(("words", "verdict"), [("1 0", "passed"), ("2 100", "failed")], ids=["done", "cut off"])
def test_a_command_gets_the_files_and_its_outputs_are_kept(desk, home, tmp_path, words, verdict):
    spec = desk / "env_spec.yaml"
    spec.write_text(spec.read_text("utf-8").replace("outages: [{call: flaky}]", "limits: {calls: 1}"), "utf-8")
    (tmp_path / "agent.py").write_text(AGENT, "utf-8")
    tried = try_agent(desk, home, f"command:{sys.executable} {tmp_path / 'agent.py'} {words}", "note")
    assert tried.result.verdict == verdict
    assert Home(home).outputs.of(tried.result.id) == [("report.txt", 21, b"hello [EVALENV_TOKEN]")]
    assert "outputs left out (a link or a special file): link" in tried.events("log")


def test_finish_collects_them_and_outputs_gives_them_back(desk, home, folder, tmp_path, cli):
    attempt = mcp_evalenv.load(desk).start("note", home)
    further, unrelated = Home(home).attempts.issue_token(attempt.id), "evt_" + "0" * 32
    (folder / "深").mkdir()
    (folder / "深/a.bin").write_bytes(b"\xff\0" + f"{attempt.token}x {further} sk-12345678 {unrelated}".encode())
    with (folder / "huge").open("wb") as huge:
        huge.truncate(10**11)
    assert "no folder" in cli("attempt", "finish", "latest", "--outputs", "absent", code=2).stderr
    assert not attempt.finished
    assert "huge" in cli("attempt", "finish", "latest", "--outputs", folder, env={"OUR_KEY": "sk-12345678"}).stderr
    clean = b"\xff\0" + f"[EVALENV_TOKEN]x [EVALENV_TOKEN] [OUR_KEY] {unrelated}".encode()
    assert cli("attempt", "outputs", "latest", "--out", "saved", "--json").json["outputs"] == [
        {"path": "huge", "size": 10**11, "kept": False},
        {"path": "深/a.bin", "size": len(clean), "kept": True},
    ]
    assert (tmp_path / "saved/深/a.bin").read_bytes() == clean
    assert attempt.token.encode() not in stored_bytes(home)


def test_links_and_fifos_are_not_read(folder, tmp_path):
    (tmp_path / "private").write_text("secret")
    (folder / "file").symlink_to(tmp_path / "private")
    (folder / "folder").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    collection = Collection(folder)
    assert collection.outputs == []
    assert collection.notes == ["outputs left out (a link or a special file): file, folder, pipe"]
    assert Collection(folder / "folder").outputs == []
    assert Collection(folder / "absent").notes == []


def test_the_count_is_limited(folder, monkeypatch):
    for n in range(OUTPUT_FILES + 1):
        (folder / f"{n:03}").touch()
    collection = Collection(folder)
    assert len(collection.outputs) == OUTPUT_FILES
    assert collection.notes == ["outputs left out (past the limit of 200 files): 200"]
    monkeypatch.setattr(outputs, "OUTPUT_ENTRIES", 5)
    assert len(Collection(folder).outputs) == 5


def test_large_files_do_not_crowd_out_small_ones(folder):
    for name in "abcd":
        with (folder / name).open("wb") as file:
            file.truncate(OUTPUT_FILE_BYTES)
    (folder / "z").write_text("small")
    kept = {output.path: output.content is not None for output in Collection(folder).outputs}
    assert kept == {"a": True, "b": True, "c": True, "d": False, "z": True}


def test_odd_names_are_stored_and_none_hides_another(folder):
    for name in (b"caf\xe9", b"token-12345", b"[EVALENV_TOKEN]"):
        (folder / os.fsdecode(name)).touch()
    paths = [output.path for output in Collection(folder).redacted(Redactor("token-12345"))]
    assert paths == ["[EVALENV_TOKEN]", "[EVALENV_TOKEN]~", r"caf\xe9"]


def test_saving_stays_in_an_unused_folder(folder, tmp_path):
    save_outputs([Output(name, 1, b"x") for name in ("../out", str(tmp_path / "out"), "in")], folder)
    assert [path.name for path in folder.iterdir()] == ["in"]
    assert not (tmp_path / "out").exists()
    with pytest.raises(EvalEnvError, match="in use"):
        save_outputs([], folder)
