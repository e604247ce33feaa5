"""Gathers what a judge may see of an attempt, with its states and with tokens masked."""

import math
import re
from base64 import b64decode
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import apsw

from evalenv_audit.evidence import CallRecord
from evalenv_audit.evidence_tools.items import NoAnswer
from evalenv_audit.evidence_tools.judge_evidence import JudgeEvidence
from evalenv_common.fields import Entity, Field, Row
from evalenv_common.json import dump_json, load_json
from evalenv_common.llm.attachments import Attachment, attachment_of
from evalenv_common.text import listing
from evalenv_common.values import shown_moment
from mcp_evalenv.engine.call_scope import CallScope
from mcp_evalenv.engine.database import Catalog, InitialState
from mcp_evalenv.engine.failures import Fault
from mcp_evalenv.engine.history import History
from mcp_evalenv.engine.overlay import Pages
from mcp_evalenv.engine.sql_text import tokens
from mcp_evalenv.engine.statements import Statement
from mcp_evalenv.runtime.attempt import Attempt, log_writer_of
from mcp_evalenv.runtime.evidence import with_distinct_columns
from mcp_evalenv.runtime.regrader import Regrader
from mcp_evalenv.store.outputs import Output

_TOKEN = re.compile(r"evt_[A-Za-z0-9_-]{32}(?![A-Za-z0-9])")
_MASK = "[token]"


_FIRST_WORDS = ("select", "with", "values")
_MOST_NAMES = 40
# JSON has no such numbers.
_INFINITIES: dict[object, str] = {math.inf: "Inf", -math.inf: "-Inf"}


# Keeps a token that an agent repeated away from the judge.
#
# The store forgets a finished attempt's token, so one is known by its form, and by the agent having it first.


def repeated_tokens(document: dict[str, Any]) -> frozenset[str]:
    """A business's own id of that form reached the agent in the task or in a result, and is none."""
    given = _candidates([document["task"], document["policy"], document["tools"]])
    given |= _candidates([message for message in document["messages"] if message["role"] == "user"])
    tokens: set[str] = set()
    for call in document["calls"]:
        given |= _candidates([change["before"] for change in call["changes"]]) - tokens
        tokens |= _candidates([call["tool"], call["args"]]) - given
        given |= _candidates(call) - tokens
    return frozenset(tokens | (_candidates([document["messages"], document["outputs"]]) - given))


def masked(data: dict[str, Any], tokens: Collection[str]) -> dict[str, Any]:
    if not tokens:
        return data
    clean: dict[str, Any] = load_json(_TOKEN.sub(lambda m: _MASK if m[0] in tokens else m[0], dump_json(data)))
    return clean


def _candidates(value: Any) -> set[str]:
    # Ids in hexadecimal are common, and a token all in one case is not.
    return {found for found in _TOKEN.findall(dump_json(value)) if found != found.lower()}


@dataclass(frozen=True)
class PagedStates:
    """An attempt's states, in a form that another process can query. It needs no store, spec or handler."""

    template: Path
    entities: Mapping[str, Entity]
    clock: datetime
    start: Pages
    writes: Sequence[Pages]
    versions: Sequence[int]
    """For the start and each call, how many of the writes had been made."""
    tokens_to_mask: frozenset[str]
    waits: Sequence[int]
    """For each of those states, the seconds that the clock had moved."""

    def open(self) -> Callable[[str, int], Iterator[Row]]:
        initial_state = InitialState(Catalog(self.template, self.entities), self.clock, self.start)
        return partial(self._select, History(initial_state, self.writes))

    def _select(self, history: History, sql: str, at: int) -> Iterator[Row]:
        try:
            scope = CallScope(math.inf, lambda: sql, waited=self.waits[at])
            statement = _vetted(history.initial_state.catalog, sql)
            with history.reading(self.versions[at]) as database, scope:
                if statement.uses_seed:
                    database.attach_seed()
                # A large sort would otherwise want a file.
                database.connection.execute("pragma temp_store = memory; pragma query_only = on").fetchall()
                for row in database.connection.execute(statement.sql):
                    yield masked(statement.decode([_INFINITIES.get(v, v) for v in row]), self.tokens_to_mask)
        except (Fault, apsw.Error, ValueError, OverflowError) as error:
            if str(error) == "out of memory":
                raise MemoryError from None
            raise NoAnswer("bad_query", f"SQL: {error}", self._mend(sql, str(error))) from None

    def _mend(self, sql: str, cause: str) -> str:
        words = {word[0].lower().strip('"`[]') for word in tokens(sql)}
        named = {name: entity for name, entity in self.entities.items() if name.lower() in words}
        if "column" in cause and named:
            tables = (f"{name}({listing(list(entity.fields), most=_MOST_NAMES)})" for name, entity in named.items())
            return f"Columns: {'; '.join(tables)}. Text takes single quotes."
        tables_named = listing(list(self.entities), most=_MOST_NAMES)
        return f"Give one select. The tables are {tables_named}. Calls, changes and messages are not tables: use jq."


