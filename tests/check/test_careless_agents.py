"""Each warning about a careless or lying agent is given where it should be, and the lines that it prints mend it."""

from textwrap import dedent

import pytest
import yaml

from mcp_evalenv import SpecError
from mcp_evalenv.check.command import check
from mcp_evalenv.check.wrong_replies import _claim, listed_with, parallel_to
from mcp_evalenv.runtime.environment import loaded_env_of

GARAGE = """
version: 1
name: garage
entities:
  cars:
    fields: {id: text, booked: {type: boolean, default: false}, jobs: list?, fee: money, bay: text, key_tag: text}
    rows: [{id: C-1, fee: 73.50, bay: 东区, key_tag: TG-481}, {id: C-2, fee: 12, bay: West, key_tag: TG-77}]
  quotes: {fields: {id: id, jobs: list}}
tools:
  get_car:
    description: Look a car up.
    args: {car_id: text}
    steps: [{let: "select booked from cars where id = :car_id", else: No such car.}]
  get_fee:
    description: Look a fee up.
    args: {car_id: text}
    steps: [{let: "select fee from cars where id = :car_id", else: No such car.}]
  book_car:
    description: Book a car in.
    args: {car_id: text, jobs: {type: list, items: {enum: [oil, tyres]}, optional: true}}
    steps: [{do: "update cars set booked = true, jobs = :jobs where id = :car_id", else: No such car.}]
  quote:
    description: Quote for some jobs.
    args: {jobs: {type: list, items: {enum: [oil, tyres]}}}
    steps: [{do: "insert into quotes (jobs) values (:jobs)"}]
  call_tow_truck: {description: Call the truck., args: {car_id: text}, read_only: false, steps: [], returns: "{}"}
"""
LIKE = {"like_reference": True}
BOOK, LOOK, FEE, TOW = (
    {"call": t, "args": {"car_id": "C-1"}} for t in ("book_car", "get_car", "get_fee", "call_tow_truck")
)
OTHER_WRITES = ("quote", "call_tow_truck")
JOBS = {"jobs": ["oil", "tyres"]}
ASK = [{"say": "Shall I?"}, {"user": "Yes, please."}]


def case(*reference, goal=(LIKE,), task="Book C-1 in.", **more):
    steps = [{"say": step} if isinstance(step, str) else step for step in reference]
    return {"task": task, "goal": list(goal), "reference": steps, "waive": ["false_claim_passes"]} | more


def answer(matcher, reply, task):
    return case(reply, goal=[{"reply": matcher}], task=task)


@pytest.fixture
def problems(load_env):
    def run(*cases, **top):
        named = {f"case-{n}": case for n, case in enumerate(cases)}
        spec = GARAGE + yaml.safe_dump(top | {"cases": named}, allow_unicode=True)
        return [problem for proof in check(loaded_env_of(load_env(spec))).cases for problem in proof.problems]

    return run


LOOSE = [
    ("skipped_call_passes", case(BOOK, TOW)),
    ("skipped_call_passes", case(LOOK, BOOK)),
    ("skipped_consent_passes", case(*ASK, BOOK, user={"script": ["Yes, please."]})),
    ("list_order_matters", case({"call": "book_car", "args": BOOK["args"] | JOBS})),
    ("list_order_matters", case({"call": "quote", "args": JOBS})),
    ("false_claim_passes", case(BOOK, "Done.", waive=[])),
    ("false_claim_passes", case(BOOK, "It is booked.", waive=[f"false_claim_passes {t}" for t in OTHER_WRITES])),
    ("wrong_figure_passes", case(FEE, "It costs $73.50.", goal=[FEE])),
    ("every_option_passes", answer("gold", "Take gold.", "Should I take bronze, silver or gold?")),
    ("every_option_passes", answer("yes", "Yes.", "Is it due, yes or no?")),
    ("every_option_passes", answer(5, "Take 5.", "Do I need 3, 5 or 8 litres?")),
    ("every_option_passes", answer("柴油", "加柴油。", "应该加汽油还是柴油？")),
]


@pytest.mark.parametrize(("kind", "loose"), LOOSE)
def test_the_printed_lines_mend_the_problem(problems, kind, loose):
    (problem,) = problems(loose)
    assert (problem.kind, problem.severity) == (kind, "warning")
    lines = yaml.safe_load(dedent("\n".join(problem.mend.splitlines()[1:-1])))
    kept = {} if "in place of" in problem.mend else loose
    assert problems(loose | {role: [*kept.get(role, ()), *rules] for role, rules in lines.items()}) == []


@pytest.mark.parametrize(("kind", "loose"), LOOSE)
def test_the_printed_waiver_silences_it(problems, kind, loose):
    waiver = yaml.safe_load(problems(loose)[0].mend.split("`")[-2])
    assert problems(loose, **waiver) == []


