import json
import re
import shutil
import subprocess

import pytest
import yaml

from evalenv_audit.patterns.matchers import OPERATORS
from evalenv_audit.rules import Pattern
from mcp_evalenv.authoring.skills import Skill, bundled_skills, client_folder, find_skill
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.spec.models import CaseSpec, Spec, Step
from support.paths import REPO, outside_program, path_with_tools
from support.scripted_model import ScriptedModel

AUTHORING = find_skill("evalenv-authoring")
QUIET_CLAUDE = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC DISABLE_TELEMETRY DISABLE_ERROR_REPORTING DISABLE_AUTOUPDATER"
QUIET_CODEX = """
model_provider = "lab"
check_for_update_on_startup = false
analytics = {enabled = false}
otel = {exporter = "none", metrics_exporter = "none"}
features = {model_catalog_lookup = false, apps = false, plugins = false, remote_plugin = false}
[model_providers.lab]
name = "lab"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"""


@pytest.mark.parametrize("skill", bundled_skills().values(), ids=list(bundled_skills()))
def test_a_skill_keeps_to_the_agent_skills_format(skill):
    before, head, body = skill.text.split("---\n", 2)
    assert (before, yaml.safe_load(head)["name"]) == ("", skill.name)
    assert re.fullmatch(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*", skill.name)
    assert 0 < len(skill.description) <= 1024
    assert body.count("\n") < 500
    assert "docs/" not in body


def test_the_examples_together_pass_the_strict_check(cli, write_env):
    spec, cases, tools = re.findall(r"(?s)```yaml\n(.*?)```", AUTHORING.text)
    assert cli("check", write_env(spec), "--strict", "--json").json["ok"]
    done = cli("check", write_env(spec.replace("\ntools:\n", f"\ntools:\n{tools}") + cases), "--strict", "--json")
    assert (len(done.json["cases"]), done.stderr) == (4, "")


def test_the_example_of_a_list_gives_its_count(load_env):
    spec, _, tools = re.findall(r"(?s)```yaml\n(.*?)```", AUTHORING.text)
    attempt = load_env(spec.replace("\ntools:\n", f"\ntools:\n{tools}")).start("pay")
    assert attempt.call("list_claims", {"employee": "Ana"}).result["count"] == 2
    assert attempt.call("list_claims", {"employee": "Ana", "status": "paid"}).result["count"] == 0


def test_it_explains_the_kinds_of_problem_that_the_manual_does():
    kinds = set(re.findall(r"`([a-z]+(?:_[a-z]+)+)`", (REPO / "docs/reference/check.md").read_text("utf-8")))
    source = "".join(path.read_text("utf-8") for path in (REPO / "mcp_evalenv/check").glob("*.py"))
    section = AUTHORING.text.partition("## 5.")[2].partition("## 6.")[0]
    explained = {kind for cell in re.findall(r"(?m)^\| (`.*?) \|", section) for kind in re.findall(r"\w+", cell)}
    assert explained == {kind for kind in kinds if f'"{kind}"' in source} - Pattern.model_fields.keys()


def test_its_reference_names_the_keys():
    keys = {field.alias or name for m in (Spec, CaseSpec, Step, Pattern) for name, field in m.model_fields.items()}
    quoted = set(
        re.findall(r"\w+", " ".join(re.findall(r"(?<!`)`([^`]+)`(?!`)", AUTHORING.text.partition("## 6.")[2])))
    )
    assert keys.union(OPERATORS) - quoted == set()


def test_list_show_and_install(cli, tmp_path):
    assert AUTHORING.name in [skill["name"] for skill in cli("skill", "list", "--json").json["skills"]]
    assert cli("skill", "show").stdout == AUTHORING.text
    installed = cli("skill", "install", AUTHORING.name, "--dir", "any where", "--json").json
    assert installed == {"name": AUTHORING.name, "path": str(tmp_path / "any where" / AUTHORING.name), "changed": True}
    assert (tmp_path / "any where" / AUTHORING.name / "SKILL.md").read_text("utf-8") == AUTHORING.text
    assert "Did you mean evalenv-authoring" in cli("skill", "install", "authoring", code=2).stderr
    assert "--dir" in cli("skill", "install", "--dir", "x", "--user", code=2).stderr


def test_an_edited_copy_is_replaced_only_by_force(tmp_path):
    copy, notes = tmp_path / AUTHORING.name / "SKILL.md", tmp_path / AUTHORING.name / "notes.md"
    assert [AUTHORING.install(tmp_path), AUTHORING.install(tmp_path)] == [True, False]
    copy.write_text("mine")
    notes.write_text("mine too")
    with pytest.raises(EvalEnvError, match="--force"):
        AUTHORING.install(tmp_path)
    assert copy.read_text() == "mine"
    assert AUTHORING.install(tmp_path, force=True)
    assert (copy.read_text("utf-8"), notes.read_text()) == (AUTHORING.text, "mine too")


def test_an_earlier_release_is_replaced_unasked(tmp_path):
    earlier = Skill(shutil.copytree(AUTHORING.folder, tmp_path / "earlier" / AUTHORING.name))
    (earlier.folder / "SKILL.md").write_text("as it was")
    (earlier.folder / "dropped.md").write_text("no longer needed")
    earlier.install(tmp_path)
    assert AUTHORING.install(tmp_path)
    assert [path.read_text("utf-8") for path in (tmp_path / AUTHORING.name).glob("*.md")] == [AUTHORING.text]


def test_a_file_in_place_of_the_folder_is_bad_input(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(EvalEnvError, match="cannot write to"):
        AUTHORING.install(tmp_path / "file")


def test_claude_codes_own_folder_of_settings_is_followed(monkeypatch, tmp_path):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    assert client_folder("claude", for_user=True) == tmp_path / "skills"
    assert client_folder("claude", for_user=False).parts == (".claude", "skills")


@pytest.mark.parametrize("scope", [[], ["--user"]], ids=["project", "user"])
@pytest.mark.parametrize("client", ["claude", "codex"])
def test_the_real_client_offers_the_installed_skill_to_its_model(cli, tmp_path, client, scope):
    program, user = outside_program(client), tmp_path / "user"
    (user / ".codex").mkdir(parents=True)
    cli("skill", "install", "--client", client, *scope, env={"HOME": str(user), "CLAUDE_CONFIG_DIR": ""})
    with ScriptedModel(["Hello."]) as model:
        (user / ".codex/config.toml").write_text(f'{QUIET_CODEX}base_url = "{model.url}/v1"\n')
        environment = dict.fromkeys(QUIET_CLAUDE.split(), "1") | {"PATH": path_with_tools(), "HOME": str(user)}
        words = ["-p"] if client == "claude" else ["exec", "--skip-git-repo-check"]
        options = {"cwd": tmp_path, "env": environment | model.environment, "capture_output": True, "timeout": 120}
        ran = subprocess.run([program, *words], input=b"Hi", **options)
    assert ran.returncode == 0, ran.stderr
    assert f"- {AUTHORING.name}:" in json.dumps([request.body for request in model.requests])
