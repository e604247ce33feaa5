import json
import re

import pytest

from mcp_evalenv.spec.rows import documents, row_file
from support.paths import REPO

FIELDS = {"order_id": "text", "total": "money", "note": "text?"}
ROWS = [["A", 1.5, None], ["B", 2, "x"]]
CLEAN = "order_id,total,note\nA,1.5,\nB,2,x\n"


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\norder_id;total;note\nA;1,5;\nB;2;x",
        "Order ID|TOTAL |Note\rA|1.5|\r\r  \rB|2|x\r||",
        "Orders, by total; 2026\nTotal:;2\n\norder-id;total;note;;\nA;1,5;;;\n;;;;\nB;2;x;;\n",
        "orderId;total;note\nA;1.5;;\nB;2;x;\n",
        "order_id,total,note,\nA,1.5,\nB,2,x\n",
        'note, total, order_id\n, 1.5, "A"\n"x", 2, B \n',
    ],
)
def test_a_layout_gives_the_clean_rows(read, text):
    assert read(text, FIELDS) == read(CLEAN, FIELDS) == ROWS


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("", "1: ", "empty"),
        ("A,1.5,\n", "1: row 1: ", "no row at the top names a field"),
        (CLEAN + "C,3\n", "4: row 4, column note: ", "2 cells"),
        (CLEAN + "C,3,50,\n", "4: row 4: ", "4 cells"),
        ("order_id,total,note\nA,1,50,\nB,2,50,\n", "2: row 2: ", "4 cells"),
        (CLEAN + 'C,3,"two\nlines"\nD,x,\n', "6: row 5, column total: ", "expected a number"),
        (CLEAN + 'C,3,"open\nD,4,\n', "4: row 4: ", "never closed"),
        (CLEAN + "C,,\n", "4: row 4, column total: ", "the cell is empty"),
        (CLEAN + CLEAN, "4: row 4: ", "header is repeated"),
        ("Z,9,z\n" + CLEAN, "1: row 1: ", "above the header"),
        (CLEAN + "Grand Total,3.5,\n", "4: row 4: ", "`totals: skip`"),
        (CLEAN + "合计,3.5,\n", "4: row 4: ", "`totals: skip`"),
        ("order_id,total,notes\n", "1: row 1, column 3: ", "`columns: {notes: null}`. Did you mean note?"),
        ("order_id,total,Total\n", "1: row 1, column 3: ", "duplicate column Total"),
        ("order_id,note\n", "1: row 1: ", "missing column total"),
        (",order_id,total\n0,A,1\n", "2: row 2, column 1: ", "no heading"),
    ],
)
def test_a_wrong_layout_is_refused_with_its_place(refused, text, place, words):
    message = refused(text, FIELDS)
    assert f"t.csv:{place}" in message and words in message


def test_options_settle_a_layout(read):
    text = "~Nr.~Betrag~note~Intern\n0~A~1.5~~q\n1~B~2~x~r\n~Summe~3.5~~\n"
    columns = {"": None, "nr": "order_id", "Betrag": "total", "Intern": None}
    assert read(text, FIELDS, delimiter="~", columns=columns, totals="skip") == ROWS
    assert read(CLEAN + "Total,3.5,\n", FIELDS, totals="keep")[2] == ["Total", 3.5, None]
    assert read(CLEAN + "Total,4,an oil company\n", FIELDS)[2][0] == "Total"


@pytest.mark.parametrize(
    ("options", "words"),
    [({"sheet": "a"}, "no effect"), ({"delimiter": ";;"}, "one character"), ({"columns": {"a": "totl"}}, "mean total")],
)
def test_a_wrong_option_is_reported_in_the_spec(refused, options, words):
    assert re.match(f"(?s)env_spec.yaml:1: .*{words}", refused(CLEAN, FIELDS, **options))


def test_at_most_five_bad_rows_are_reported(refused):
    assert refused(CLEAN + "".join(f"{n},x{n},\n" for n in range(99)), FIELDS).count("t.csv:") == 5


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jsonl", '\ufeff{"order_id": "A", "total": 1.5}\r\n\r\n{"Order ID": "B", "total": "2,00 €", "note": "x"}'),
        ("t.json", '{"A": {"Total": "1,5"}, "B": {"total": 2, "note": "x"}}'),
        ("t.yaml", "- {order_id: A, total: 1.5}\n- Order ID: B\n  total: $2\n  note: x\n"),
        ("t.YML", "A: {total: 1.5}\nB: {total: 2, note: x}\n"),
    ],
)
def test_documents_give_the_clean_rows(read, name, text):
    assert read(text, FIELDS, name) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("t.jsonl", '{"order_id": "A", "total": 1}\n\n{"order_id": "B",\n', "t.jsonl:3: not valid JSON"),
        ("t.jsonl", "\n", "t.jsonl:1: the file is empty"),
        ("t.json", '[{"order_id": "A",\n"Total": "1,234"}]', "t.json:2: [0].Total: "),
        ("t.json", '[{"total": 1,\n"Total": 2}]', "t.json:2: [0].Total: duplicate key"),
        ("t.yaml", "- order_id: A\n  Total: 1.005\n", "t.yaml:2: [0].Total: "),
    ],
)
def test_a_problem_in_a_document_has_its_own_line_and_key(refused, name, text, words):
    assert words in refused(text, FIELDS, name)


@pytest.mark.parametrize("window", [1, 2, 3, 7, 50])
def test_json_reads_the_same_wherever_its_window_ends(read, refused, monkeypatch, window):
    monkeypatch.setattr(documents, "MEGABYTE", window)
    values = [-1.5e-7, '😀"\\', [True, None, False], {"a": {}}, 12345]
    text = json.dumps({f"key {n}": {"v": value} for n, value in enumerate(values)}, indent=1)
    fields = {"id": "text", "v": "json"}
    assert [value for _, value in read(text, fields, "t.json")] == values
    line = text[: text.index("12345")].count("\n") + 1
    assert f"t.json:{line}: " in refused(text.replace("12345", "nul"), fields, "t.json")


@pytest.mark.parametrize("name", ["t.csv", "t.json", "t.jsonl"])
def test_a_row_past_the_limit_is_refused(refused, monkeypatch, name):
    for module in (row_file, documents):
        monkeypatch.setattr(module, "ROW_CHARACTERS", 100)
    assert "longer than the limit" in refused('["' + "x" * 200, FIELDS, name)


def test_the_example_in_the_manual_runs_and_a_case_changes_only_filled_cells(load_env):
    spec, table = re.findall(r"(?s)```(?:yaml|csv)\n(.*?)```", (REPO / "docs/reference/rows.md").read_text("utf-8"))
    spec += "version: 1\nname: n\ntools: {read: {description: Read., steps: [rows: select * from orders]}}\n"
    spec += "cases: {c: {task: Go., goal: [call: read], rows: {orders: {file: case.tsv}}}}"
    env = load_env(spec, {"orders.csv": table, "case.tsv": "ID\tPaid\tTotal\n0042\tyes\t\n"})
    assert [list(row.values()) for row in env.start("c").call("read").result] == [
        ["0041", "Müller", 1234.5, "2026-03-25", True],
        ["0042", "Weiß", -80, "2026-04-03", True],
    ]
