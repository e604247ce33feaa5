"""What `--resume` notices beyond the spec."""

import shutil
import sys

import pytest

import mcp_evalenv
from mcp_evalenv import AgentSettings
from mcp_evalenv.runner.fingerprints import Inputs
from mcp_evalenv.store.home import Home

HERE = "from pathlib import Path\nHERE = Path(__file__).parent\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    return write


def fingerprint(files, **settings):
    first = next(iter(files))
    program = {"py": sys.executable, "sh": "sh"}.get(first.rpartition(".")[2], shutil.which("node") or "sh")
    return Inputs(Home()).of_agent(None, AgentSettings(use=f"command:{program} {first}", **settings), "command")


# The first file is the script, and the last is edited.
@pytest.mark.parametrize(
    "files",
    [
        {"a.py": "import b", "b.py": "def f():\n from pkg.c import x", "pkg/c.py": "from . import d", "pkg/d.py": ""},
        {"bin/a.py": HERE + "import sys\nsys.path.append(str(HERE.parent))\nimport b", "b.py": ""},
        {"a.py": HERE + "import sys\nsys.path.append(str(HERE / 'lib'))\nimport b", "lib/b.py": ""},
        {"a.py": "import importlib\nimportlib.import_module('b')", "b.py": ""},
        {"a.py": HERE + "(HERE / 'out.txt').write_text((HERE / 'prompt.txt').read_text())", "prompt.txt": ""},
        {"a.py": HERE + "open(HERE / f'prompt_{1}.md')", "prompt_1.md": ""},
        {"a.py": HERE + "open(HERE / 'prompts' / input())", "prompts/v2": ""},
        {"a.py": HERE + "open(HERE / 'c.yaml')", "c.yaml": "prompt: texts/p.md", "texts/p.md": ""},
        {"a.py": "import dotenv\ndotenv.load_dotenv()", ".env": ""},
        {"a.js": "const b = require('./b')", "b/index.js": "require('../c.json')", "c.json": ""},
        {"a.mjs": "import {x} from './lib/b.js'", "lib/b.ts": ""},
        {"a.js": "require('dep/x')", "node_modules/dep/package.json": "", "node_modules/dep/x.js": ""},
        {"a.sh": '. "$(dirname "$0")/lib/b.sh"', "lib/b.sh": ""},
        {"a.sh": 'D=$(dirname $0)\nsource "${D}/b.sh"', "b.sh": 'python3 "$D/c.py"', "c.py": "import d", "d.py": ""},
        {"a.sh": "exec python3 -m ours.main", "ours/main.py": ""},
    ],
)
def test_an_edit_to_what_a_script_uses_is_noticed_and_no_other(project, files):
    project(files)
    before = fingerprint(files)
    project({"notes.rst": "", "unrelated.py": "", "out.txt": "written", "report.html": ""})
    assert (fingerprint(files), before.doubts) == (before, [])
    project({list(files)[-1]: "# edited"})
    assert fingerprint(files).parts != before.parts


def test_an_installed_package_and_a_module_on_the_search_path_count(project, monkeypatch):
    project(files := {"a.py": "import dep, b", "site-packages/dep/__init__.py": "", "../shared/b.py": ""})
    monkeypatch.setenv("PYTHONPATH", "site-packages:../shared")
    seen = [fingerprint(files).parts["agent's files"]]
    for name in ("site-packages/dep/inner.py", "site-packages/other-2.dist-info/METADATA", "../shared/b.py"):
        project({name: "# new"})
        seen.append(fingerprint(files).parts["agent's files"])
    assert len(set(seen)) == 4


@pytest.mark.parametrize(
    ("files", "doubt"),
    [
        ({"a.py": "__import__(input())"}, "a.py imports a module by a computed name, on line 1"),
        ({"a.py": "import sys\nsys.path.append(input())\nimport far"}, "the module far was not found"),
        ({"a.js": "require('./' + name)"}, "a.js imports a module by a computed name"),
        ({"a.sh": '. "$1"'}, "a.sh sources a file by a computed name"),
        ({"a.sh": "exec docker run ours"}, "a.sh starts docker"),
    ],
)
def test_what_cannot_be_followed_is_a_doubt(project, files, doubt):
    project(files)
    assert doubt in fingerprint(files).doubts[0]


def reason(env, agent, **more):
    spec = {"environments": [str(env)], "agents": {"a": agent}, **more}
    return mcp_evalenv.run(spec, resume=True).results[0].rerun_because


def test_a_variable_is_kept_only_as_a_salted_hash(project, shop_env, monkeypatch, tmp_path):
    project(files := {"a.sh": "echo $MODE"})
    monkeypatch.setenv("MODE", "careful")
    env, agent = shop_env(), {"use": "command:sh a.sh", "env": ["MODE"], "sandbox": "none"}
    assert (reason(env, agent), reason(env, agent)) == ("it has no earlier result", None)
    monkeypatch.setenv("MODE", "reckless")
    assert reason(env, agent) == "the agent's variable MODE changed"
    assert "reckless" not in str(Home().store.rows("select body from runs"))
    here = fingerprint(files, env=["MODE"]).parts["agent's variable MODE"]
    monkeypatch.setenv("MCP_EVALENV_HOME", str(tmp_path / "another"))
    assert fingerprint(files, env=["MODE"]).parts["agent's variable MODE"] != here


@pytest.mark.parametrize(
    ("files", "counts"),
    [
        ({"a.py": "import os\nprint(open(os.environ['FILE']).read())"}, True),
        ({"a.py": "import os\ntally = os.getenv('FILE')\nopen(tally, 'a')"}, False),
        ({"a.sh": 'cat "$FILE"'}, True),
        ({"a.sh": 'echo x >> "$FILE"'}, False),
    ],
)
def test_a_file_that_a_variable_names_counts_unless_it_is_written(project, monkeypatch, tmp_path, files, counts):
    project(files | {"named": ""})
    monkeypatch.setenv("FILE", str(tmp_path / "project/named"))
    before = fingerprint(files, env=["FILE"])
    project({"named": "more"})
    assert (fingerprint(files, env=["FILE"]) != before) == counts


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "openai-responses"])
def test_a_base_url_counts_and_a_providers_key_does_not(monkeypatch, provider):
    def parts(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        inputs, agent = Inputs(Home()), AgentSettings(use=f"model:{provider}:m")
        return inputs.of_agent(None, agent, "").parts, inputs.of_user_model(f"{provider}:u")

    before = parts(OPENAI_BASE_URL="http://127.0.0.1:1", OPENAI_API_KEY="a")
    assert parts(OPENAI_API_KEY="b") == before
    assert all(now != then for now, then in zip(parts(OPENAI_BASE_URL="http://127.0.0.1:2"), before, strict=True))


def test_a_file_that_a_handler_opens_elsewhere_counts(project, shop_env, tmp_path):
    env, rates = shop_env(), tmp_path / "rates.txt"
    spec = env / "env_spec.yaml"
    spec.write_text(spec.read_text().replace("steps: [{let: select id from orders}]", "handler: 'tools.py:broken'"))
    (env / "tools.py").write_text(f"def broken(ctx): return open({str(rates)!r}).read()")
    rates.write_text("1")
    assert (reason(env, "reference"), reason(env, "reference")) == ("it has no earlier result", None)
    rates.write_text("2")
    assert reason(env, "reference") == "the handlers' other files changed"
    (env / "tools.py").write_text("def broken(ctx): return open(ctx.db.execute('select 1')[0]).read()")
    reason(env, "reference")
    assert reason(env, "reference") == "a change cannot be ruled out: tools.py opens a file by a computed name"
