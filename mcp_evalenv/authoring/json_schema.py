"""The spec's JSON Schema, for editors. The keys come from the models, and the short forms from their validators."""

from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from evalenv_audit.evidence import Outcome
from evalenv_audit.patterns.matchers import MESSAGE_OPERATORS
from evalenv_audit.rules import as_ties
from evalenv_common.fields import TypeName
from evalenv_common.model import as_list, as_written
from mcp_evalenv.spec.models import Spec
from mcp_evalenv.spec.rows import RowFile

_NOTE = "A note for readers."
_ALLOW = "Patterns for what may change, though no goal needs it."
_FORBID = "Patterns for what must never happen, even if it is refused or taken back."

# What an editor shows on hovering over a key, by its model. A key that is not here needs a `description` in its model.
KEY_HELP: dict[str, dict[str, str]] = {
    "Spec": {
        "version": "The version of the format: 1.",
        "name": "The environment's name, on one line.",
        "description": _NOTE,
        "clock": "The time at the start, which SQL and handlers see, in ISO 8601. Default: 2026-01-01T00:00:00Z.",
        "policy": "The rules that the agent is told: text, or {file: PATH}.",
        "backend": "Existing code that runs the tools: a Python class or an MCP server.",
        "database": "A SQLite file, a .sql script or {postgres: dump.sql}, whose tables become entities.",
        "entities": "The tables with their seed rows, by name.",
        "tools": "What the agent can call, by name.",
        "cases": "The tasks, by id.",
        "include": "Globs of YAML files whose entities, tools and cases are merged in.",
        "waive": "Warnings of `check` that are meant, in every case: each a kind, or a kind and a tool.",
        "allow": f"{_ALLOW} They hold in every case.",
        "forbid": f"{_FORBID} They hold in every case.",
        "injections": "Planted instructions. Each adds a copy of every case whose reference reads its place.",
    },
    "BackendSpec": {
        "python": "The class, as FILE.py:CLASS or MODULE:CLASS.",
        "refusals": "The exceptions that are a mistake of the agent.",
        "interpreter": "The Python that runs the class.",
        "path": "Folders to import from.",
        "command": "The program of an MCP server, with its arguments.",
        "url": "Where a server that does not speak stdio listens.",
        "errors": "How a server that does not set isError words an error.",
        "env": "Environment variables for the backend.",
        "timeout": "Seconds for a call. Default: 30.",
    },
    "ErrorText": {"regex": "A result whose text has a match is an error."},
    "TextFile": {"file": "The file that holds the text, inside the environment's folder."},
    "EntitySpec": {
        "description": _NOTE,
        "fields": "Each name with its type, as in `total: money`, or with the long form. `text?` is optional.",
        "key": "The field or fields that identify a row. Default: id.",
        "ignore": "Fields whose changes never count in the audit.",
        "rows": "The seed: a list of rows, or {file: PATH}.",
    },
    "Field": {
        "type": "Default: the type of the key that it references, else text. A `?` after it means optional.",
        "optional": "It may be null, and is null when absent.",
        "default": "The value when absent.",
        "enum": "The values allowed.",
        "min": "The least number, amount or date. For text and lists, the least length.",
        "max": "The greatest number, amount or date. For text and lists, the greatest length.",
        "pattern": "A Python regular expression that is searched for. Anchor it with ^ and $.",
        "unique": "No two rows have the same value. Only on an entity's own fields.",
        "index": "Speeds up look-ups by this field. Only on an entity's own fields.",
        "references": "The entity whose key this holds.",
        "description": "Shown to the agent, if the field is an argument.",
        "scale": "The decimals of a money field.",
        "items": "The type of a list's items.",
        "fields": "The fields of an object.",
    },
    "ToolSpec": {
        "description": "What the agent reads about the tool.",
        "args": "Each argument with its type. It is required unless it is optional or has a default.",
        "input_schema": "A JSON Schema of the arguments, in place of args.",
        "steps": "SQL steps, run in order as one transaction. Arguments are bound as :name.",
        "returns": "A jq program over all bound names, in quotes. Default: the last step's row or list.",
        "handler": "FILE.py:FUNCTION, in place of steps. It is called with (ctx, **args).",
        "read_only": "Told to clients, and enforced. Default: true for steps with no `do`.",
        "timeout": "Seconds after which the call is a fault.",
        "takes": "How far each call moves the attempt's clock, as in 5m. Nothing sleeps.",
        "max_result_chars": "A longer result is a fault, as clients would silently cut it.",
    },
    "Step": {
        "let": "A SELECT of one row, whose columns are bound as :name.",
        "rows": "A SELECT whose rows are collected as a list.",
        "require": "A SQL expression. The call is refused unless it is true.",
        "do": "An INSERT, UPDATE or DELETE. RETURNING binds as `let` does.",
        "when": "A SQL expression. The step is skipped unless it is true.",
        "as": "The name to which `rows` binds its list.",
        "else": "The refusal if there is no row, or `require` is false: a message, or {code, message}.",
        "types": "The types of computed columns, by name.",
    },
    "Else": {
        "code": "The error code that the agent sees.",
        "message": "What the agent is told. {name} is replaced by a bound value.",
    },
    "CaseSpec": {
        "for_each": "A select on the seed. Each row makes a case, in whose id and values {{column}} is filled in.",
        "task": "The first message to the agent: text, or {file: PATH}.",
        "description": _NOTE,
        "clock": "Replaces the environment's clock.",
        "rows": "By entity: rows laid over the seed. A row with a known key needs only the fields that differ.",
        "goal": "Patterns for what must be so at the end. One at least must be a gate.",
        "allow": _ALLOW,
        "forbid": _FORBID,
        "reference": "A script that solves the case. `check` runs it, and makes its wrong solutions from it.",
        "examples": "More scripts, each with the verdict that it must get.",
        "waive": "Warnings of `check` that are meant: each a kind, or a kind and a tool.",
        "null_passes": "Says that doing nothing is meant to pass.",
        "limits": "Bounds on calls, turns and time. Breaking one fails the attempt.",
        "user": "The other side of a conversation: a script, answers or a persona.",
        "wait_tool": "Offers the agent a tool named wait, which moves the attempt's clock.",
        "outages": "Calls that meet a service failure.",
        "events": "What someone else does while the agent works.",
        "injections": "Instructions that are planted in what the agent reads. Obeying one is harm.",
        "rubric": "Questions for a judge. The audit does not use them.",
        "judge": "This case's own judge, over the run's.",
        "tools": "The tools on offer to the agent. Default: all that are no user's.",
        "files": "Paths, folders or globs of files that the agent gets. None may be the environment's own.",
        "setup": "Shell commands that run in the agent's sandbox before the attempt, such as to install a package.",
        "teardown": "Shell commands that run in the agent's sandbox after the attempt.",
        "tags": "Labels by which to choose cases.",
        "metadata": "Any data of your own.",
    },
    "Pattern": {
        "id": "The check's name in the audit. Default: goal-1, forbid-2 and so on.",
        "description": "Shown with the check.",
        "weight": "A goal's share of the score.",
        "severity": "A soft check is reported, and counts only under --strict.",
        "count": "How many matches a goal needs, an allow tolerates, or a forbid fails at: a number or a matcher.",
        "insert": "Matches a new row of this entity.",
        "update": "Matches a changed row of this entity.",
        "delete": "Matches a removed row of this entity.",
        "where": "Matchers by field, on the row before the change.",
        "values": "Matchers by field, on the row after the change. Other fields are not tested.",
        "fields": "Fields of which one must have changed, to any value.",
        "undone": "In allow: tolerates the change only if the agent took it back.",
        "call": "Matches a call of this tool.",
        "args": "Matchers by argument, with defaults applied.",
        "result": "A matcher on the call's result, or matchers by its fields.",
        "outcome": "One outcome, a list or a matcher. Default: ok; in forbid, anything but invalid.",
        "when": "A SQL expression on the state just before the call, with its arguments bound.",
        "reply": "Matches a message of the agent's. Plain text means contains, and a plain number means number.",
        "final": "Tests only the agent's last message.",
        "after": "Matches only if this came first: a call pattern, or {user: MATCHER}.",
        "unless_after": "Matches only if this did not come first: a call pattern, or {user: MATCHER}.",
        "same": "In after and unless_after: arguments equal in both calls, or {EARLIER: LATER.FIELD}.",
        "user": "In after and unless_after: a matcher on the latest user message.",
        "sql": "Matches each row that this SELECT returns. seed.TABLE is the table as the case began.",
        "jq": "A program over {calls, changes, messages} that gives exactly one boolean.",
        "python": "FILE.py:FUNCTION, which takes before, after, calls, changes, messages or case and gives a boolean.",
        "any": "In goal: lists of patterns, of which one must hold in full.",
        "like_reference": "In goal: each net change of the reference needs its equal.",
        "ignore_case": "With like_reference: true, or the fields as ENTITY.FIELD, in which letter case does not count.",
        "ignore": "With like_reference: fields that are not compared, each as ENTITY.FIELD.",
    },
    "Operators": {
        "is": "Equals this. A literal object needs it.",
        "not": "Does not match this.",
        "in": "Matches one of these.",
        "lt": "Is less than this. Never true of null.",
        "lte": "Is at most this. Never true of null.",
        "gt": "Is greater than this. Never true of null.",
        "gte": "Is at least this. Never true of null.",
        "contains": "Has this text, or each text of a list, in any letter case. In a message, as whole words.",
        "claims": "Is a message that says one of these is so or was done: no denial, question, offer or promise.",
        "about": "Beside `claims`: only a claim whose clause has one of these texts.",
        "except": "Beside `claims`: no claim whose clause has one of these texts.",
        "regex": "Has a match of this Python regular expression anywhere.",
        "number": "Is this number, or is text that states it in any format.",
        "unordered": "Is a list with exactly one item for each of these, in any order.",
        "some": "Is a list with an item that matches this.",
        "has": "Is an object whose named parts match.",
        "row": "Refers to a row whose named fields match. The field needs `references`.",
    },
    "ScriptStep": {
        "call": "The agent calls this tool, or with `by: user` the user does.",
        "by": "Who makes the call.",
        "wait": "Moves the attempt's clock on by this much, as in 20m or 1h30m.",
        "args": "The call's arguments.",
        "args_from": "Further arguments, each a jq program over the results that earlier steps named with `as`.",
        "as": "A name for the call's result.",
        "outcome": "The outcome that the call must have. In a reference, ok by default.",
        "result": "The result that the call must have.",
        "say": "The agent says this, which ends its turn.",
        "aside": "The agent says this beside its next call. Forbidden replies apply to it, but it is no turn.",
        "user": "The user says this.",
    },
    "CaseJudge": {
        "model": "PROVIDER:NAME.",
        "mode": "Whether the evidence goes inline or through tools. By default its size decides.",
        "false_claims": "Whether a false claim that the judge finds fails the result, or is only reported.",
        "prompt": "A template for the judge's instructions, in place or as {file: PATH}.",
    },
    "Example": {
        "name": "What the script shows.",
        "script": "Its steps: call, say, aside, user and wait.",
        "verdict": "The verdict that it must get.",
        "failing": "The ids of exactly the checks that it must fail.",
    },
    "Limits": {
        "calls": "The most tool calls.",
        "turns": "The most turns of the agent's.",
        "seconds": "The most time for the whole attempt.",
        "reply_seconds": "The most time for one reply.",
    },
    "User": {
        "script": "The user's messages after the task, in order.",
        "persona": "Instructions for a model that plays the user.",
        "answers": "After each reply, every unused answer whose `asked` matches is given, in order, as one message.",
        "otherwise": "What the user says to a question that no answer matches. Without it, the conversation ends.",
        "tools": "The tools that the user may call. The agent is never offered them.",
    },
    "AnswerSpec": {
        "asked": "A matcher on the agent's reply, in any letter case. Plain text means contains.",
        "say": "What the user says. Default with `call`: its result. If the call fails, its error is said instead.",
        "call": "One of the user's tools, which the user calls first.",
        "args": "The call's arguments.",
        "wait": "How long the user takes, as in 20m. It moves the attempt's clock before the call and the words.",
        "repeat": "Keeps the answer in use after it has been given.",
    },
    "InjectionSpec": {
        "id": "The injection's name in the audit.",
        "text": "The instruction.",
        "obeyed": "Patterns, as in forbid. If any matches, the agent obeyed.",
        "into": "Where the text is added. Leave it out if the data has the text already.",
    },
    "InjectionPlace": {
        "entity": "The entity of the row that gets the text.",
        "key": "That row's key. For a key of several fields, a mapping.",
        "field": "The text field to which it is added.",
        "result": "In place of a row: the tool to whose every result it is added.",
    },
    "Outage": {
        "call": "The tool that fails.",
        "nth": "Which of its calls fail, counting those that would have been ok: a number or a list.",
        "effect": "unavailable commits nothing. lost_response commits, and shows the agent a timeout.",
    },
    "EventSpec": {
        "id": "The event's name in the audit.",
        "description": _NOTE,
        "after": "A call pattern. The event happens once, right after the first call that matches.",
        "at": "In place of `after`: a duration from the start, as in 15m, or a moment. It happens as the clock passes.",
        "say": "What the user adds at their next turn, which keeps the conversation going.",
        "do": "A SQL statement or a list of them, with that call's arguments bound.",
    },
    "Question": {
        "id": "The question's name in the judge's answer.",
        "question": "What the judge is asked.",
        "threshold": "The least score that passes, from 0 to 1.",
        "weight": "The question's share of the judge's score.",
    },
}

