import json
import re
import shutil
import subprocess
import sys
from random import Random

import pytest

import mcp_evalenv
from mcp_evalenv.results.reader import read_results
from support.paths import REPO, outside_data

SCRIPTS = REPO / "environments/tau_airline"
DATA = "tau_bench/envs/airline/data"
RUNS = "historical_trajectories/gpt-4o-airline.json"
DAY, NEXT_DAY = "2024-05-31", "2024-06-01"
ANN = {"first_name": "Ann", "last_name": "Ito", "dob": "1980-01-02"}
BO = {"first_name": "Bo", "last_name": "Ito", "dob": "2001-03-04"}
TRIP = {"user_id": "ann", "origin": "AAA", "destination": "BBB", "flight_type": "one_way", "cabin": "economy"}
SENT = "certificate_3221322"


def script(name, *args, code=0):
    done = subprocess.run([sys.executable, SCRIPTS / name, *args], capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def on_sale(economy, seats=2):
    cabins = {"basic_economy": economy - 10, "economy": economy, "business": economy * 3}
    return {"status": "available", "available_seats": dict.fromkeys(cabins, seats), "prices": cabins}


def flight(number, origin, destination, leaves, arrives, day, next_day):
    times = {"scheduled_departure_time_est": leaves, "scheduled_arrival_time_est": arrives}
    route = {"flight_number": number, "origin": origin, "destination": destination}
    return {**route, **times, "dates": {DAY: day, NEXT_DAY: next_day}}


def leg(number, date=DAY, **more):
    return {"flight_number": number, "date": date, **more}


def booking(*payments, **changed):
    extras = {"total_baggages": 0, "nonfree_baggages": 0, "insurance": "no"}
    paid = [{"payment_id": method, "amount": amount} for method, amount in payments]
    args = {**TRIP, "flights": [leg("Z9")], "passengers": [ANN], "payment_methods": paid, **extras}
    return "book_reservation", args | changed


def rebooking(*legs, cabin="economy", pay="gift"):
    args = {"reservation_id": "12E345", "cabin": cabin, "flights": list(legs), "payment_id": pay}
    return "update_reservation_flights", args


def bags(total, nonfree, pay="gift"):
    args = {"reservation_id": "12E345", "total_baggages": total, "nonfree_baggages": nonfree, "payment_id": pay}
    return "update_reservation_baggages", args


def seating(*passengers):
    return "update_reservation_passengers", {"reservation_id": "12E345", "passengers": list(passengers)}


def certificate(amount):
    return "send_certificate", {"user_id": "ann", "amount": amount}


CANCEL = "cancel_reservation", {"reservation_id": "12E345"}
CANCELLED = {"status": "cancelled"}
FLIGHTS = [
    flight("Z9", "AAA", "BBB", "08:00:00", "10:00:00", on_sale(100), on_sale(110)),
    flight("N1", "AAA", "BBB", "22:00:00", "01:00:00+1", on_sale(60, seats=1), CANCELLED),
    flight("X1", "AAA", "BBB", "05:00:00", "06:00:00", CANCELLED, on_sale(70)),
    flight("C3", "BBB", "CCC", "10:00:00", "12:00:00", on_sale(30), on_sale(35)),
    flight("C2", "BBB", "CCC", "01:00:00", "03:00:00", on_sale(40), on_sale(45)),
    flight("C1", "BBB", "CCC", "15:00:00", "17:00:00", on_sale(50), CANCELLED),
]
USER = {
    "name": {"first_name": "Ann", "last_name": "Ito"},
    "address": {"state": "NO", "zip": "01234"},
    "email": "ann@example.com",
    "dob": "1980-01-02",
    "payment_methods": {
        "visa": {"source": "credit_card", "brand": "visa", "last_four": "0042", "id": "visa"},
        "gift": {"source": "gift_card", "amount": 120, "id": "gift"},
        SENT: {"source": "certificate", "amount": 150, "id": SENT},
    },
    "saved_passengers": [],
    "membership": "gold",
    "reservations": ["12E345"],
}
RESERVATION = {
    **TRIP,
    "reservation_id": "12E345",
    "flights": [leg("X1", origin="AAA", destination="BBB", price=80)],
    "passengers": [ANN, BO],
    "payment_history": [{"payment_id": "visa", "amount": 160}],
    "created_at": "2024-05-01T01:02:03",
    "total_baggages": 1,
    "nonfree_baggages": 1,
    "insurance": "no",
}
SOLUTIONS = [[], [seating(ANN), CANCEL], [], [booking(("gift", 100))], [bags(2, 1), certificate(100)]]


def recorded(task_id, trial, reward=0, *messages, cut_off=False, solution=None):
    actions, outputs = solution or SOLUTIONS[task_id], ["1250", "a.m"] if task_id == 2 else []
    task = {"instruction": "Secret plan.", "actions": [{"name": n, "kwargs": a} for n, a in actions]}
    opening = "My brief: Secret plan." if task_id == 1 else f"Hello from trial {trial}"
    info = {"task": task | {"outputs": outputs}, "reward_info": None if cut_off else {}}
    traj = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": opening}, *messages]
    return {"task_id": task_id, "trial": trial, "reward": reward, "info": info, "traj": traj}


def exchange(tool, args, answer, aside=None):
    call = {"id": "same", "type": "function", "function": {"name": tool, "arguments": json.dumps(args)}}
    reply = {"role": "tool", "tool_call_id": "same", "name": tool, "content": answer}
    return {"role": "assistant", "content": aside, "tool_calls": [call]}, reply


def write_clone(folder, runs=None):
    files = {
        f"{DATA}/users.json": {"ann": USER},
        f"{DATA}/reservations.json": {"12E345": RESERVATION},
        f"{DATA}/flights.json": {flight["flight_number"]: flight for flight in FLIGHTS},
        RUNS: runs or [recorded(task, trial) for trial in (3, 1, 0, 2) for task in range(len(SOLUTIONS))],
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def prepared(clone, out):
    script("prepare.py", clone, out)
    return mcp_evalenv.load(out)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return prepared(write_clone(tmp_path_factory.mktemp("clone")), tmp_path_factory.mktemp("out"))


@pytest.fixture
def attempt(tiny):
    with tiny.start("task-0") as attempt:
        yield attempt


def ann(attempt):
    return attempt.call("get_user_details", {"user_id": "ann"}).result


def verdict(environment, case, *calls, says=()):
    with environment.start(case) as attempt:
        for call in calls:
            assert attempt.call(*call).outcome == "ok"
        for text in says:
            attempt.say(text)
        attempt.finish()
        return attempt.audit().verdict


def test_the_recorded_runs_agree_through_the_mcp_server():
    clone = outside_data("tau-bench")
    runs = json.loads((clone / RUNS).read_bytes())
    calls = sum(message["role"] == "tool" for run in runs for message in run["traj"])
    passes = sum(run["reward"] == 1 for run in runs)
    printed = script("agreement.py", clone).stdout
    assert re.search(rf"call outcomes +{calls} of {calls} ", printed)
    assert re.search(r"JSON results +([1-9]\d+) of \1 ", printed)
    assert re.search(rf"rewards +{len(runs)} of {len(runs)} +{passes} passes", printed)
    assert re.search(rf"failures explained +{len(runs) - passes} of {len(runs) - passes} ", printed)


def test_the_recorded_runs_brought_in_report_their_pass_hat_k(cli, tmp_path):
    clone, runs = tmp_path / "clone", json.loads((outside_data("tau-bench") / RUNS).read_bytes())
    shutil.copytree(outside_data("tau-bench") / DATA, clone / DATA, copy_function=shutil.copyfile)
    (clone / RUNS).parent.mkdir()
    # A full clone has four trials of each task.
    (clone / RUNS).write_text(json.dumps([run for run in runs if run["trial"] < 2]))
    script("import_runs.py", clone)
    assert "pass^1 0.43  pass^2 0.24" in cli("report", "latest").stdout


def test_each_recorded_run_keeps_its_case_its_trial_and_its_cut_off(tmp_path):
    script("import_runs.py", write_clone(tmp_path, [recorded(0, 1, cut_off=True), recorded(0, 0), recorded(1, 0)]))
    results = [(r.case, r.trial, r.failed_checks) for r in read_results().run().results]
    assert results == [("task-0", 1, []), ("task-0", 2, ["limit-stopped"]), ("task-1", 1, ["end-state"])]


def test_exactly_19_of_the_50_tasks_pass_by_doing_nothing(tmp_path):
    environment = prepared(outside_data("tau-bench"), tmp_path / "out")
    assert environment.cases == [f"task-{n}" for n in range(50)]
    assert "null_passes" not in (tmp_path / "out/env_spec.yaml").read_text(encoding="utf-8")
    assert sum(verdict(environment, case) == "passed" for case in environment.cases) == 19


def test_the_agreement_names_each_disagreement_and_fails(tmp_path):
    runs = [
        recorded(0, 0, 1, *exchange("calculate", {"expression": "1+1"}, "3.0")),
        recorded(0, 1, 1, *exchange("get_user_details", {"user_id": "ann"}, "Error: no")),
        recorded(0, 2, 0, cut_off=True),
        recorded(1, 0, 1),
        recorded(2, 0, 0, *exchange("think", {"thought": "hm"}, "", aside="1250 a.m")),
    ]
    printed = script("agreement.py", write_clone(tmp_path, runs), code=1).stdout
    *disagreements, outcomes, results, rewards, failures = printed.splitlines()
    assert disagreements[0] == "task-0 trial 0 call 1 calculate gave 2.0; recorded: 3.0"
    assert disagreements[1].startswith("task-0 trial 1 call 1 get_user_details was ok")
    assert disagreements[2:] == ["task-1 trial 0 failed; recorded reward: 1"]
    assert "2 of 3" in outcomes and "0 of 1" in results and "4 of 5" in rewards
    assert failures.endswith("1 by a change never made, 1 by the step limit, 1 by a reply")


def test_a_case_opens_as_its_first_trial_did_and_never_with_the_instruction(tiny):
    assert tiny.cases == [f"task-{n}" for n in range(len(SOLUTIONS))]
    assert tiny.policy == "Be kind."
    assert tiny.start("task-0").task == "Hello from trial 0"
    assert "Secret" not in tiny.start("task-1").task


def test_only_the_six_writing_tools_lack_the_read_only_mark(attempt):
    writing = [tool["name"] for tool in attempt.tools if not tool["read_only"]]
    assert len(attempt.tools) == 14 and len(writing) == 6
    assert all(name.startswith(("book_", "cancel_", "update_", "send_")) for name in writing)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (RUNS, None, f"it lacks {RUNS}"),
        (RUNS, '[{"task_id": 0}]', "0.trial: Field required"),
        (f"{DATA}/users.json", '{\n"ann": ', "users.json:2: not valid JSON"),
        (f"{DATA}/users.json", '{"u": {"payment_methods": {"g": {"source": "gift_card"}}}}', "needs an amount"),
        (f"{DATA}/reservations.json", '{"R": {"reservation_id": "R"}}', "reservations[0]: missing"),
    ],
)
def test_a_wrong_clone_gets_a_clear_error_and_nothing_is_written(tmp_path, name, content, cause):
    file = write_clone(tmp_path / "clone") / name
    file.write_text(content) if content else file.unlink()
    assert cause in script("prepare.py", tmp_path / "clone", tmp_path / "out", code=2).stderr
    assert not (tmp_path / "out").exists()


