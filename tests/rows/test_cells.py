import csv
import io

import pytest


def column(*values, delimiter=";"):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([("n", "v"), *enumerate(values)])
    return out.getvalue()


def fields(kind):
    return {"n": "integer", "v": kind}


@pytest.mark.parametrize(
    ("kind", "written", "value"),
    [
        *[
            ("money", text, 1234.5)
            for text in ("1.234,50 €", "$1,234.50", "1 234,5", "1\xa0234,50\xa0EUR", "CHF 1’234.50", "1.2345e3")
        ],
        *[("money", text, -12.5) for text in ("(12.50)", "($12.50)", "$ (12.50)", "-$12.50", "12,50-", "−12,5 €")],
        ("money", "₹12,34,567.00", 1234567),
        ("money", "1.234.567", 1234567),
        ("money", "Rs.12", 12),
        ("money", "$.50", 0.5),
        ("money", "12,- €", 12),
        ("money", "Fr. 12.–", 12),
        ("money", "￥１２．５", 12.5),
        ("money", "12.5元", 12.5),
        ("money", "$1,234", 1234),
        ("money?", "NULL", None),
        ("number", "0,125", 0.125),
        ("number", "1234.567", 1234.567),
        ("number", "1,23E+11", 1.23e11),
        ("integer", "1.234", 1234),
        ("integer", "12,0", 12),
        ("text", "007", "007"),
        ("text", '="007"', "007"),
        ("text", "NULL", "NULL"),
        ("text", "Mu\u0308ller", "Müller"),
        ("text", 'a;"b"\r\nc', 'a;"b"\nc'),
        ({"type": "text", "default": ""}, "", ""),
        *[("boolean", text, True) for text in ("Yes", "TRUE", "是", "WAHR")],
        *[("boolean", text, False) for text in ("no", "f", "否", "Nein")],
        *[
            ("date", text, "2026-03-25")
            for text in (
                *("25.03.2026", "3/25/2026", "25-3-2026", "2026/3/25", "2026年3月25日", "25. März 2026", "20260325"),
                *("25-Mar-2026", "Wednesday, March 25th, 2026", "3/25/2026 0:00"),
            )
        ],
        ("date", "03.04.2026", "2026-04-03"),
        ("date", "4/4/2026", "2026-04-04"),
        ("datetime", "3/25/2026 12:05 AM", "2026-03-25T00:05:00Z"),
        ("datetime", "3/25/2026, 12:05:09 p.m.", "2026-03-25T12:05:09Z"),
        ("datetime", "2026/3/25 下午2:30", "2026-03-25T14:30:00Z"),
        ("datetime", "25.03.2026 9:30 +01:00", "2026-03-25T08:30:00Z"),
        ("json", '{"a": [1.50]}', {"a": [1.5]}),
        ("json", "12", 12),
        ({"type": "list", "items": "integer"}, "[1, 2]", [1, 2]),
    ],
)
def test_a_cell_is_read_as_it_was_meant(read, kind, written, value):
    assert read(column(written), fields(kind)) == [[0, value]]


@pytest.mark.parametrize(
    ("kind", "written", "words"),
    [
        *[("money", text, "expected a number") for text in ("1,23,4", "12 34", "5 kg", "(-5)", "5²", "12.50 CR", "-")],
        ("number", "12%", "0.12"),
        ("money", "$3.459", "`decimal:"),
        ("integer", "1.000", "`decimal:"),
        ("integer", "1,234", "`decimal:"),
        *[(kind, "1.23E+11", "lost digits") for kind in ("text", "integer", "money")],
        ("text", "4,5E+15", "lost digits"),
        ("date", "31.02.2026", "expected a date"),
        ("date", "46106", "day number"),
        ("date", "25/03/26", "two digits"),
        ("datetime", "2026-03-25 14.30", "expected a datetime"),
        ("datetime", "3/25/2026 13:00 PM", "expected a datetime"),
        ("datetime", "3/25/2026 1:00 PM EST", "expected a datetime"),
        ("json", "{'a': 1}", "not valid JSON"),
        ("boolean", "maybe", "true or false"),
    ],
)
def test_a_doubtful_cell_is_refused_with_its_place(refused, kind, written, words):
    message = refused(column(written), fields(kind))
    assert "t.csv:2: row 2, column v: " in message and words in message


@pytest.mark.parametrize(
    ("kind", "written", "option", "choice", "value"),
    [
        ("number", "1,234", "decimal", ".", 1234),
        ("number", "1,234", "decimal", ",", 1.234),
        ("money", "1.234", "decimal", ",", 1234),
        ("date", "03/04/2026", "date_order", "dmy", "2026-04-03"),
        ("date", "03/04/2026", "date_order", "mdy", "2026-03-04"),
        ("date", "26/03/04", "date_order", "ymd", "2026-03-04"),
        ("date", "4-Mar-70", "date_order", "dmy", "1970-03-04"),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(read, refused, kind, written, option, choice, value):
    assert f"`{option}: " in refused(column(written), fields(kind))
    assert read(column(written), fields(kind), **{option: choice}) == [[0, value]]


@pytest.mark.parametrize(
    ("kind", "first", "last", "value"),
    [
        ("number", "1,234", "2,5", 1.234),
        ("number", "1,234", "2.5", 1234),
        ("date", "03/04/2026", "25/04/2026", "2026-04-03"),
        ("date", "03/04/2026", "4/25/2026", "2026-03-04"),
    ],
)
def test_the_last_value_of_a_column_or_another_column_settles_the_first(read, kind, first, last, value):
    assert read(column(*[first] * 300, last), fields(kind))[0] == [0, value]
    assert read(f"a;b\n{first};{last}", {"a": kind, "b": kind})[0][0] == value


def test_columns_that_disagree_keep_their_own_way_and_settle_no_other(read, refused):
    dates = dict.fromkeys("abc", "date?")
    assert read("a,b,c\n1/2/2026,1/2/2026,\n13/1/2026,1/13/2026,", dates)[0] == ["2026-02-01", "2026-01-02", None]
    assert "column c" in refused("a,b,c\n13/1/2026,1/13/2026,1/2/2026", dates)
    assert "column b" in refused("a,b,c\n13.1.2026,1/2/2026,", dates)


def test_between_commas_a_lone_point_is_decimal_unless_the_file_has_decimal_commas(read, refused):
    assert read("a,b\n1.234,5", {"a": "number", "b": "number"}) == [[1.234, 5]]
    assert "`decimal:" in refused('a,b\n1.234,"5,5"', {"a": "number", "b": "number"})
    assert "`decimal:" in refused('a,b\n"1,234",5', {"a": "money", "b": "number"})


@pytest.mark.parametrize(("kind", "values"), [("number", ["1.5", "1,5"]), ("date", ["13/1/2026", "1/13/2026"])])
def test_a_column_cannot_be_written_in_two_ways(refused, kind, values):
    assert "row 3, column v" in refused(column(*values), fields(kind))


def test_an_option_does_not_bend_a_value_that_contradicts_it(refused):
    assert "decimal comma" in refused(column("1.5"), fields("number"), decimal=",")
    assert "order dmy" in refused(column("3/25/2026"), fields("date"), date_order="dmy")


def test_a_column_has_one_currency_unless_told(read, refused):
    assert len(read(column("$1", "2 USD", "3"), fields("money"))) == 3
    message = refused(mixed := column("$1", "2 USD", "3 CAD"), fields("money"))
    assert "row 4, column v" in message and "USD and CAD" in message and "mixed_currencies" in message
    assert [v for _, v in read(mixed, fields("money"), mixed_currencies=True)] == [1, 2, 3]