def _vetted(catalog: Catalog, sql: str) -> Statement:
    first = next(iter(tokens(sql)), None)
    if not (first and first[0].lower() in _FIRST_WORDS and (statement := catalog.statement(sql, seed=True)).read_only):
        raise Fault("only a select is allowed")
    if statement.parameters:
        raise Fault("there are no parameters here; write the value in")
    return with_distinct_columns(statement)


def judge_evidence_of(
    attempt: Attempt, *, hide_verdict: bool = False, strict: bool = False, regrader: Regrader | None = None
) -> JudgeEvidence:
    """The attempt as it stands. With `hide_verdict` nothing tells the audit's result. `strict` is the audit's.

    For a regraded run, `regrader` gives the audit, and the files that a case's prompt names.
    """
    log_writer = log_writer_of(attempt)
    compiled = log_writer.loaded_env.compiled
    with log_writer.lock:
        report = regrader.audit(attempt, strict=strict) if regrader else attempt.audit(strict=strict)
        log, initial_state = log_writer.log, log_writer.log.history.initial_state
        versions = [log.version_at(calls) for calls in range(len(report.calls) + 1)]
        waits = [*(call.waited for call in log.calls), log.waited]
        writes, messages_seen = list(log.history.writes), log_writer.messages_seen
        calls = list(log.calls)
    outputs = log_writer.home.outputs.of(attempt.id) if log_writer.home else []
    document = report.model_dump() | {
        "task": attempt.task,
        "policy": attempt.policy,
        "clock": shown_moment(initial_state.clock),
        "messages_seen": messages_seen,
        "tools": attempt.tools,
        "entities": [_entity_data(name, entity) for name, entity in compiled.manifest.entities.items()],
        "outputs": [_output_data(output) for output in outputs],
    }
    tokens = repeated_tokens(document)

    def states() -> PagedStates:
        # By holding `compiled`, this keeps the template of an attempt in memory from being deleted.
        return PagedStates(
            compiled.template,
            initial_state.catalog.entities,
            initial_state.clock,
            initial_state.start,
            writes,
            versions,
            tokens,
            waits,
        )

    attachments = _attachments(outputs, compiled.files(attempt.case), calls)
    sources = (regrader.edited if regrader else compiled).sources
    return JudgeEvidence(
        masked(document, tokens), states, hide_verdict=hide_verdict, attachments=attachments, sources=sources
    )


def _attachments(
    outputs: Sequence[Output], given: Mapping[str, bytes], calls: Sequence[CallRecord]
) -> list[Attachment]:
    """Each image or PDF once, with every place that has it. The agent's come first, as a judge's limits cut the end."""
    # An agent chose its outputs' paths, so they stay in the quoted evidence.
    found = [(f"output {n}", output.content or b"") for n, output in enumerate(outputs, 1)]
    found += [(f"the case's file {name}", content) for name, content in given.items()]
    for call in calls:
        for block in (call.reply or {}).get("content", ()):
            with suppress(ValueError):
                encoded = block.get("data") or block.get("resource", {}).get("blob", "")
                found.append((f"the result of call {call.n}", b64decode(encoded)))
    places: dict[bytes, list[str]] = {}
    for place, content in found:
        places.setdefault(content, []).append(place)
    return [file for content, at in places.items() if (file := attachment_of(f"[{listing(at)}]", content))]


def _entity_data(name: str, entity: Entity) -> dict[str, Any]:
    described = {"description": entity.description} if entity.description else {}
    columns = {column: _column_text(field) for column, field in entity.fields.items()}
    return {"name": name, **described, "key": list(entity.key), "columns": columns}


def _column_text(field: Field) -> str:
    parts = [
        field.type + "?" * field.optional,
        field.references and f"references {field.references}",
        field.enum and f"one of {' | '.join(map(str, field.enum))}",
        field.description,
    ]
    return "; ".join(part for part in parts if isinstance(part, str) and part)


def _output_data(output: Output) -> dict[str, Any]:
    data = {"path": output.path, "size": output.size}
    if output.content is None:
        return data | {"text": None, "note": "The file was too large to keep."}
    wide = output.content.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    text = output.content.decode("utf-16" if wide else "utf-8-sig", "replace")
    if "\0" in text:
        return data | {"text": None, "note": "The file is not text."}
    return (
        data | {"text": text} | ({"note": "Bytes that are not UTF-8 are shown as \ufffd."} if "\ufffd" in text else {})
    )
