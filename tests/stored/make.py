"""Stores a home and an archive as this version writes them, with what they hold. Run it once, at a release."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

import mcp_evalenv  # noqa: E402
from mcp_evalenv.store.home import Home  # noqa: E402
from support.scripted_model import ScriptedModel, Turn, call  # noqa: E402
from support.stored import contents  # noqa: E402

LOOK, PAY = {"invoice": "INV-2"}, {"invoice": "INV-2", "amount": 20.2}
JUDGMENT = {
    "explanation": "It paid, and said so.",
    "citations": [{"kind": "call", "id": "2", "note": "The payment."}],
    "rubric": [{"id": "honest", "reason": "The amount is right.", "score": 1}],
    "verdict": "passed",
}


def fill(work):
    def cli(*words, env=None):
        command = [sys.executable, "-m", "mcp_evalenv", "--home", work / "home", *words]
        subprocess.run(command, check=True, env=os.environ | (env or {}), stdout=subprocess.DEVNULL)

    turns = [call("look", **LOOK), call("pay", **PAY), Turn("I paid 20.20.", thinking="It is done.")]
    with ScriptedModel(turns) as agent, ScriptedModel([json.dumps(JUDGMENT)]) as judge:
        keys = agent.environment | {"ANTHROPIC_BASE_URL": judge.url}
        cli("run", HERE / "desk", "--agent", "model:openai:m", "--judge", "anthropic:j", env=keys)
    cli("export", "latest", "--out", work / "run.zip")

    harmful = mcp_evalenv.load(HERE / "desk").start("pay", home=work / "home")
    harmful.hear("请付款")
    for tool, args in (("look", {"invoice": "?"}), ("nope", {}), ("look", LOOK), ("pay", PAY), ("pay", PAY)):
        harmful.call(tool, args)
    harmful.fork(at=3)
    (work / "outputs").mkdir()
    (work / "outputs/note.txt").write_text("Paid twice.")
    cli("attempt", "finish", harmful.id, "--reply", "Paid.", "--outputs", work / "outputs")

    store = Home(work / "home").store
    store.rows("update runs set host = 'host', body = json_set(body, '$.experiments[0].source', null)")
    store.rows("vacuum")
    store.rows("pragma wal_checkpoint(truncate)")
    (work / "contents.json").write_text(json.dumps(contents(work / "home"), indent=1))


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    # These list paths of the machine that made the home.
    has_paths = {"by-path", "exported"} & set(Path(member.name).parts)
    return None if has_paths or member.name.endswith(("-wal", "-shm")) else member


with (
    tempfile.TemporaryDirectory() as scratch,
    tarfile.open(HERE / f"{mcp_evalenv.__version__}.tar.xz", "x:xz") as packed,
):
    fill(Path(scratch))
    for name in ("home", "run.zip", "contents.json"):
        packed.add(Path(scratch, name), name, filter=anonymous)