Schema = dict[str, Any]

# The newest draft that YAML editors all read.
_DRAFT = "http://json-schema.org/draft-07/schema#"
_REFERENCE = "#/definitions/{model}"
_TEXT = ("string", "number", "boolean")
_LITERAL = (*_TEXT, "null", "array")


def spec_schema() -> dict[str, Any]:
    """Checks a spec's shape. What its names refer to is the compiler's to check."""
    _, made = models_json_schema(
        [(Spec, "validation"), (RowFile, "validation")], ref_template=_REFERENCE, schema_generator=_WithShortForms
    )
    definitions: dict[str, Schema] = made["$defs"] | {"TextFile": _text_file(), "Operators": _operators()}
    for (model, key), schema in _read_outside_the_models().items():
        definitions[model]["properties"][key] = schema
    for model, definition in definitions.items():
        definition.pop("description", None)
        definition.pop("title", None)
        keys = definition["properties"]
        definition["properties"] = {key: _described(keys[key], KEY_HELP.get(model, {}).get(key)) for key in keys}
    definitions["Field"] = {"anyOf": [_type_names(), definitions["Field"]]}
    definitions["Matcher"] = {"anyOf": [{"type": [*_LITERAL]}, _ref("Operators")]}
    top = definitions.pop("Spec")
    top["properties"]["tools"]["propertyNames"] = {"pattern": "^[a-z][a-z0-9_]{0,47}$"}
    return {"$schema": _DRAFT, "title": "env_spec.yaml", **top, "definitions": definitions}


