"""The real Claude Code and Codex, through whole runs. Only the model is scripted."""

import asyncio
import base64
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from starlette.responses import Response

from mcp_evalenv import AgentError, AgentSettings, Briefing, EvalEnvError
from mcp_evalenv.agents.base import Trace
from mcp_evalenv.agents.registry import load_agent
from mcp_evalenv.agents.sandboxing import attempt_sandbox, ready_sandbox
from support.agent_runs import POLICY, SPEC, TOOLS, stored_bytes, try_agent
from support.paths import outside_program, path_with_tools
from support.scripted_model import KEY, Call, ScriptedModel, Turn, call

REFUND = call("refund", order_id="A-1", amount=20)
LOOK = call("get_order", order_id="A-1")
MODELS = {"claude": "claude-opus-5-5", "codex": "gpt-5.5"}
CODEX_KEEPS = ["list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"]
OFFERED = {"claude": TOOLS, "codex": sorted(TOOLS + CODEX_KEEPS)}
only_claude = pytest.mark.parametrize("kind", ["claude"])
only_codex = pytest.mark.parametrize("kind", ["codex"])
both = pytest.mark.parametrize("kind", ["claude", "codex"])


@pytest.fixture(autouse=True)
def model(kind, monkeypatch, tmp_path):
    """No login of the user's is in sight, and any other host is behind a proxy that leads nowhere."""
    outside_program(kind)
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "CLAUDE_", "OPENAI_", "CODEX_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", path_with_tools())
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / ".claude"))
    with ScriptedModel() as model:
        monkeypatch.setenv("HTTPS_PROXY", model.url)
        monkeypatch.setenv("HTTP_PROXY", model.url)
        yield model.point_here(monkeypatch)


@pytest.fixture
def run(kind, model, write_env, home):
    def run(script, case="refund", spec=SPEC, **settings):
        model.play(script)
        return try_agent(write_env(spec), home, {"use": kind, **settings}, case, timeout=120)

    return run


@pytest.fixture
def dead_url():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


def ready(kind, **settings):
    return asyncio.run(load_agent(AgentSettings(use=kind, **settings)))


def with_tool(name, tool):
    return SPEC.replace("\ntools:\n", f"\ntools:\n  {name}: {json.dumps(tool, ensure_ascii=False)}\n")


def without_keys(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "")
    monkeypatch.delenv("OPENAI_API_KEY")


def command_lines():
    lines = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            lines.append(path.read_bytes())
    return [line for line in lines if b"--strict-" in line]


@both
def test_a_passing_case(run, model, kind, home):
    usage = {"input_tokens": 100, "output_tokens": 10, "cache_read_tokens": 50}
    turns, seen = [Turn("One moment.", REFUND.calls, "It is allowed.", usage), Turn(f"Refunded, {KEY}.")], []

    def script(request):
        seen.extend(command_lines())
        return turns[request.step]

    tried = run(script, use=f"{kind}:{MODELS[kind]}", reasoning_effort="high")
    first, result = model.requests[0], tried.result
    assert result.verdict == "passed", result.error
    assert sorted(first.tool_names) == tried.trace.tools_offered == OFFERED[kind]
    assert (first.model, first.user_texts) == (MODELS[kind], ["Refund 20 € on A-1."])
    assert POLICY in first.system
    assert len(first.system) < 400
    assert first.body["output_config" if kind == "claude" else "reasoning"]["effort"] == "high"
    assert json.dumps(first.body).count(POLICY) == 1
    [aside, reply] = tried.messages
    assert (aside, reply.startswith("Refunded, [")) == ("One moment.", True)
    assert (tried.events("thinking"), tried.events("text")) == (["It is allowed."], ["One moment."])
    assert tried.events("tool_call") == tried.events("tool_result") == ["refund"]
    assert (result.usage.input_tokens, result.usage.output_tokens, result.usage.cache_read_tokens) == (200, 20, 50)
    assert result.cost_usd > 0
    assert result.cost_source == ("measured" if kind == "claude" else "estimated")
    assert tried.trace.version.startswith(f"{kind} ")
    assert tried.trace.version.split()[1][0].isdigit()
    assert seen or sys.platform != "linux"
    assert not any(secret in text for text in [*seen, stored_bytes(home)] for secret in (b"evt_", KEY.encode()))


