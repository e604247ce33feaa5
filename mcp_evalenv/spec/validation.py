"""Validates a located value against a model, and words pydantic's findings for an author."""

from collections.abc import Sequence
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from evalenv_audit.rules import Pattern
from evalenv_common.fields import Field
from evalenv_common.text import show, suggestion
from mcp_evalenv.spec.models import Step
from mcp_evalenv.spec.nodes import LocatedDict, SpecNode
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
    "finite_number": "a number",
}
# Left empty, these can only mean "none". In a pattern, an empty `args` would silently widen it.
_MAY_BE_EMPTY = (
    "args",
    "allow",
    "forbid",
    "rows",
    "examples",
    "outages",
    "events",
    "injections",
    "rubric",
    "tags",
    "metadata",
)
# What other schema languages call ours.
_OUR_WORD = {
    **dict.fromkeys(("string", "str", "varchar"), "text"),
    **dict.fromkeys(("float", "double", "real"), "number"),
    **dict.fromkeys(("decimal", "currency"), "money"),
    **dict.fromkeys(("required", "nullable"), "optional"),
    **dict.fromkeys(("parameters", "params", "arguments"), "args"),
    **dict.fromkeys(("columns", "properties"), "fields"),
    "int": "integer",
    "array": "list",
    "timestamp": "datetime",
    "primary_key": "key",
    "minimum": "min",
    "maximum": "max",
    "prompt": "task",
}


def validated(model: type[M], node: SpecNode, value: Any = None) -> M | None:
    """The node's value (or the one given in its place) as a model, or None once its problems are reported."""
    new_errors = node.problems.watch()
    _check_empty_keys(model, node)
    try:
        made = model.model_validate(node.value if value is None else value)
    except ValidationError as error:
        for details in error.errors(include_url=False):
            _report(model, node, details)
        return None
    return made if not new_errors() else None


def failing_keys(model: type[BaseModel], value: Any) -> list[str]:
    try:
        model.model_validate(value)
    except ValidationError as error:
        return [str(details["loc"][0]) for details in error.errors() if details["loc"]]
    return []


def meant(word: str, known: Sequence[str]) -> str | None:
    """The known word that this one probably stands for."""
    return next(iter(get_close_matches(_ours(word, known)[:100].casefold(), known, 1)), None)


def _ours(word: str, known: Sequence[str]) -> str:
    return _OUR_WORD[word] if _OUR_WORD.get(word) in known else word


def describe(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "nothing" if value is None else show(value)


def _check_empty_keys(kind: Any, node: SpecNode) -> None:
    """Pydantic takes `when:` with nothing after it for no `when` at all."""
    if get_origin(kind) is list and isinstance(node.value, list):
        for item in node.children():
            _check_empty_keys(_bare(get_args(kind)[-1]), item)
    if not isinstance(node.value, LocatedDict):
        return
    for key in list(node.value):
        if (part := _kind_of_part(kind, key)) is None:
            continue
        if not (at := node / key).place.empty:
            _check_empty_keys(part, at)
        elif get_origin(kind) is dict:
            continue
        elif key in _MAY_BE_EMPTY and kind not in (Pattern, Step):
            at.warn(f"{key} is left empty, so there is none", "Fill it in, or remove the key.")
            del node.value[key]
        else:
            problem = at.problem(f"{key} is left empty", "Give it a value, indented if it stands below, or remove it.")
            node.problems.add(problem, misread=True)


def _report(model: type[BaseModel], root: SpecNode, details: ErrorDetails) -> None:
    *way, last = details["loc"] or [""]
    parent, holder = root, model
    for part in way:
        parent, holder = parent / part, _kind_of_part(holder, part)
    node = parent / last if details["loc"] else root
    kind, found, keys = details["type"], details["input"], _keys(holder)
    if kind == "extra_forbidden":
        node.error(f"unknown key {show(last)}", suggestion(_ours(str(last), keys), keys, "Keys here"))
    elif kind == "missing":
        if all(key in keys or meant(key, keys) != last for key in parent.value or ()):
            parent.error(f"{last} is missing", f"Add `{last}:{' 1' if last == 'version' else ''}`.")
    elif kind == "literal_error":
        choices = details["ctx"]["expected"].replace("'", "").replace(" or ", ", ").replace("True", "true").split(", ")
        mend = suggestion(_ours(str(found), choices), choices, "Choices")
        node.error(f"{describe(found)} is not a valid {last}", mend)
    elif kind == "model_type" and Field in (_kind_of_part(holder, last), None if details["loc"] else model):
        mend = "For a choice of values, write {enum: [a, b]}." if isinstance(found, list) else "For example: text"
        node.error(f"expected a type, found {describe(found)}", mend)
    elif kind in _EXPECTED:
        node.error(f"expected {_EXPECTED[kind]}, found {describe(found)}", _mend(kind, found, keys, holder, last))
    elif kind == "too_short":
        node.error("must not be empty", "Fill it in, or remove the key.")
    else:
        cause, _, mend = details["msg"].removeprefix("Value error, ").replace("Input should", "must").partition("\n")
        node.error(cause, mend or "Correct the value, or remove the key.")


def _mend(kind: str, found: Any, keys: list[str], holder: Any, last: str | int) -> str:
    if kind == "string_type" and isinstance(found, dict) and "file" in found:
        return "Only policy, task and rows can be {file: PATH}, with no other key."
    if kind == "string_type":
        return BLOCK_HINT if isinstance(found, dict | list) else "Give the text."
    if kind == "list_type":
        return "Start each item with `- `, or put them in […]."
    if kind == "dict_type":
        return "Write `name: value` on each line, with no `- ` before it."
    if kind == "model_type":
        return f"Keys here: {', '.join(keys if last == '' else _keys(_kind_of_part(holder, last)))}"
    return f"For example: {last}: {'true' if kind.startswith('bool') else 2}"


def _keys(kind: Any) -> list[str]:
    return [field.alias or name for name, field in getattr(kind, "model_fields", {}).items()]


def _kind_of_part(kind: Any, part: str | int) -> Any:
    """The type under a model's key, or in a list or a mapping. None if there is no such part."""
    if get_origin(kind) in (dict, list):
        return _bare(get_args(kind)[-1])
    fields = getattr(_bare(kind), "model_fields", {})
    return next((_bare(field.annotation) for name, field in fields.items() if part == (field.alias or name)), None)


def _bare(kind: Any) -> Any:
    while get_origin(kind) in (Annotated, Union, UnionType):
        kind = next(part for part in get_args(kind) if part is not NoneType)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        kind.model_rebuild()
    return kind