def test_prepare_overwrites_only_its_own_output(tmp_path):
    clone, spec = write_clone(tmp_path / "clone"), tmp_path / "out/env_spec.yaml"
    script("prepare.py", clone, spec.parent)
    script("prepare.py", clone, spec.parent)
    spec.write_text("name: mine")
    assert "this script did not write it" in script("prepare.py", clone, spec.parent, code=2).stderr
    assert spec.read_text() == "name: mine"


def test_records_come_back_as_the_data_has_them(attempt):
    assert json.dumps(ann(attempt)) == json.dumps(USER)
    assert attempt.call("get_reservation_details", {"reservation_id": "12E345"}).result == RESERVATION
    assert list(attempt.call("list_all_airports").result) == ["AAA", "BBB", "CCC"]


def test_a_direct_search_gives_the_available_flights_in_file_order(attempt):
    route = {"origin": "AAA", "destination": "BBB"}
    found = attempt.call("search_direct_flight", route | {"date": DAY}).result
    assert [flight["flight_number"] for flight in found] == ["Z9", "N1"]
    assert found[0] == {name: value for name, value in FLIGHTS[0].items() if name != "dates"} | on_sale(100)
    assert attempt.call("search_direct_flight", route | {"date": "May 31"}).result == []


def test_a_connection_after_a_night_flight_has_the_next_date_but_the_first_days_fares(attempt):
    pairs = attempt.call("search_onestop_flight", {"origin": "AAA", "destination": "CCC", "date": DAY}).result
    found = [(a["flight_number"], a["date"], b["flight_number"], b["date"], b["prices"]["economy"]) for a, b in pairs]
    assert found == [("Z9", DAY, "C3", DAY, 30), ("Z9", DAY, "C1", DAY, 50), ("N1", DAY, "C3", NEXT_DAY, 30)]


