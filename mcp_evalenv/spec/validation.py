"""Validates a located value against a model, and words pydantic's findings for an author."""

from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from evalenv_audit.wording import show, suggestion
from mcp_evalenv.spec.sites import Site
from mcp_evalenv.spec.yaml_reader import BLOCK_HINT

M = TypeVar("M", bound=BaseModel)

_EXPECTED = {
    "string_type": "text",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "list_type": "a list",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
}


def validated(model: type[M], site: Site, value: Any = None) -> M | None:
    """The site's value (or the one given in its place) as a model, or None once its problems are reported."""
    try:
        return model.model_validate(site.value if value is None else value)
    except ValidationError as error:
        for details in error.errors(include_url=False):
            _report(model, site, details)
        return None


def describe(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "nothing" if value is None else show(value)


def _report(model: type[BaseModel], root: Site, details: ErrorDetails) -> None:
    *way, last = details["loc"] or [""]
    parent = root
    for part in way:
        parent /= part
    site = parent / last if details["loc"] else root
    kind, found = details["type"], details["input"]
    if kind == "extra_forbidden":
        # In `{message: Sorry, no.}` the comma ends the text, and the rest reads as a key.
        cut_off = found is None and " " in str(last)
        mend = (
            "Quote text that has a comma in it." if cut_off else suggestion(str(last), _keys(model, way), "Keys here")
        )
        site.error(f"unknown key {show(last)}", mend)
    elif kind == "missing":
        parent.error(f"{last} is missing", f"Add `{last}:`.")
    elif kind == "literal_error":
        choices = details["ctx"]["expected"].replace("'", "").replace(" or ", ", ").replace("True", "true").split(", ")
        site.error(f"{describe(found)} is not a valid {last}", suggestion(str(found), choices, "Choices"))
    elif kind in _EXPECTED:
        mend = BLOCK_HINT if kind == "string_type" and isinstance(found, dict | list) else ""
        site.error(f"expected {_EXPECTED[kind]}, found {describe(found)}", mend)
    elif kind == "too_short":
        site.error("must not be empty")
    else:
        site.error(details["msg"].removeprefix("Value error, ").replace("Input should", "must"))


def _keys(model: type[BaseModel], way: Sequence[str | int]) -> list[str]:
    """The keys of the model that stands at the end of a way down."""
    kind: Any = model
    for part in way:
        if get_origin(kind) in (dict, list):
            kind = _bare(get_args(kind)[-1])
        else:
            kind = _bare(next(f.annotation for name, f in kind.model_fields.items() if part in (name, f.alias)))
    return [field.alias or name for name, field in kind.model_fields.items()]


def _bare(kind: Any) -> Any:
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = next(part for part in get_args(kind) if part is not NoneType)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        kind.model_rebuild()
    return kind
