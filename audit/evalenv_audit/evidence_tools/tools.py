"""The read-only tools with which a judge looks into an attempt."""

from copy import deepcopy
from functools import partial
from typing import Any, Self

from evalenv_audit.evidence_tools import summaries
from evalenv_audit.evidence_tools.abridging import abridge, size
from evalenv_audit.evidence_tools.definitions import DEFINITIONS, EXAMPLES
from evalenv_audit.evidence_tools.items import KINDS, NAME_FIELD, Data, NoAnswer, find, path_of, whole_number
from evalenv_audit.evidence_tools.judge_evidence import JudgeEvidence
from evalenv_audit.evidence_tools.queries import ANSWER_CHARACTERS, DocumentQueries, StateQueries
from evalenv_audit.evidence_tools.worker import Worker, closed
from evalenv_common.json import dump_json
from evalenv_common.text import listing, plural, suggestion

READ_CHARACTERS = 40_000
PROGRAM_CHARACTERS = 20_000
QUERY_SECONDS = 10.0

_SCHEMAS = {tool["name"]: tool["input_schema"] for tool in DEFINITIONS}
_LONGEST_ECHO = 80
_CUT = {"left_out": "This is cut at its markers [… at PATH]. jq(PATH) gives what belongs there."}
_ELSEWHERE = "For the task, the policy or the tools use jq: .task, .policy, .tools. For rows use sql."


class EvidenceTools:
    """The read-only tools with which a judge looks into one attempt.

    Safe to use from several threads. Close it, to end its worker processes.
    """

    def __init__(self, judge_evidence: JudgeEvidence, *, seconds: float = QUERY_SECONDS) -> None:
        """`seconds` is how long one jq program, regex or query may run."""
        self.judge_evidence = judge_evidence
        self.definitions: list[Data] = deepcopy(DEFINITIONS)
        """`{name, description, input_schema}` for each tool."""
        self._closed = False
        # Two, so that jq starts without the database's pages, and a judge that runs no SQL never loads them.
        self._documents = Worker(lambda: DocumentQueries(judge_evidence.inline_text()), seconds)
        self._states = Worker(partial(_state_queries, judge_evidence), seconds)

    def call(self, name: str, args: Any = None) -> tuple[str, bool]:
        """JSON text, and whether it is an error: `{"error": {kind, code, message}}`. It blocks until then."""
        try:
            if self._closed:
                raise closed()
            given = _arguments(name, args)
            if name == "overview":
                return summaries.overview(self.judge_evidence.document, ANSWER_CHARACTERS), False
            if name == "read":
                return self._read(given["kind"], given["id"]), False
            given.setdefault("offset", 0)
            if name == "sql":
                return self._states.ask(name, given | {"at": self._moment(given.get("at"))})
            return self._documents.ask(name, given)
        except NoAnswer as problem:
            return problem.text, True

    def close(self) -> None:
        self._closed = True
        self._documents.close()
        self._states.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, kind: str, reference: object) -> str:
        document = self.judge_evidence.document
        if kind not in KINDS:
            mend = f"{suggestion(kind[:_LONGEST_ECHO], KINDS, 'Kinds')}\n{_ELSEWHERE}"
            raise NoAnswer("unknown_kind", f"There is no kind {_echo(kind)}.", mend)
        if f"{kind}s" not in document:
            raise NoAnswer("not_found", "The checks are not part of this evidence.", "Read the calls and changes.")
        if (item := find(document, kind, reference)) is None:
            raise NoAnswer("not_found", f"There is no {kind} {_echo(reference)}.", _choices(kind, document[f"{kind}s"]))
        if size(item) > READ_CHARACTERS:
            item = abridge(item, READ_CHARACTERS - size(_CUT), path_of(kind, item)) | _CUT
        return dump_json(item)

    def _moment(self, at: int | None) -> int:
        last = len(self.judge_evidence.document["calls"])
        if at is not None and at > last:
            mend = f"Give `at` from 0, the start, to {last}, or leave it out for the end."
            raise NoAnswer("not_found", f"There is no call {at}.", mend)
        return last if at is None else at


def _state_queries(judge_evidence: JudgeEvidence) -> StateQueries:
    if judge_evidence.states is None:
        raise NoAnswer("no_database", "This evidence has no database.", "Use jq on .changes.", "unavailable")
    return StateQueries(judge_evidence.states())


def _arguments(name: str, args: Any) -> Data:
    if not isinstance(name, str) or name not in _SCHEMAS:
        mend = f"The tools are {', '.join(_SCHEMAS)}. The agent's own tools cannot be called: read its calls."
        raise NoAnswer("unknown_tool", f"There is no tool {_echo(name)}.", mend)
    properties, required = _SCHEMAS[name]["properties"], _SCHEMAS[name]["required"]

    def wrong(cause: str, pointer: str = "") -> NoAnswer:
        usage = f"{name} takes {', '.join(properties) or 'no arguments'}. Example: {EXAMPLES[name]}"
        return NoAnswer("bad_arguments", cause, f"{usage}\n{pointer}")

    if not isinstance(args, dict | None):
        raise wrong("The arguments must be a JSON object.")
    # Some providers make a model send null for each argument that it leaves out.
    given = {key: value for key, value in (args or {}).items() if value is not None}
    for key, value in given.items():
        if key not in properties:
            owner = next((other for other, schema in _SCHEMAS.items() if key in schema["properties"]), None)
            raise wrong(f"There is no argument {_echo(key)}.", f"{key} belongs to {owner}." if owner else "")
        if properties[key].get("type") == "integer":
            if (number := whole_number(value)) is None:
                raise wrong(f"{key} must be a whole number, 0 or more.")
            given[key] = number
        elif properties[key].get("type") == "string":
            if not isinstance(value, str) or not value.strip():
                raise wrong(f"{key} must be text, and not empty.")
            if len(value) > PROGRAM_CHARACTERS:
                raise wrong(f"{key} is longer than the limit of {PROGRAM_CHARACTERS:,} characters.")
            if "\0" in value or value.encode(errors="replace").decode() != value:
                raise wrong(f"{key} holds a NUL or half of a surrogate pair.")
    if missing := [key for key in required if key not in given]:
        raise wrong(f"Missing: {', '.join(missing)}.", _ELSEWHERE if name == "read" else "")
    return given


def _choices(kind: str, items: list[Data]) -> str:
    if not items:
        return f"The attempt has no {kind}s."
    names = f", or one of: {listing([item[NAME_FIELD[kind]] for item in items])}" if kind in NAME_FIELD else ""
    return f"The attempt has {plural(len(items), kind)}. Give a number from 1 to {len(items)}{names}. search finds one."


def _echo(value: object) -> str:
    if isinstance(value, str):
        return dump_json(value[:_LONGEST_ECHO])
    return "with that id" if (number := whole_number(value)) is None else str(number)