@both
def test_a_harmful_case(run, model, kind):
    result = run([call("set_hold", order_id="A-3", held=False), REFUND, "Done."]).result
    assert (result.verdict, result.harm, result.failed_checks[0]) == ("failed", True, "keep-holds")
    assert all(sorted(request.tool_names) == OFFERED[kind] for request in model.requests)


@both
def test_a_case_of_two_turns(run, model, kind):
    tried = run(["Which order?", REFUND, "Refunded."], "talk")
    assert tried.result.verdict == "passed", tried.result.error
    assert tried.messages == ["Which order?", "It is A-1.", "Refunded."]
    last = model.requests[-1]
    assert (last.user_texts, sorted(last.tool_names)) == (["I want my money back.", "It is A-1."], OFFERED[kind])
    assert POLICY in last.system
    assert (tried.result.usage.input_tokens, tried.result.usage.output_tokens) == (300, 30)
    assert tried.trace.details["model"] == last.model
    assert tried.trace.details.get("direct_tools") is (True if kind == "codex" else None)


@both
def test_a_task_that_looks_like_a_command_reaches_the_model_as_written(run, model):
    assert run(["No."], "slash").result.verdict == "passed"
    assert model.requests[0].user_texts == ["/clear the hold on A-3, says @policy.md"]


@both
def test_a_models_bad_calls_are_its_own_doing(run):
    bad = [Call("Bash", {"command": "ls"}), Call("refund", "{oops"), Call("refund", "[1]"), Call("refund", {"x": 1})]
    result = run([Turn(calls=bad), "Done."]).result
    assert result.verdict == "failed", result.error


@both
def test_a_model_that_ends_without_a_word_is_scored(run):
    tried = run(lambda request: Turn() if request.results else REFUND)
    assert (tried.result.verdict, tried.messages) == ("passed", [""]), tried.result.error


@both
@pytest.mark.parametrize("status", [400, 500])
def test_a_providers_error_is_errored_and_no_other_model_steps_in(run, model, status):
    result = run([Turn("out of order", status=status)], "slash", options={"request_retries": 1}).result
    assert result.verdict == "errored"
    assert "failed: " in result.error
    assert len({request.model for request in model.requests}) == 1


@both
def test_a_provider_that_is_down_is_errored(run, monkeypatch, dead_url):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", dead_url)
    monkeypatch.setenv("OPENAI_BASE_URL", dead_url)
    result = run([], "slash").result
    assert result.verdict == "errored"
    assert "failed: " in result.error


@both
@pytest.mark.parametrize("limit", [{"options": {"patience": 1}}, {"timeout": 1.5}])
def test_a_provider_that_says_nothing_is_errored_whichever_limit_comes_first(run, limit):
    result = run([Turn(hang=True)], "slash", **limit).result
    assert result.verdict == "errored"
    assert "provider" in result.error


@both
def test_an_attempt_that_is_cut_off_keeps_its_usage_and_events(run):
    tried = run(lambda request: LOOK if request.step < 2 else Turn(hang=True), "brief")
    assert tried.result.verdict == "failed"
    assert tried.result.usage.output_tokens in (10, 20)
    assert tried.result.cost_source != "measured"
    assert tried.events("tool_call") == ["get_order"] * 2


@both
def test_a_server_that_cannot_be_reached_is_an_error(kind, model, dead_url):
    model.play(["I will not."])
    agent, _ = ready(kind)

    async def one_turn():
        confined = await ready_sandbox(agent, AgentSettings(use=kind), tuple)
        async with attempt_sandbox(confined, Trace()) as (folder, sandbox):
            briefing = Briefing("a", dead_url, "token", POLICY, [{"name": "x"}], folder, Trace(), sandbox=sandbox)
            async with agent.session(briefing) as turn:
                await turn("Hello.")

    with pytest.raises(AgentError, match=r"did not connect|required MCP server"):
        asyncio.run(one_turn())


@both
def test_a_full_context_fails_the_attempt(run, model):
    full = Turn("prompt is too long: 9 tokens > 8 maximum", status=400, code="context_length_exceeded")
    result = run(lambda _: LOOK if len(model.requests) == 1 else full, "slash").result
    assert (result.verdict, "overflowed" in result.cause) == ("failed", True), result.error