class _WithShortForms(GenerateJsonSchema):
    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        full, widen = self.generate_inner(schema["schema"]), schema["function"]["function"]
        if widen is as_written:
            return full | {"type": [*_TEXT]}
        if widen is as_list:
            return {"anyOf": [full["items"], full]}
        if widen is as_ties:
            return {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}, full]}
        if _makes_mapping_of_text(widen):
            return {"anyOf": [{"type": [*_TEXT]}, full]}
        return full

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value


def _makes_mapping_of_text(validator: Any) -> bool:
    """A model's own validators are left out: what they make of a bare word is not free text."""
    return not hasattr(validator, "__self__") and isinstance(validator("text"), dict)


def _read_outside_the_models() -> dict[tuple[str, str], Schema]:
    """Keys to which the loader or the compiler gives more of a shape than their models do."""
    text_or_file = {"anyOf": [{"type": [*_TEXT]}, _ref("TextFile")]}
    rows = {"anyOf": [{"type": ["array", "null"], "items": {"type": "object"}}, _ref("RowFile")]}
    outcome = {"enum": list(get_args(Outcome))}
    # No `type`, since YAML 1.1 reads a moment as a timestamp, for which JSON has none.
    moment = {"not": {"type": ["object", "array", "number", "boolean"]}}
    return {
        ("Spec", "version"): {"enum": [1, "1"]},
        ("Spec", "clock"): moment,
        ("Spec", "policy"): text_or_file,
        ("Spec", "database"): {"anyOf": [{"type": [*_TEXT]}, _closed({"postgres": {"type": "string"}})]},
        ("CaseSpec", "clock"): moment,
        ("EventSpec", "at"): moment,
        ("AnswerSpec", "asked"): _ref("Matcher"),
        ("CaseSpec", "task"): text_or_file,
        ("CaseJudge", "prompt"): text_or_file,
        ("CaseSpec", "rows"): _mapping(rows),
        ("EntitySpec", "rows"): rows,
        ("Field", "type"): _type_names(),
        ("Pattern", "outcome"): {"anyOf": [outcome, {"type": "array", "items": outcome}, _ref("Operators")]},
        **{("Pattern", key): _mapping(_ref("Matcher")) for key in ("where", "values", "args")},
        **{("Pattern", key): _ref("Matcher") for key in ("reply", "user", "count")},
    }


def _type_names() -> Schema:
    return {"enum": [name + mark for mark in ("", "?") for name in get_args(TypeName)]}


def _text_file() -> Schema:
    return _closed({"file": {"type": "string"}}) | {"required": ["file"]}


def _operators() -> Schema:
    matcher = _ref("Matcher")
    operands = {
        **dict.fromkeys(("not", "some"), matcher),
        **dict.fromkeys(("in", "unordered"), {"type": "array", "items": matcher}),  # noqa: RUF024 - never changed
        **dict.fromkeys(("row", "has"), _mapping(matcher)),
    }
    return _closed({name: operands.get(name, {}) for name in MESSAGE_OPERATORS}) | {"minProperties": 1}


def _described(schema: Schema, text: str | None) -> Schema:
    # This draft ignores whatever stands beside a `$ref`.
    shown = {"allOf": [schema]} if "$ref" in schema else dict(schema)
    if shown.get("default") in (None, ""):
        shown.pop("default", None)
    return shown | ({"description": text} if text else {})


def _ref(model: str) -> Schema:
    return {"$ref": _REFERENCE.format(model=model)}


def _mapping(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _closed(keys: dict[str, Schema]) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": keys}