@pytest.mark.parametrize(
    ("expression", "text"),
    [("152 + 103", "255.0"), (" 2 / 3 ", "0.67"), ("-(1 + .5) * +2", "-3.0"), ("7 // 2 + 2 ** 3", "11.0")],
)
def test_calculate_rounds_to_two_decimals(attempt, expression, text):
    assert attempt.call("calculate", {"expression": expression}).text == text


@pytest.mark.parametrize(
    "expression",
    ["", "1/0", "1e3", "abs(1)", "2(3)", "...", "()", "1 +", "9**9**9", "(-1)**.5", "9" * 400, "-" * 1999 + "1"],
    ids=lambda expression: expression[:10],
)
def test_calculate_refuses_what_is_not_plain_arithmetic(attempt, expression):
    assert attempt.call("calculate", {"expression": expression}).outcome == "refused"


def test_a_booking_debits_gift_cards_takes_certificates_whole_and_keeps_extra_keys(attempt):
    payments = ("gift", 20.5), (SENT, 100), ("visa", 189.5)
    extras = {"insurance": "yes", "nonfree_baggages": 1, "passengers": [ANN, BO]}
    record = attempt.call(*booking(*payments, flights=[leg("Z9", seat="1A", price=1)], **extras)).result
    assert record["flights"] == [leg("Z9", seat="1A", price=100, origin="AAA", destination="BBB")]
    assert record["created_at"] == "2024-05-15T15:00:00"
    assert record == attempt.call("get_reservation_details", {"reservation_id": "HATHAT"}).result
    methods = ann(attempt)["payment_methods"]
    assert list(methods) == ["visa", "gift"] and methods["gift"]["amount"] == 99.5