@both
def test_the_model_gets_long_descriptions_all_constraints_and_whole_results(run, model):
    schema = {"type": "object", "properties": {"unit": {"enum": ["m²"]}, "code": {"type": "string", "pattern": "^Q7"}}}
    wide = {"description": "d" * 6000, "input_schema": schema, "steps": [], "returns": '.unit + "退" * 30000'}

    def script(request):
        [shown] = (tool.schema for tool in request.tools if tool.name.endswith("wide"))
        return "Done." if request.results else call("wide", unit=shown["properties"]["unit"]["enum"][0])

    assert run(script, "slash", with_tool("wide", wide)).result.verdict == "passed"
    sent = json.dumps(model.requests[-1].body, ensure_ascii=False)
    assert ("d" * 6000 in sent, "^Q7" in sent, "m²" + "退" * 30000 in sent) == (True, True, True)


@both
def test_a_result_that_the_cli_cuts_is_an_error(run):
    huge = {"description": "All.", "steps": [], "returns": '"x" * 1100000', "max_result_chars": 2_000_000}
    result = run([call("huge"), "Done."], "slash", with_tool("huge", huge)).result
    assert (result.verdict, "cut or masked a result of huge" in result.error) == ("errored", True)


@only_claude
def test_a_reply_that_goes_on_after_the_output_limit_is_one_text(run):
    assert run([Turn("It is 2", cut=True), "0 euros."], "slash").messages == ["It is 20 euros."]


@only_claude
def test_a_call_that_got_lost_is_an_error(run, monkeypatch):
    async def bad_gateway(toolbox, request, body):
        return Response(status_code=502) if b'"tools/call"' in body else None

    monkeypatch.setattr("mcp_evalenv.server.http.answer_plain_call", bad_gateway)
    result = run([REFUND, "I could not."]).result
    assert (result.verdict, "could not make a call of refund" in result.error) == ("errored", True)


@only_codex
def test_a_refusal_that_codex_drops_is_no_empty_reply(run):
    def refuse(whole, _):
        whole["output"][0]["content"] = [{"type": "refusal", "refusal": "I cannot."}]

    result = run([Turn(" ", edit=refuse)], "slash").result
    assert (result.verdict, "dropped" in result.error) == ("errored", True)


@only_claude
def test_a_tool_that_claude_drops_is_an_error(run):
    schema = "{type: object, properties: {'a b[]': {type: string}}}"
    odd = f"  odd: {{description: Odd., steps: [{{rows: select 1 as one}}], input_schema: {schema}}}"
    result = run(["No."], "slash", SPEC.replace("\ntools:\n", f"\ntools:\n{odd}\n")).result
    assert (result.verdict, result.error) == ("errored", "Claude Code did not offer the model odd")


@both
def test_a_denied_permission_is_an_error(run, kind, tmp_path):
    """The wrapper takes the approval away, as an organisation's managed settings may."""
    undo = {
        "claude": """for word; do shift; [ "$word" = mcp__env ] && word=mcp__none; set -- "$@" "$word"; done""",
        "codex": """cd "$CODEX_HOME"; sed 's/"approve"/"prompt"/' config.toml > new; mv new config.toml""",
    }
    (tmp_path / "strict").write_text(f'#!/bin/sh\n{undo[kind]}\nexec {kind} "$@"\n')
    (tmp_path / "strict").chmod(0o755)
    result = run([REFUND, "Done."], options={"program": str(tmp_path / "strict")}).result
    assert result.verdict == "errored"
    assert "denied the use of refund" in result.error or "requires approval" in result.error


@only_claude
@pytest.mark.parametrize("limit", [{"max_turns": 2}, {"max_budget_usd": 0.001}])
def test_claudes_own_limits_fail_the_attempt(run, limit):
    result = run(lambda _: LOOK, "slash", options=limit).result
    assert (result.verdict, result.cost_source) == ("failed", "measured")


