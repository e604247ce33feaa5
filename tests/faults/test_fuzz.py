"""Damaged bytes and random matchers. Each either works or gets an error of ours."""

import io
import json
import random
import zipfile
from contextlib import contextmanager

import apsw
import openpyxl
import pytest

import mcp_evalenv
from evalenv_audit.patterns.matchers import OPERATORS, matches
from evalenv_common.fields import Entity, Field
from mcp_evalenv import SpecError
from mcp_evalenv.compiler.matchers import MatcherCompiler
from mcp_evalenv.compiler.template import RowWriter, take_rows
from mcp_evalenv.spec.folder import Folder
from mcp_evalenv.spec.loader import load_spec
from mcp_evalenv.spec.nodes import Problems, SpecNode
from mcp_evalenv.spec.rows import row_source
from mcp_evalenv.spec.values import BadValue, read_typed
from mcp_evalenv.spec.yaml_reader import read_yaml
from support.shop import shop

ROUNDS = 300
SPLINTERS = [
    *(bytes([byte]) for byte in b"\0\t\r\n\"'\\,;:{}[]<>&*!|#%@?-\x1a\x7f\x85\xff"),
    *(text.encode() for text in ("\ufeff", "\u2028", "é", "１", "²", "---\n", "<<: ", "&a ", "*a", "? ", "!!binary ")),
    *(b"\xff\xfe", b"\xed\xa0\x80", b"\\ud800", b"\\u0000", b"1e999", b"NaN", b"9" * 5000, b"[" * 2000, b"null"),
]


def damaged(data, dice):
    for _ in range(dice.choice([1, 1, 2, 5])):
        at = dice.randrange(len(data) + 1)
        end = at + dice.choice([0, 1, 1, 4, 40])
        middle = dice.choice([b"", dice.randbytes(end - at), data[at:end] * 2, *dice.sample(SPLINTERS, 4)])
        data = data[:at] if dice.random() < 0.05 else data[:at] + middle + data[end:]
    return data


@contextmanager
def read_or_refused(seed, tally):
    try:
        yield
    except SpecError as error:
        assert error.problems, seed
        assert all(problem.file and problem.line >= 1 and problem.cause for problem in error.problems), seed
        tally.add("refused")
    except Exception as error:
        error.add_note(f"seed {seed}")
        raise
    else:
        tally.add("read")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_spec_with_damaged_bytes_loads_or_gets_a_spec_error(tmp_path, encoding):
    case = "task: |\n  Refund the café's order.\ngoal: [&paid {insert: refunds, values: {amount: 20}}]\nallow: [*paid]"
    sound, spec, tally = shop(case).encode(encoding), tmp_path / "env_spec.yaml", set()
    for seed in range(ROUNDS):
        spec.write_bytes(damaged(sound, random.Random(seed)))
        with read_or_refused(seed, tally):
            load_spec(spec).node.problems.raise_any()
            if seed % 5 == 0:
                mcp_evalenv.load(spec)
    assert tally == {"read", "refused"}


FIELDS = {"id": "text", "n": "integer?", "total": "money?", "day": "date?", "ok": "boolean?", "data": "json?"}
TABLE = [list(FIELDS), ["Zoë, A", 1, 1234.5, "2026-03-01", True, "[1]"], ["B", -20, 0.1, "2026-12-31", False, "{}"]]
RECORDS = [dict(zip(FIELDS, row, strict=True)) for row in TABLE[1:]]