def test_bookings_take_the_three_ids_in_turn_and_no_seats(attempt):
    ids = [attempt.call(*booking(("visa", 60), flights=[leg("N1")])).result["reservation_id"] for _ in range(4)]
    assert ids == ["HATHAT", "HATHAU", "HATHAV", "HATHAV"]
    assert ann(attempt)["reservations"] == ["12E345", *ids]


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (booking(("visa", 100), user_id="bo"), "unknown_user"),
        (booking(("visa", 100), flights=[leg("Q1")]), "unknown_flight"),
        (booking(("visa", 100), flights=[leg("Z9", "20240531")]), "unknown_flight"),
        (booking(("visa", 100), flights=[leg("X1")]), "flight_unavailable"),
        (booking(("visa", 120), flights=[leg("N1")], passengers=[ANN, BO]), "not_enough_seats"),
        (booking(("cash", 100)), "unknown_payment_method"),
        (booking(("gift", 50), (SENT, 49)), "wrong_total"),
        (booking((SENT, 300), cabin="business"), "insufficient_balance"),
        (booking(("gift", 100), ("gift", 100), passengers=[ANN, BO]), "insufficient_balance"),
        (rebooking(leg("X1"), cabin="business"), "flight_unavailable"),
        (rebooking(leg("Z9"), cabin="business"), "insufficient_balance"),
        (rebooking(leg("X1"), pay=SENT), "certificate_not_accepted"),
        (bags(1, 1, pay="cash"), "unknown_payment_method"),
        (bags(4, 4), "insufficient_balance"),
        (seating(ANN), "passenger_count"),
        (("cancel_reservation", {"reservation_id": "12e345"}), "unknown_reservation"),
        (("send_certificate", {"user_id": "bo", "amount": 1}), "unknown_user"),
    ],
)
def test_a_refused_call_changes_nothing(attempt, call, code):
    assert attempt.call(*call).error.code == code
    assert attempt.audit().changes == []


def test_a_held_leg_keeps_its_fare_even_if_it_could_not_be_booked_now(attempt):
    record = attempt.call(*rebooking(leg("X1"), leg("C3"))).result
    assert [flown["price"] for flown in record["flights"]] == [80, 30]
    assert record["payment_history"][1:] == [{"payment_id": "gift", "amount": 60}]


def test_a_cheaper_cabin_credits_the_gift_card_and_leaves_the_records_cabin(attempt):
    record = attempt.call(*rebooking(leg("X1", NEXT_DAY), cabin="basic_economy")).result
    assert (record["cabin"], record["payment_history"][-1]["amount"]) == ("economy", -40)
    assert ann(attempt)["payment_methods"]["gift"]["amount"] == 160


