"""Schemas and arguments from signatures and docstrings."""

from functools import partial
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from mcp_evalenv import Refusal
from mcp_evalenv.backends.python.functions import tools_by_name

DOCSTRINGS = [
    "Book.\n\nArgs:\n    seat (str): The seat,\n        if any.\n\nReturns:\n    Its id.",
    "Book.\n\nParameters\n----------\nseat : str\n    The seat,\n    if any.\n\nReturns\n-------\nIts id.",
    "Book.\n\n:param str seat: The seat,\n    if any.\n:returns: Its id.",
]


class Leg(BaseModel):
    to: str


@pytest.mark.parametrize("text", DOCSTRINGS)
def test_a_docstring_describes_the_arguments(text):
    def book(seat): ...

    book.__doc__ = text
    told = tools_by_name([book])["book"].definition()
    assert told["input_schema"]["properties"] == {"seat": {"description": "The seat, if any."}}
    assert told["description"].startswith("Book.") and "Its id." in told["description"]
    assert "if any" not in told["description"]


def test_arguments_arrive_as_annotated():
    def book(
        db,
        legs: "list[Leg]",
        /,
        schema: "Unknown",  # noqa: F821
        n: Annotated[int, Field(gt=0)] = 1,
        note: str = Field("none", description="A note."),
        **more,
    ):
        return db, legs, schema, n, note, more

    tool = tools_by_name({"book": partial(book, "db")})["book"]
    schema = tool.definition()["input_schema"]
    assert (list(schema["properties"]), schema["required"]) == (["legs", "schema", "n", "note"], ["legs", "schema"])
    assert schema["properties"]["note"]["description"] == "A note."
    sent = {"legs": [{"to": "OSL"}], "schema": [1], "x": 2}
    assert tool.bound(sent)() == ("db", [Leg(to="OSL")], [1], 1, "none", {"x": 2})
    with pytest.raises(Refusal, match="n: Input should be greater"):
        tool.bound(sent | {"n": 0})