def workbook(dice=None):
    """With dice, one of its XML parts is damaged inside a sound zip."""
    book = openpyxl.Workbook()
    for row in TABLE:
        book.active.append(row)
    book.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(new := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as edited:
        # The properties hold the time, which would make each run differ.
        names = [name for name in old.namelist() if not name.startswith(("docProps", "xl/theme"))]
        victim = dice and dice.choice([*names, *["xl/worksheets/sheet1.xml"] * 5])
        for name in names:
            data = damaged(old.read(name), dice) if name == victim else old.read(name)
            edited.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return new.getvalue()


FILES = {
    "t.csv": "".join(",".join(f'"{cell}"' for cell in row) + "\r\n" for row in TABLE).encode(),
    "t.tsv": "".join("\t".join(map(str, row)) + "\n" for row in TABLE).encode("utf-16"),
    "t.json": json.dumps(RECORDS, indent=1).encode(),
    "t.jsonl": "\n".join(map(json.dumps, RECORDS)).encode(),
    "t.yaml": "".join(f"- {json.dumps(record)}\n" for record in RECORDS).encode(),
    "zip.xlsx": workbook(),
    "xml.xlsx": workbook(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_of_rows_reads_or_gets_a_spec_error(tmp_path, name):
    entity, tally = Entity(fields=FIELDS, key="id"), set()
    writer = RowWriter(apsw.Connection(":memory:"), "t", entity)

    def read(data):
        def take(site):
            if (row := writer.read(site, entity.fields, "")) is not None:
                rows.append(row)

        (tmp_path / name).write_bytes(data)
        problems, rows = Problems(), []
        site = SpecNode.root({"file": name}, "env_spec.yaml", problems)
        take_rows(row_source(site, Folder(tmp_path / "env_spec.yaml")), entity, take, problems)
        problems.raise_any()
        return rows

    sound = read(FILES[name])
    assert [row["total"] for row in sound] == [1234.5, 0.1]
    for seed in range(ROUNDS // 3 if name.endswith("xlsx") else ROUNDS):
        dice = random.Random(seed)
        with read_or_refused(seed, tally):
            rows = read(workbook(dice) if name == "xml.xlsx" else damaged(FILES[name], dice))
            # A zip has checksums, so there no damage may change a row unseen.
            assert name != "zip.xlsx" or rows == sound
    assert tally == {"read", "refused"}


SCALARS = [
    *(None, True, False, 0, 1, -1, 2.5, 19.99, 1e300, 2**53, 5e-324),
    *("", "a", "A b", "1", "1,5 €", "(", "^a", "ß", "2026-03-02", "2026-03-02T09:00:00Z", "0001-01-01T00:00+14:00"),
]
TYPES = ["text", "integer", "number", "money", "boolean", "date", "datetime", "json"]


def any_value(dice, depth=2):
    if depth and (shape := dice.random()) < 0.25:
        parts = [any_value(dice, depth - 1) for _ in range(dice.randrange(3))]
        return parts if shape < 0.15 else dict(zip("ab", parts, strict=False))
    return dice.choice(SCALARS)


def any_operand(name, dice, depth):
    if name in ("in", "unordered"):
        return [any_matcher(dice, depth) for _ in range(dice.randrange(3))]
    if name in ("has", "row"):
        return {"a": any_matcher(dice, depth)}
    return any_matcher(dice, depth) if name in ("not", "some") else any_value(dice)


def any_matcher(dice, depth=3):
    if not depth or dice.random() < 0.2:
        return any_value(dice)
    names = dice.sample(OPERATORS, dice.choice([1, 1, 1, 2]))
    return {name: any_value(dice) if dice.random() < 0.1 else any_operand(name, dice, depth - 1) for name in names}


@pytest.mark.parametrize("kind", TYPES)
def test_a_matcher_that_compiles_decides_every_value_and_not_is_its_complement(kind):
    target = Entity(fields={"a": f"{kind}?"}, key="a")
    field, tally, answers = Field(type=kind, optional=True, references="other"), set(), set()

    def compiled(written):
        site = SpecNode.root(read_yaml(json.dumps({"it": written}), "spec"), "spec", Problems()) / "it"
        matcher = MatcherCompiler({"other": target}).matcher(site, field)
        site.problems.raise_any()
        return matcher

    def decides(matcher, value):
        return matches(matcher, value, field, lambda _, key: ({"a": key}, target.fields))

    values, dice = [None], random.Random(kind)
    for value in (*SCALARS, *(any_value(dice) for _ in range(30))):
        try:
            values.append(read_typed(field, value, lenient=False))
        except BadValue:
            continue
    for seed in range(ROUNDS):
        written = any_matcher(random.Random(f"{kind}{seed}"))
        with read_or_refused(seed, tally):
            matcher = compiled(written)
            opposite, either = compiled({"not": written}), compiled({"in": [written, {"not": written}]})
            for value in values:
                answer = decides(matcher, value)
                assert (type(answer), decides(opposite, value), decides(either, value)) == (bool, not answer, True)
                answers.add(answer)
    assert (tally, answers) == ({"read", "refused"}, {True, False})
