from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from mcp_evalenv.runtime.raw_schemas import surely_fits

NAMES = st.sampled_from("ab")
SCALARS = [None, True, 0, 1, 1.0, 1.5, "a", "b"]
VALUES = [*SCALARS, [], {}, *([v] for v in SCALARS), *({k: v} for k in "ab" for v in [*SCALARS, ["a"], {"a": 1}])]


def schemas(parts):
    return st.fixed_dictionaries(
        {"type": st.sampled_from(["string", "integer", "number", "boolean", "array", "object", ["string", "null"]])},
        optional={
            "items": parts,
            "properties": st.dictionaries(NAMES, parts),
            "required": st.lists(NAMES, unique=True, max_size=1),
            "additionalProperties": parts,
        },
    )


LEAVES = st.sampled_from(
    [
        *(True, False, {"type": "string", "enum": ["a"]}, {"type": "integer", "enum": [1]}),
        *({"type": kind} for kind in ("string", "integer", "number", "boolean")),
        {"type": "number", "minimum": 1},
    ]
)


@settings(max_examples=300)
@given(st.recursive(LEAVES, schemas, max_leaves=4))
def test_the_quick_yes_is_never_given_to_what_jsonschema_refuses(schema):
    assert all(map(Draft202012Validator(schema).is_valid, filter(surely_fits(schema), VALUES)))


def test_ordinary_arguments_get_the_quick_yes():
    tags = {"type": "array", "items": {"type": "string", "enum": ["new"]}, "description": "Labels."}
    fits = surely_fits({"type": "object", "properties": {"tags": tags}, "required": ["tags"]})
    assert [fits(value) for value in ({"tags": ["new"]}, {"tags": ["old"]}, {})] == [True, False, False]
