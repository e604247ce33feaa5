"""Random tables, written in random dialects, come back exactly or are refused for a doubt that is real."""

import csv
import io
import json
import random
from datetime import datetime, timedelta

import pytest
import yaml

from mcp_evalenv import SpecError

FIELDS = {"order_id": "text", "name": "text?", "qty": "integer", "total": "money", "rate": "number"}
FIELDS |= {"is_paid": "boolean", "due": "date", "sent_at": "datetime", "extra": "json"}
GERMAN, CHINESE = ["Müller", "Größe 5", "Café"], ["张三", "北京市", "已发货"]
PLAIN = [None, "a, b", "a;b", "a\tb", 'say "hi"', "two\nlines", "1,5", "NO", "a|b"]
WORDS = {"cp1252": GERMAN, "gbk": CHINESE} | dict.fromkeys(("utf-8", "utf-8-sig", "utf-16"), GERMAN + CHINESE)


def random_rows(chance, words):
    rows = []
    for _ in range(chance.randint(1, 6)):
        moment = datetime(2026, 1, 1) + timedelta(minutes=chance.randrange(500_000))
        qty, cents, rate = (chance.randint(-(size := 10 ** chance.randint(1, 8)), size) for _ in range(3))
        rows.append(
            [
                *(f"{chance.randrange(999):05}", chance.choice(words + PLAIN), qty, cents / 100, rate / 1000),
                *(chance.random() < 0.5, f"{moment:%Y-%m-%d}", f"{moment:%Y-%m-%dT%H:%M:%SZ}", {"a": [qty, "x,y"]}),
            ]
        )
    return rows


def respelled(chance, rows):
    """The rows as text, and the options that say how they are written."""
    mark = chance.choice(".,")
    marks = str.maketrans({".": mark, ",": chance.choice(["", " ", "'", "," if mark == "." else "."])})
    currency, negative = chance.choice(["{}", "${}", "{} EUR"]), chance.choice(["-{}", "({})", "{}-"])
    order, day = chance.choice([("dmy", "%d.%m.%Y"), ("dmy", "%d/%m/%Y"), ("mdy", "%m/%d/%Y"), ("dmy", "%d %b %Y")])
    clock, truth = chance.choice([" %H:%M", " %I:%M:%S %p"]), chance.choice([("No", "Yes"), ("FALSE", "TRUE"), "01"])

    def number(value, decimals, form="{}"):
        return (negative if value < 0 else "{}").format(form.format(f"{abs(value):,.{decimals}f}".translate(marks)))

    def spell(key, name, qty, total, rate, paid, _, at, extra):
        at = datetime.fromisoformat(at)
        numbers = number(qty, 0), number(total, 2, currency), number(rate, 3)
        return [key, name, *numbers, truth[paid], at.strftime(day), at.strftime(day + clock), json.dumps(extra)]

    return [spell(*row) for row in rows], {"decimal": mark, "date_order": order}


def laid_out(chance, cells):
    style = chance.choice([str, str.upper, lambda name: name.replace("_", " ").title()])
    order, spare = chance.sample(range(len(FIELDS)), len(FIELDS)), [None] * chance.randrange(3)
    grid = [[row[at] for at in order] + spare for row in [[style(name) for name in FIELDS], *cells]]
    grid.insert(chance.randint(1, len(grid)), [])
    return chance.choice([[], [["Orders; all, by name"], []]]) + grid


@pytest.mark.parametrize(("suffix", "tables"), [("csv", 500), ("xlsx", 25)])
def test_a_table_comes_back_from_any_dialect(read, workbook, suffix, tables):
    doubts = 0
    for seed in range(tables):
        chance = random.Random(seed)
        encoding = chance.choice(list(WORDS))
        rows = random_rows(chance, WORDS[encoding])
        cells, options = respelled(chance, rows)
        grid = laid_out(chance, cells)
        dialect = {"delimiter": chance.choice(",;\t|"), "quoting": chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
        csv.writer(out := io.StringIO(), lineterminator=chance.choice(["\n", "\r\n"]), **dialect).writerows(grid)
        data = workbook(grid) if suffix == "xlsx" else out.getvalue().encode(encoding)
        named = {} if suffix == "xlsx" or encoding.startswith("utf") else {"encoding": encoding}
        assert read(data, FIELDS, f"t.{suffix}", **options, **named) == rows, seed
        try:
            assert read(data, FIELDS, f"t.{suffix}", **named) == rows, seed
        except SpecError as error:
            doubts += 1
            assert "`date_order: " in str(error), seed
            assert all(int(row[6][-2:]) <= 12 for row in rows), seed
    assert doubts < tables / 4


@pytest.mark.parametrize("suffix", ["json", "jsonl", "yaml"])
def test_a_table_comes_back_from_any_document(read, suffix):
    for seed in range(40):
        chance = random.Random(seed)
        encoding = chance.choice(list(WORDS))
        rows = random_rows(chance, WORDS[encoding])
        objects = [dict(zip(FIELDS, row, strict=True)) for row in rows]
        text = {
            "json": json.dumps(objects, indent=chance.choice([None, 2]), ensure_ascii=chance.random() < 0.3),
            "jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in objects),
            "yaml": yaml.safe_dump(objects, allow_unicode=True),
        }[suffix].replace("\n", chance.choice(["\n", "\r\n"]))
        assert read(text.encode(encoding), FIELDS, f"t.{suffix}", encoding=encoding) == rows, seed