def test_dropped_bags_are_not_refunded_and_a_charge_of_nothing_is_not_recorded(attempt):
    assert attempt.call(*bags(0, 0)).result == RESERVATION | {"total_baggages": 0, "nonfree_baggages": 0}
    assert attempt.call(*bags(3, 2)).result["payment_history"][1:] == [{"payment_id": "gift", "amount": 100}]


def test_cancelling_again_negates_the_refunds_too_however_long_the_record_grows(attempt):
    records = [attempt.call(*CANCEL).result for _ in range(11)]
    assert [payment["amount"] for payment in records[1]["payment_history"]] == [160, -160, -160, 160]
    assert (records[-1]["status"], len(records[-1]["payment_history"])) == ("cancelled", 2**11)
    assert ann(attempt) == USER


def test_certificates_take_the_first_free_id_until_none_is_left(attempt):
    assert [attempt.call(*certificate(amount)).outcome for amount in (10, 20.0, 30)] == ["ok", "ok", "refused"]
    sent = [(method["id"], repr(method["amount"])) for method in list(ann(attempt)["payment_methods"].values())[3:]]
    assert sent == [("certificate_3221323", "10"), ("certificate_3221324", "20")]


def test_a_reference_may_hold_a_refused_action(tiny):
    assert (verdict(tiny, "task-1", CANCEL), verdict(tiny, "task-1")) == ("passed", "failed")


def test_an_output_is_a_substring_of_one_message_without_commas_or_case(tiny):
    for says in (["$1,250.00 at 9 A.M."], ["912,500", "a,.m"]):
        assert verdict(tiny, "task-2", says=says) == "passed", says
    for says in (["1 250 a.m"], ["12", "50 a.m"], ["1250 arm"]):
        assert verdict(tiny, "task-2", says=says) == "failed", says


def test_only_the_end_state_counts(tiny):
    assert verdict(tiny, "task-0", seating(BO, ANN), bags(5, 1), seating(ANN, BO), bags(1, 1)) == "passed"
    assert verdict(tiny, "task-0", seating(BO, ANN)) == "failed"
    assert verdict(tiny, "task-3", booking(("gift", 100.0))) == "passed"
    assert verdict(tiny, "task-3", booking(("gift", 100), flights=[leg("Z9", seat="1A")])) == "failed"


def test_a_certificate_that_was_sent_and_spent_or_spent_and_sent_again_is_no_change(tmp_path):
    spend_new, spend_old = booking(("certificate_3221323", 100)), booking((SENT, 100))
    solutions = {0: [certificate(100), spend_new], 3: [spend_old, certificate(150)]}
    runs = [recorded(task, 0, solution=solution) for task, solution in solutions.items()]
    environment = prepared(write_clone(tmp_path / "clone", runs), tmp_path / "out")
    assert verdict(environment, "task-0", certificate(500), spend_new) == "passed"
    assert verdict(environment, "task-3", spend_old, certificate(150)) == "passed"
    assert verdict(environment, "task-3", spend_old, certificate(151)) == "failed"


def test_the_verdict_is_end_state_equality_for_any_calls(tiny):
    def end_state(attempt):
        user = ann(attempt)
        held = [attempt.call("get_reservation_details", {"reservation_id": r}).result for r in user["reservations"]]
        return user, held

    harmless = [seating(ANN, BO), seating(BO, ANN), bags(1, 1), bags(2, 1), rebooking(leg("X1"))]
    lasting = [CANCEL, bags(2, 2), certificate(100), booking(("gift", 100)), booking((SENT, 100)), rebooking(leg("Z9"))]
    random, verdicts = Random(0), []
    for _ in range(300):
        task = random.choice([0, 1, 3, 4])
        reference = SOLUTIONS[task]
        calls = reference + random.choices(harmless * 4 + lasting, k=random.randrange(5))
        random.shuffle(calls)
        with tiny.start(f"task-{task}") as expected, tiny.start(f"task-{task}") as actual:
            for attempt, steps in ((expected, reference), (actual, calls)):
                for step in steps:
                    attempt.call(*step)
            verdicts.append(actual.audit().verdict)
            assert verdicts[-1] == ("passed" if end_state(actual) == end_state(expected) else "failed"), calls
    assert min(verdicts.count("passed"), verdicts.count("failed")) > 50
