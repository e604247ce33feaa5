"""What could silently become a wrong amount, or a row that is none."""

import json
from datetime import time

import pytest

SALES = {"id": "id", "name": "text?", "currency": "text?", "total": "money"}
TOP = "name,currency,total\nAcme,EUR,10\nBolt,EUR,20\n"


@pytest.fixture
def names(read):
    def of(text, name="t.csv", **options):
        return [row[1] for row in read(text, SALES | {"id": "id?"}, name, **options)]

    return of


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        ("money", ["1.200 €", "15.000 €", "950 €"]),
        ("money", ["1.200", "950"]),
        ("money", ["$1.200"]),
        ("money", ["1.200 €", "12.50 €"]),
        ("number", ["1.200 €", "950 €"]),
        ("number", ["1.200", "950 EUR"]),
        ("integer", ["1.000 €"]),
    ],
)
@pytest.mark.parametrize("beside", ["2", "2.5"])
def test_thousands_are_never_taken_for_decimals(read, refused, kind, cells, beside):
    text, fields = "v,w\n" + "".join(f"{cell},{beside}\n" for cell in cells), {"v": kind, "w": "number"}
    if (kind, beside) == ("integer", "2"):
        assert read(text, fields, decimal=",") == [[1000, 2]]
    assert "`decimal:" in refused(text, fields)
    assert "`decimal:" in refused(json.dumps([{"v": cell, "w": beside} for cell in cells]), fields, "t.json")


def test_a_column_can_show_that_it_has_three_decimals(read):
    assert read("k,v\na,1.200\nb,0.500\n", {"k": "text", "v": "money"}) == [["a", 1.2], ["b", 0.5]]
    assert read('k,v\na,1.200 €\nb,"9,50 €"\n', {"k": "text", "v": "money"}) == [["a", 1200], ["b", 9.5]]


@pytest.mark.parametrize("zero", [" $ -   ", "$-", " -   € ", "€ -", " -   ", '" - "', "CHF -.--", "£ –"])
@pytest.mark.parametrize("kind", ["money", "integer", "number?"])
def test_an_accounting_zero_is_zero(read, zero, kind):
    assert read(f"k;v\n - ;{zero}\n", {"k": "text", "v": kind}) == [["-", 0]]


def test_a_bare_dash_may_mean_no_value(refused):
    assert "Write 0 for zero" in refused("k,v\na,-\n", {"k": "text", "v": "money?"})


@pytest.mark.parametrize("last", ["Celkem,,30", "Итого,EUR,30", "Total Q1,,30", ",,30", 'Razem,EUR,"30,00"'])
def test_a_row_that_sums_those_above_is_a_total_whatever_its_label(names, refused, last):
    assert "t.csv:4: row 4: this looks like a totals row" in refused(f"{TOP}{last}\n", SALES | {"id": "id?"})
    assert names(f"{TOP}{last}\n", totals="skip") == ["Acme", "Bolt"]
    assert len(names(f"{TOP}{last}\n", totals="keep")) == 3


@pytest.mark.parametrize(
    "rest",
    [
        "Razem,,30\nCord,EUR,5\nDyna,EUR,9\n",
        "Razem,EUR,30\nCord,EUR,5\nDyna,EUR,9\nRazem,EUR,14\n",
        "Razem,EUR,30\nCord,EUR,5\nRazem,EUR,5\nDyna,EUR,9\nRazem,EUR,9\nOgółem,EUR,44\n",
        "Cord,EUR,3.33\nDyna,EUR,3.33\nYhteensä,EUR,36.67\n",
    ],
)
def test_subtotals_and_rounded_sums_are_totals_too(names, refused, rest):
    assert "`totals: skip`" in refused(TOP + rest, SALES | {"id": "id?"})
    assert names(TOP + rest, totals="skip") == ["Acme", "Bolt", "Cord", "Dyna"]


def test_a_total_is_noticed_in_sheets_and_documents(names, refused, workbook):
    rows = [["name", "total"], ["Acme", 10.5], ["Bolt", 20], ["Toplam", 30.5]]
    objects = json.dumps([dict(zip(rows[0], row, strict=True)) for row in rows[1:]])
    for content, name in ((workbook(rows), "t.xlsx"), (objects, "t.json")):
        assert "`totals: skip`" in refused(content, SALES | {"id": "id?"}, name)
        assert names(content, name, totals="skip") == ["Acme", "Bolt"]


@pytest.mark.parametrize(
    "text",
    [
        "k,v,w\nA-1,10,7\nA-2,20,9\nA-3,30,4\n",
        "k,v,w\na,10,7\nb,20,9\nc,30,4\nd,40,1\n",
        "k,v,w\na,1,7\nb,2,9\nc,3,4\n",
        "k,v,w\na,5,0\nb,5,0\nc,5,0\nd,5,0\n",
    ],
)
def test_a_sum_by_chance_is_data(read, text):
    fields = {"k": "text", "v": "integer", "w": "money"}
    assert len(read(text, fields)) == len(read(text, fields, totals="skip")) == text.count("\n") - 1


@pytest.mark.parametrize(
    ("kind", "cell", "value"),
    [
        ("integer", 434.99999999999994, 435),
        ("text", 434.99999999999994, "435"),
        ("money", 0.99999999999999645, 1),
        ("money", (10 / 3, "0.00"), 3.33),
        ("money", (-2.675, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_)'), -2.68),
        ("money", (1234.567, "#,##0"), 1234.57),
        ("integer", (2.5, "0"), 3),
        ("number", (10 / 4, "0"), 2.5),
    ],
)
def test_a_value_that_a_cell_shows_rounded_loads(read, workbook, kind, cell, value):
    assert read(workbook([["v"], [cell]]), {"v": kind}, "t.xlsx") == [[value]]


@pytest.mark.parametrize("cell", [1.234, (1.234, "0.000"), (0.1234, "0.00%")])
def test_a_digit_that_a_cell_shows_is_not_dropped(refused, workbook, cell):
    assert "more than 2 decimals" in refused(workbook([["v"], [cell]]), {"v": "money"}, "t.xlsx")


def test_east_asian_formats_are_dates_and_times(read, refused, workbook):
    def sheet(value, number):
        return workbook([["v"], [(value, "0.00")]], edit={b'numFmtId="2"': b'numFmtId="%d"' % number})

    for number in (27, 31, 36, 57, 58):
        assert read(sheet(46106, number), {"v": "date"}, "t.xlsx") == [["2026-03-25"]]
    assert read(sheet(46106, 31), {"v": "text"}, "t.xlsx") == [["2026-03-25"]]
    assert "holds the date 2026-03-25" in refused(sheet(46106, 58), {"v": "text"}, "t.xlsx")
    for number in (32, 55):
        assert read(sheet(0.5625, number), {"v": "text"}, "t.xlsx") == [[time(13, 30).isoformat("minutes")]]


def test_the_escapes_of_a_workbook_are_undone(read, workbook):
    data = workbook([["v"], ["@"]], edit={b">@<": b">a_x0009_b_x000A_c_x000D__x000A_d_x005F_x0041__xD83D__xDE00_<"})
    assert read(data, {"v": "text"}, "t.xlsx") == [["a\tb\nc\nd_x0041_😀"]]


def test_a_number_with_an_exponent_has_no_thousands(read):
    assert read("v\n1.999E+01\n", {"v": "money"}) == [[19.99]]


def test_a_sheet_of_notes_needs_no_option(read, workbook):
    data = workbook([["v"], ["a"]], lambda book: book.create_sheet("Read me", 0).append(["Exported on Monday"]))
    assert read(data, {"v": "text"}, "t.xlsx") == [["a"]]
