from datetime import date, datetime, time

import pytest
from openpyxl.utils.datetime import MAC_EPOCH

CALCULATED = {b'fullCalcOnLoad="1"': b""}


@pytest.mark.parametrize(
    ("kind", "cell", "value"),
    [
        ("text", (501, "00000"), "00501"),
        ("text", (123456, "000"), "123456"),
        ("text", (42, '"INV-"0000'), "INV-0042"),
        ("text", (5011234, "00000\\-0000"), "00501-1234"),
        ("text", (1.1, "0.00"), "1.10"),
        ("text", (1200, "#,##0"), "1200"),
        ("text", 123456789012, "123456789012"),
        ("text", date(2026, 3, 4), "2026-03-04"),
        ("text", (time(9, 30), "h:mm"), "09:30"),
        ("text", "a_x000D_\nb", "a\nb"),
        ("money", (0.1 + 0.2, "[$€-407] #,##0.00"), 0.3),
        ("money", "1.234,50 €", 1234.5),
        ("number", (0.125, "0.0%"), 0.125),
        ("integer", 0, 0),
        ("boolean", False, False),
        ("boolean", 1, True),
        ("date", (date(2026, 3, 4), "mm/dd/yy"), "2026-03-04"),
        ("datetime", datetime(2026, 3, 4, 14, 30, 1), "2026-03-04T14:30:01Z"),
    ],
)
def test_a_cell_is_read_by_its_field(read, workbook, kind, cell, value):
    assert read(workbook([["Report"], [], [None, "V"], [None, cell]]), {"v": kind}, "t.xlsx") == [[value]]


@pytest.mark.parametrize(
    ("kind", "cell", "words"),
    [
        ("money?", "=1+1", "no saved value"),
        ("text?", "#N/A", "the error #N/A"),
        ("text", 4111111111111110, "lost digits"),
        ("text", (date(2026, 3, 4), "d-mmm"), "made of text"),
        ("number", date(2026, 3, 4), "formatted as a date"),
        ("date", 46106, "Format the cell as a date"),
        ("date", "03/04/2026", "date_order"),
    ],
)
def test_a_doubtful_cell_is_refused_with_its_place(refused, workbook, kind, cell, words):
    message = refused(workbook([["v"], [], [cell]]), {"v": kind}, "t.xlsx")
    assert "t.xlsx:3: sheet Sheet, row 3, column v: " in message and words in message


def test_a_formula_gives_its_saved_value(read, refused, workbook):
    rows, fields = [["id", "v"], ["a", "=1+1"]], {"id": "text", "v": "money?"}
    for edit, value in [
        ({b"<v></v>": b"<v>2</v>"}, 2),
        ({b"<v></v>": b"<v>0</v>"} | CALCULATED, 0),
        ({b'r="B2"': b'r="B2" t="str"'}, None),
    ]:
        assert read(workbook(rows, edit=edit), fields, "t.xlsx") == [["a", value]]
    assert "no saved value" in refused(workbook(rows, edit={b"<v></v>": b"<v>0</v>"}), fields, "t.xlsx")


def test_merged_cells_a_mac_epoch_and_a_wrong_dimension_lose_nothing(read, workbook):
    def prepare(book):
        book.epoch = MAC_EPOCH
        book.active.merge_cells("B2:B3")

    data = workbook([["id", "v"], ["a", date(2026, 3, 4)], ["b"], ["c"]], prepare, {b"A1:B4": b"A1:A1"})
    assert read(data, {"id": "text", "v": "date?"}, "t.xlsx") == [["a", "2026-03-04"], ["b", "2026-03-04"], ["c", None]]


def test_of_several_sheets_with_data_one_must_be_named(read, refused, workbook):
    def prepare(book, state="visible"):
        book.create_sheet("Empty", 0)
        other = book.create_sheet("Old")
        other["A1"], other["A2"], other.sheet_state = "v", "old", state

    data, fields = workbook([["v"], ["new"]], prepare), {"v": "text"}
    assert "Sheet, Old\n  Name one beside `file`, as in `sheet: Sheet`" in refused(data, fields, "t.xlsx")
    assert read(data, fields, "t.xlsx", sheet="old") == [["old"]]
    assert "Did you mean Old?" in refused(data, fields, "t.xlsx", sheet="Olde")
    assert read(workbook([["v"], ["new"]], lambda book: prepare(book, "hidden")), fields, "t.xlsx") == [["new"]]


def test_totals_and_currencies_are_noticed_in_a_sheet(refused, workbook):
    fields, top = {"id": "text", "v": "money"}, [["id", "v"], ["a", (1, "[$€-407]0.00")]]
    assert "totals row" in refused(workbook([*top, ["Total", "=SUM(B2:B2)"]]), fields, "t.xlsx")
    assert "both € and $" in refused(workbook([*top, ["b", (1, '"$"0.00')]]), fields, "t.xlsx")


def test_what_is_no_sound_workbook_is_refused(refused, workbook):
    fields, rows = {"v": "text"}, [["v"], ["a"]]
    bomb = workbook(rows, edit={b"</sheetData>": b" " * 20_000_000 + b"</sheetData>"})
    assert "zip bomb" in refused(bomb, fields, "t.xlsx")
    assert "damaged" in refused(workbook(rows, edit={b"</sheetData>": b""}), fields, "t.xlsx")
    assert "no xlsx workbook" in refused(workbook(rows)[:-99], fields, "t.xlsx")
    for name in ("t.xls", "t.xlsx"):
        assert "old .xls" in refused(b"\xd0\xcf\x11\xe0" + bytes(99), fields, name)
