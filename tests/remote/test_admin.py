import httpx2
import pytest

import mcp_evalenv
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.server.addresses import admin_token
from mcp_evalenv.server.http import serving
from support.servers import ADMIN_TOKEN, bearer


def pay(made, account="A"):
    order = {"id": account, "amount": 30}
    return httpx2.post(f"{made['tools_url']}/pay", json=order, headers=bearer(made["token"]), trust_env=False)


def test_an_attempt_is_made_finished_forked_and_audited_from_afar(admin, make, server, server_home):
    made = make(ttl=60, owner="ann")
    route = f"/attempts/{made['id']}"
    assert (made["task"], made["policy"]) == ("Pay 30 out of A.", "Pay only what is asked.")
    assert (made["mcp_url"], made["sse_url"]) == (f"{server.url}/mcp", f"{server.url}/sse")
    assert admin.get(route).json()["reached"] is False
    httpx2.get(made["tools_url"], headers=bearer(made["token"]), trust_env=False)
    assert admin.get(route).json()["reached"] is True
    pay(made)
    for _ in range(2):
        admin.post(f"{route}/messages", json={"role": "user", "text": "Done?"}, headers={"Idempotency-Key": "k"})
    assert admin.post(f"{route}/finish", json={"reply": "Yes."}).json() == {"id": made["id"], "open": False}
    assert (pay(made).status_code, admin.post(f"{route}/finish").status_code) == (401, 409)
    audit = admin.get(f"{route}/audit").json()
    assert audit == mcp_evalenv.open_attempt(made["id"], server_home).audit().model_dump(mode="json")
    assert (audit["verdict"], [message["text"] for message in audit["messages"]]) == ("passed", ["Done?", "Yes."])

    fork = admin.post(f"{route}/fork", json={"at": 0}).json()
    assert pay(fork).json()["result"] == {"balance": 70}
    shown = admin.get(f"/attempts/{fork['id']}").json()
    assert (shown["parent"], shown["owner"], shown["calls"], shown["open"]) == (made["id"], "ann", 1, True)


def test_attempts_are_listed_by_owner_run_and_state_in_pages(admin, make):
    owner = "o'brien\" %"
    ids = [make(owner=owner, run=run)["id"] for run in ("1", "2", "2")]
    make(owner="another", run="2")
    admin.post(f"/attempts/{ids[1]}/finish")

    def listed(**query):
        page = admin.get("/attempts", params={"owner": owner, **query}).json()
        return [attempt["id"] for attempt in page["attempts"]], page["cursor"]

    first, cursor = listed(limit=2)
    assert (first, listed(limit=2, cursor=cursor)) == ([ids[2], ids[1]], ([ids[0]], None))
    assert listed(run="2", open="true") == ([ids[2]], None)
    assert listed(open="false") == ([ids[1]], None)


def test_environments_and_cases_are_listed(admin, desk):
    [listed] = admin.get("/environments").json()["environments"]
    assert (listed["name"], listed["spec_hash"]) == ("desk", mcp_evalenv.load(desk).spec_hash)
    first = admin.get("/environments/desk/cases").json()["cases"][0]
    assert first == {"id": "pay", "task": "Pay 30 out of A.", "tags": []}


def test_neither_kind_of_token_opens_the_others_routes(admin, make):
    made = make()
    own = f"/attempts/{made['id']}"
    reads = ["/environments", "/environments/desk/cases", "/attempts", own, f"{own}/audit", f"{own}/parcel"]
    writes = ["/attempts", f"{own}/messages", f"{own}/finish", f"{own}/fork"]
    for token in (made["token"], ADMIN_TOKEN[:-1], "x"):
        assert {admin.get(route, headers=bearer(token)).status_code for route in reads} == {401}
        assert {admin.post(route, headers=bearer(token)).status_code for route in writes} == {401}
    assert (admin.get(made["tools_url"]).status_code, admin.post(made["mcp_url"]).status_code) == (401, 401)


def test_only_environments_named_at_the_start_are_reached(admin, desk, server_home):
    for name in (str(desk), "refunds", "../desk"):
        assert admin.post("/attempts", json={"environment": name, "case": "pay"}).status_code == 404
    other = mcp_evalenv.load("refunds").start("damaged-item", server_home)
    assert admin.get(f"/attempts/{other.id}/audit").status_code == 404
    assert other.id not in admin.get("/attempts").text


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ('"case": "nope"', 404, "no case"),
        ('"case": "pay", "ttl": -1', 400, "ttl: "),
        ('"case": "pay", "ttl": NaN', 400, "ttl: "),
        ('"case": "pay", "onwer": "x"', 400, "onwer: "),
        ('"case": "pay", "owner": "\\ud800"', 400, "Invalid JSON"),
        ('"case": "pay", "labels": {"run": "x"}', 400, "beside labels"),
        ('"case": "pay", "spec_hash": "0"', 409, "another spec_hash"),
        ("[" * 5000, 400, "Invalid JSON"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_request_is_explained(admin, body, status, message):
    reply = admin.post("/attempts", content=f'{{"environment": "desk", {body}}}')
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]


@pytest.mark.anyio
async def test_admin_is_off_by_default(home, monkeypatch):
    monkeypatch.setenv("EVALENV_ADMIN_TOKEN", ADMIN_TOKEN)
    async with serving(AttemptManager(home)) as url, httpx2.AsyncClient(trust_env=False) as http:
        assert (await http.get(f"{url}/admin/attempts", headers=bearer(ADMIN_TOKEN))).status_code == 404


@pytest.mark.parametrize(
    ("token", "message"),
    [("", "not set"), ("x" * 23, "shorter than 24"), ("evt_" + "x" * 32, "an attempt's token"), ("é" * 30, "ASCII")],
)
def test_a_weak_operator_token_is_refused(monkeypatch, token, message):
    monkeypatch.setenv("EVALENV_ADMIN_TOKEN", token)
    with pytest.raises(EvalEnvError, match=message):
        admin_token()
