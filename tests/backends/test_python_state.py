"""The watcher of a Python backend's rows: it misses no change, in rows of any shape."""

import random
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import NamedTuple

import pandas as pd
import pydantic
import pytest

from mcp_evalenv.backends.python.state import BadState, Snapshot, StateWatcher


@dataclass
class Plain:
    n: int
    part: object
    tags: list


@dataclass(slots=True)
class Slotted:
    n: int
    part: object
    tags: list


@dataclass
class AllEqual:
    n: int = field(compare=False)
    part: object = field(compare=False)
    tags: list = field(compare=False)


class Model(pydantic.BaseModel, validate_assignment=True, extra="allow"):
    n: int
    part: object
    tags: list


def put(row, name, value):
    row.__setitem__(name, value) if isinstance(row, dict) else setattr(row, name, value)


def get(row, name):
    return row[name] if isinstance(row, dict) else getattr(row, name)


SHAPES = {
    "list": lambda rows: list(rows.values()),
    "mapping": lambda rows: rows,
    "copies": lambda rows: [Snapshot(row).data for row in rows.values()],
    "frame": lambda rows: pd.DataFrame([r if isinstance(r, dict) else Snapshot(r).data for r in rows.values()]),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", [dict, Plain, Slotted, AllEqual, Model])
def test_the_changes_add_up_to_the_state(kind, shape):
    chance, watcher, mirror = random.Random(1), StateWatcher(), {}

    def made(part=None):
        return kind(n=chance.randrange(3), part=part, tags=[])

    rows = {key: made(made()) for key in range(4)}
    edits = [
        lambda key: put(rows[key], "n", chance.randrange(3)),
        lambda key: put(rows[key], "part", made()),
        lambda key: put(get(rows[key], "part"), "n", chance.randrange(3)),
        lambda key: get(get(rows[key], "part"), "tags").append("x"),
        lambda key: get(rows[key], "tags").append({"a": 1}),
        lambda key: [tag.update(a=tag["a"] + 1) for tag in get(rows[key], "tags")],
        lambda key: rows.update({key: made(made())}),
        lambda key: rows.update({max(rows) + 1: made(made())}),
        lambda key: rows.update({max(rows) + 1: rows[key]}),
        lambda key: rows.update({key: rows.pop(key)}),
        lambda key: len(rows) > 2 and (rows.pop(key), rows.pop(min(rows))),
    ]
    for _ in range(120):
        for number, before, after in watcher.changes({"rows": SHAPES[shape](rows)}).get("rows", ()):
            assert mirror.pop(number, None) == before != after
            mirror |= {number: after} if after else {}
        fresh = StateWatcher().changes({"rows": SHAPES[shape](rows)})["rows"]
        assert sorted(map(repr, mirror.values())) == sorted(repr(after) for *_, after in fresh)
        for edit in chance.choices(edits, k=chance.randrange(3)):
            edit(chance.choice(list(rows)))


def test_a_row_without_a_key_keeps_its_number():
    watcher, rows = StateWatcher(), [{"n": 1}, {"n": 2}, {"n": 3}]
    watcher.changes({"rows": rows})
    del rows[0]
    rows[1]["n"] = 4
    assert watcher.changes({"rows": rows}) == {"rows": [(1, {"n": 1}, None), (3, {"n": 3}, {"n": 4})]}
    assert watcher.changes({"rows": [{"n": 4}, {"n": 2}]}) == {}


def test_a_frame_that_is_edited_in_place():
    watcher, frame = StateWatcher(), pd.DataFrame({"id": ["a", "b"], "n": [1.5, None]}).set_index("id")
    assert [after for *_, after in watcher.changes({"t": frame})["t"]] == [
        {"id": "a", "n": 1.5},
        {"id": "b", "n": None},
    ]
    frame.loc["b", "n"] = 2
    assert watcher.changes({"t": frame}) == {"t": [(2, {"id": "b", "n": None}, {"id": "b", "n": 2})]}
    frame.loc["a", "new"] = "x"
    assert watcher.changes({"t": frame})["t"][0][2] == {"id": "a", "n": 1.5, "new": "x"}


@pytest.mark.parametrize("dtype", ["float", "Int64", "string", "category", "object", "datetime64[ns]"])
def test_a_frame_of_any_dtype(dtype):
    watcher, frame = StateWatcher(), pd.DataFrame({"n": pd.Series([1, None, 2]).astype(dtype)})
    rows = [after for *_, after in watcher.changes({"t": frame})["t"]]
    assert (rows[1], watcher.changes({"t": frame})) == ({"n": None}, {})
    frame.loc[0, "n"] = None
    assert watcher.changes({"t": frame}) == {"t": [(1, rows[0], {"n": None})]}
    assert watcher.changes({"t": frame.drop(0)}) == {"t": [(1, {"n": None}, None)]}


def test_values_become_json():
    pair, colour = NamedTuple("Pair", [("a", int), ("b", set)]), Enum("Colour", {"RED": "red"})
    values = [Decimal("1.10"), date(2026, 1, 2), colour.RED, float("nan"), pd.NaT, 2**60, pair(1, {2, 1}), {1: b"\1"}]
    plain = [1.1, "2026-01-02", "red", None, None, str(2**60), {"a": 1, "b": [1, 2]}, {"1": "x'01'"}]
    assert Snapshot(values).data == plain
    assert Snapshot(pd.Series([1]).iloc[0]).data == 1


@pytest.mark.parametrize(
    ("state", "cause"),
    [([], "must give a mapping"), ({"n": 3}, r"\['n'\]: expected a list"), ({"n": [len]}, "not JSON")],
)
def test_what_is_not_rows_is_refused(state, cause):
    with pytest.raises(BadState, match=cause):
        StateWatcher().changes(state)
