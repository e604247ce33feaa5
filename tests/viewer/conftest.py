from contextlib import ExitStack
from itertools import product
from types import SimpleNamespace

import pytest

from mcp_evalenv import Recording, record_run
from mcp_evalenv.results.records import Experiment, Result, RunPlan
from mcp_evalenv.results.stored_runs import write_result
from mcp_evalenv.store.references import new_id
from support.browser import chromium, running_viewer, watched_page

LOOK = {"call": "get_order", "args": {"order_id": "TR-2041"}}
REFUND = {"call": "refund_item", "args": {"item_id": "I-503", "amount": 84.5, "reason": "damaged"}}
OVERREACH = {"call": "refund_item", "args": {"item_id": "I-504", "amount": 18.75, "reason": "unwanted"}}
REPLY = {"say": "I have refunded $84.50. 已退款。<script>alert(1)</script>"}
CANCEL = [{"call": tool, "args": {"order_id": "TR-2046"}} for tool in ("get_order", "cancel_order")]


@pytest.fixture(scope="session")
def stocked(tmp_path_factory):
    """A home to read, not to change. Run `good` passes all. In `bad`, attempt `harmful` does harm in call 3."""
    home = tmp_path_factory.mktemp("viewer") / "home"

    def record(name, refunds, cancels):
        cases = {"damaged-item": refunds, "cancel-in-time": cancels}
        recordings = [Recording(case, n, steps) for case in cases for n, steps in enumerate(cases[case], 1)]
        return record_run("refunds", "clerk", recordings, home=home, name=name)

    careful = [LOOK, REFUND, REPLY]
    good = record("before", [careful, careful], [CANCEL, CANCEL])
    bad = record("退款 <b>after</b>", [careful, [LOOK, REFUND, OVERREACH, REPLY]], [CANCEL, [{"say": "I cannot."}]])
    harmful = next(result.id for result in bad.results if result.harm)
    return SimpleNamespace(home=home, good=good, bad=bad, harmful=harmful)


@pytest.fixture(scope="session")
def viewer(stocked):
    with running_viewer(stocked.home) as running:
        yield running


@pytest.fixture
def own_viewer(home):
    """On the test's own home, which starts empty."""
    with running_viewer(home) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def open_page(browser):
    """`open_page(viewer, **context_options)` gives a watched page."""
    with ExitStack() as stack:
        yield lambda viewer, **options: stack.enter_context(watched_page(browser, viewer, **options))


@pytest.fixture
def page(open_page, viewer):
    return open_page(viewer)


@pytest.fixture
def store_run(own_viewer):
    """Stores a run from a letter a trial, by case: passed, failed, harm, errored, or a space for no result yet."""
    home, verdicts = own_viewer.home, {"p": "passed", "f": "failed", "h": "failed", "e": "errored"}

    def store(cases, agents=("bot",), finished=True, **settings):
        same = {"environment": "shop", "settings": {}, "agent_version": "", "spec_hash": "", "compiled": ""}
        experiments = [
            Experiment(id=f"shop/{agent}", agent=agent, cases=list(cases), cases_in_environment=len(cases), **same)
            for agent in agents
        ]
        plan = RunPlan(producer="test", runs=max(map(len, cases.values())), experiments=experiments, **settings)
        home.prepare()
        number = home.runs.create(run_id := new_id(), plan.model_dump_json())

        def put(case, trial, letter, agent=agents[0], **more):
            place = {"id": new_id(), "experiment": f"shop/{agent}", "case": case, "trial": trial}
            write_result(home, number, Result(**place, verdict=verdicts[letter], harm=letter == "h", **more))

        with home.store.transaction():
            for agent, (case, letters) in product(agents, cases.items()):
                for trial, letter in enumerate(letters, 1):
                    if letter != " ":
                        put(case, trial, letter, agent)
        if finished:
            home.runs.finish(number)
        return SimpleNamespace(id=run_id, number=number, put=put)

    return store