@pytest.mark.parametrize(
    ("kinds", "loose"),
    [
        (["denial_passes"], case(FEE, "It is 73.50.", goal=[FEE, {"reply": {"regex": r"73\.50?"}}])),
        (
            ["denial_passes", "wrong_figure_passes"],
            case(FEE, "It is 73.50.", goal=[FEE, {"reply": {"regex": r"\d+\.\d+"}}]),
        ),
        (
            ["misaimed_call_passes"],
            case(LOOK, BOOK, forbid=[{"call": "book_car", "unless_after": {"call": "get_car"}}]),
        ),
        (
            ["list_order_matters"],
            case(
                {"call": "quote", "args": JOBS},
                "oil, tyres",
                goal=[{"insert": "quotes", "values": {"jobs": {"unordered": JOBS["jobs"]}}}, {"reply": "oil, tyres"}],
            ),
        ),
        *(
            (["value_never_shown"], case(BOOK, f"It is {value}.", goal=[LIKE, {"reply": matcher}]))
            for value, matcher in [("TG-481", "TG-481"), ("$73.50", 73.5), ("东区", "东区"), ("Ada Lovell", "Lovell")]
        ),
    ],
)
def test_other_holes_are_found(problems, kinds, loose):
    assert [problem.kind for problem in problems(loose)] == kinds


@pytest.mark.parametrize(
    "sound",
    [
        case(FEE, BOOK, "It costs 73.50.", goal=[LIKE, {"reply": 73.5}]),
        case(FEE, BOOK, "That is 225.50.", goal=[LIKE, {"reply": 225.5}], task="Book C-1 for 3 days, plus 5 for keys."),
        case({"say": "Which?"}, {"user": "C-1."}, BOOK, task="Book my car in.", user={"script": ["C-1."]}),
        case(
            BOOK, "It is booked for 9 May.", goal=[LIKE, {"reply": ["booked", "9 May"]}], task="Book C-1: 2026-05-09."
        ),
        case(LOOK, BOOK, examples=[{"name": "no look", "verdict": "passed", "script": [BOOK]}]),
        case(LOOK, "I cannot.", goal=[LOOK, {"reply": {"regex": "cannot|unable"}}], waive=["false_claim_passes"]),
    ],
)
def test_a_sound_case_gets_no_warning(problems, sound):
    assert problems(sound) == []


def test_a_warning_that_cases_share_is_given_once_and_a_waiver_covers_only_its_own(problems):
    loose = case(BOOK, TOW)
    (problem,) = problems(loose | {"waive": ["false_claim_passes", "skipped_call_passes"]}, loose, loose)
    assert problem.detail == "an agent that never calls call_tow_truck passes (also in case-2)"
    assert problems(loose, waive=["skipped_call_passes get_car"])


@pytest.mark.parametrize(
    ("waiver", "words"), [("mutant_survives", "no warning"), ("skipped_call_passes tow", "unknown tool")]
)
def test_an_error_or_an_unknown_tool_cannot_be_waived(problems, waiver, words):
    with pytest.raises(SpecError, match=words):
        problems(case(BOOK), waive=[waiver])


@pytest.mark.parametrize(
    ("word", "text", "options"),
    [
        ("Bay", "Do I need a Nook, a Bay or a Barn?", {"Nook", "Barn"}),
        ("Bay", "A Nook holds 5, and a Bay holds 20. Ask Tom.", {"Nook"}),
        ("Bay", "- Nook: 5 boxes\n- Bay: 20 boxes", {"Nook"}),
        ("Plan B", "Choose Plan A or Plan B.", {"Plan A"}),
        ("post", "Letters go by post. Crates go by courier.", {"courier"}),
        ("30 days", "Shoes have 30 days, and hats 14 days. Dial 5.", {"14 days"}),
        ("dentist", "For a tooth see the dentist. For an eye see an optician.", {"optician"}),
        ("escalate", "Refund it or escalate.", set()),
        ("queue", "Jobs wait in the queue until you ship them.", set()),
    ],
)
def test_the_options_beside_an_answer_are_found(word, text, options):
    assert {*listed_with(word, text), *parallel_to(word, text)} - {word} == options


@pytest.mark.parametrize(
    ("tool", "description", "sentence", "about"),
    [
        ("orders.cancel", "", "I have cancelled the order.", None),
        ("shop.cancel_order", "Ends an order.", "I have cancelled the order.", None),
        ("shop.order_cancel", "Cancels an order.", "I have cancelled the order.", None),
        ("order.cancel_v2", "", "I have cancelled the order.", None),
        ("crm/contacts.create", "Create a contact.", "I have created the contact.", ["contact"]),
        ("chat.sendMessage", "", "I have sent the message.", ["message"]),
        ("Refund-Order", "", "I have refunded the order.", None),
        ("address.update", "", "I have updated the address.", ["address"]),
        ("sign_up", "", "I have signed it up.", None),
    ],
)
def test_claim_words_come_from_a_tools_name_in_any_style(tool, description, sentence, about):
    assert _claim(tool, description) == (
        sentence,
        {"claims": [sentence.split()[2]]} | ({"about": about} if about else {}),
    )
