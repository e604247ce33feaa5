"""Gathers what a judge may see of an attempt."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from typing import Any

from evalenv_audit.evidence_tools.judge_evidence import Dossier
from evalenv_common.fields import Entity, Field
from evalenv_common.values import shown_moment
from mcp_evalenv.runtime.attempt import Attempt, journal_of
from mcp_evalenv.runtime.dossier_states import PagedStates
from mcp_evalenv.runtime.dossier_tokens import masked, repeated_tokens
from mcp_evalenv.store.outputs import Output


def dossier_of(attempt: Attempt, *, hide_verdict: bool = False, strict: bool = False) -> Dossier:
    """The attempt as it stands. With `hide_verdict` nothing tells the audit's result. `strict` is the audit's."""
    journal = journal_of(attempt)
    compiled = journal.stage.compiled
    with journal.lock:
        report = attempt.audit(strict=strict)
        log, world = journal.log, journal.log.history.world
        versions = [log.version_at(calls) for calls in range(len(report.calls) + 1)]
        writes, messages_seen = list(log.history.writes), journal.messages_seen
    outputs = journal.home.outputs.of(attempt.id) if journal.home else []
    document = report.model_dump() | {
        "task": attempt.task,
        "policy": attempt.policy,
        "clock": shown_moment(world.clock),
        "messages_seen": messages_seen,
        "tools": attempt.tools,
        "entities": [_entity_data(name, entity) for name, entity in compiled.manifest.entities.items()],
        "outputs": [_output_data(output) for output in outputs],
    }
    tokens = repeated_tokens(document)

    def states() -> PagedStates:
        # By holding `compiled`, this keeps the template of an attempt in memory from being deleted.
        return PagedStates(
            compiled.template, world.catalog.entities, world.clock, world.start, writes, versions, tokens
        )

    return Dossier(masked(document, tokens), states, hide_verdict=hide_verdict)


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