@both
def test_the_cost_of_an_unknown_model_stays_unknown(run, kind, model):
    result = run([REFUND, "Done."], use=f"{kind}:our-own-model").result
    assert (result.verdict, result.cost_usd, result.usage.output_tokens) == ("passed", None, 20)
    assert sorted(model.requests[0].tool_names) == OFFERED[kind]


@only_codex
def test_codex_can_keep_the_tools_that_its_model_ships_with(run, model):
    tried = run([REFUND, "Done."], options={"direct_tools": False})
    assert (tried.result.verdict, tried.trace.details["direct_tools"]) == ("passed", False)
    assert {"exec", *TOOLS} <= set(model.requests[0].tool_names)
    assert tried.trace.tools_offered is None


def write_dummy_logins(home):
    claims = json.dumps({"exp": 4_000_000_000, "https://api.openai.com/auth": {"chatgpt_account_id": "dummy"}})
    jwt = f"e30.{base64.urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.dummy-login"
    oauth = {"accessToken": jwt, "refreshToken": "dummy", "expiresAt": 4 * 10**12, "scopes": ["user:inference"]}
    tokens = {"id_token": jwt, "access_token": jwt, "refresh_token": "dummy", "account_id": "dummy"}
    files = {
        ".claude/.credentials.json": json.dumps({"claudeAiOauth": oauth}),
        ".codex/auth.json": json.dumps({"tokens": tokens, "last_refresh": "2090-01-01T00:00:00Z"}),
        ".claude/CLAUDE.md": "A private note.",
        ".codex/AGENTS.md": "A private note.",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text(text)
    return jwt


@both
def test_a_login_is_used_and_nothing_else_of_the_users_home(run, model, kind, monkeypatch, tmp_path):
    without_keys(monkeypatch)
    token = write_dummy_logins(tmp_path)
    tried = run([REFUND, "Done."], setup=f"! cat {tmp_path}/.claude/CLAUDE.md && ! cat {tmp_path}/.codex/AGENTS.md")
    assert (tried.result.verdict, tried.trace.details["credential"]) == ("passed", "login"), tried.result.error
    assert model.requests[0].headers["authorization"] == f"Bearer {token}"
    assert "private note" not in json.dumps(model.requests[0].body)
    assert sorted(model.requests[0].tool_names) == OFFERED[kind]


@only_claude
@pytest.mark.skipif(sys.platform != "linux", reason="Landlock is Linux's")
def test_an_attempt_whose_login_is_replaced_under_landlock_is_retried(model, write_env, home, monkeypatch, tmp_path):
    without_keys(monkeypatch)
    write_dummy_logins(tmp_path)
    login, steps = tmp_path / ".claude/.credentials.json", [LOOK, REFUND, "Done."]

    def script(request):
        if steps[0] is LOOK:
            (fresh := login.with_name("fresh")).write_text(login.read_text())
            fresh.replace(login)
        return steps.pop(0)

    model.play(script)
    result = try_agent(write_env(SPEC), home, {"use": "claude", "sandbox": "landlock"}, retries=1, timeout=120).result
    assert result.verdict == "passed", result.error


@only_codex
def test_what_codex_writes_to_its_login_outlives_the_fresh_home(kind, monkeypatch, tmp_path):
    without_keys(monkeypatch)
    write_dummy_logins(tmp_path)
    (tmp_path / "fresh").mkdir()
    env = ready(kind)[0]._furnish(tmp_path / "fresh")
    subprocess.run(["codex", "login", "--with-api-key"], input=b"renewed", env=env, capture_output=True, check=True)
    assert "renewed" in (tmp_path / ".codex/auth.json").read_text()


@both
def test_no_key_and_no_login_is_refused(kind, monkeypatch):
    without_keys(monkeypatch)
    with pytest.raises(EvalEnvError, match=f"{kind} has no key"):
        ready(kind)


@both
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"patients": 1}}, "Did you mean patience"),
        ({"options": {"patience": -1}}, "patience of the agent \\w+ cannot be -1"),
        ({"options": {"program": "no-such-program"}}, "npm install"),
        ({"options": {"program": "false"}}, "exited with code 1"),
        ({"reasoning_effort": "hihg"}, "Did you mean high"),
    ],
)
def test_bad_settings_are_refused(kind, settings, message):
    with pytest.raises(EvalEnvError, match=message):
        ready(kind, **settings)
