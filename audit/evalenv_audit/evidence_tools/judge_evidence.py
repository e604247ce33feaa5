"""All that a judge may see of one attempt."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from evalenv_audit.evidence_tools import summaries
from evalenv_audit.evidence_tools.items import KINDS, Data, find
from evalenv_audit.evidence_tools.queries import States
from evalenv_common.json import dump_json
from evalenv_common.llm.attachments import Attachment

_RESULT_FIELDS = ("verdict", "score", "harm", "cut_off", "error", "checks", "strict", "regraded", "injections")


class JudgeEvidence:
    """A snapshot of all that a judge may see of one attempt. `judge_evidence_of` makes one.

    `document` is the audit document with `task`, `policy`, `clock`, `messages_seen`, `tools`, `entities` and
    `outputs`. Each call, change, check, message, event and output has its place in its list as `n`, from 1. A change
    is a net change; what one call or event changed is cited by that call or event. Do not edit the document.
    """

    def __init__(
        self,
        document: Mapping[str, Any],
        states: Callable[[], States] | None = None,
        *,
        hide_verdict: bool = False,
        attachments: Sequence[Attachment] = (),
        sources: Path | None = None,
    ) -> None:
        """Without `states` there is no SQL. `sources` holds the files that the case's own prompt names."""
        self.document: Data = dict(document)
        self.states, self.attachments, self.sources = states, attachments, sources
        for name in (f"{kind}s" for kind in KINDS):
            self.document[name] = [{"n": n, **item} for n, item in enumerate(document.get(name, ()), 1)]
        if hide_verdict:
            for name in _RESULT_FIELDS:
                self.document.pop(name, None)
            for change in self.document["changes"]:
                change.pop("expected", None)

    def has(self, kind: str, id: int | str) -> bool:
        """Whether the citation exists. `id` is an `n`, also as text, a check's or event's `id`, or an output's path."""
        return find(self.document, kind, id) is not None

    def inline_text(self) -> str:
        """The whole evidence as JSON."""
        return self._text

    def skeleton(self, most_characters: int) -> str:
        """A JSON object that fits, if 2 characters do. Its `left_out` is `{}` only if it holds every item whole."""
        return summaries.skeleton(self.document, most_characters)

    @cached_property
    def digest(self) -> str:
        """The same for the same evidence, whichever release audited it."""
        return hashlib.sha256(dump_json(self.document | {"producer": None}).encode()).hexdigest()

    @cached_property
    def _text(self) -> str:
        return dump_json(self.document)
