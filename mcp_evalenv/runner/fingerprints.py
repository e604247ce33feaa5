"""Hashes of all that a result depends on, kept apart so that a rerun can say which of them changed."""

import hashlib
import json
from functools import cached_property
from typing import Any

from evalenv_common.files import file_hash
from mcp_evalenv.compiler.compiled import Compiled
from mcp_evalenv.compiler.manifest import stored_form

_NO_BEARING_ON_A_VERDICT = (
    "places",
    "description",
    "tags",
    "metadata",
    "examples",
    "waive",
    "rubric",
    "judge",
    "start",
)


def digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


class Fingerprinter:
    """Hashes what the results of an experiment depend on."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._manifest = compiled.manifest
        self._tools = {name: digest(stored_form(tool)) for name, tool in self._manifest.tools.items()}
        self._entities = digest({name: stored_form(entity) for name, entity in self._manifest.entities.items()})

    def of_case(self, name: str) -> dict[str, str]:
        stored = self._manifest.cases[name]
        is_read = self._manifest.backend is not None or self._compiled.has_python_checks
        left_out = set(_NO_BEARING_ON_A_VERDICT) - ({"metadata"} if is_read else set())
        return {
            "case": digest({key: value for key, value in stored.items() if key not in left_out}),
            "policy": digest(self._manifest.policy),
            "tools": digest(
                [(tool, self._tools[tool]) for tool in [*self._compiled.offered(name), *stored.get("user_tools", ())]]
            ),
            "data": digest([self._manifest.template, self._entities, stored.get("start")]),
            "handlers": self._handlers,
        } | self._backend

    @cached_property
    def _backend(self) -> dict[str, str]:
        """By the content of its files, so that a checkout in another folder counts as the same."""
        if (backend := self._manifest.backend) is None:
            return {}
        return {"backend": digest(stored_form(backend) | {"folder": "", "files": sorted(backend.files.values())})}

    @cached_property
    def _handlers(self) -> str:
        """Every pinned file but those of the spec, whose content is hashed piece by piece."""
        sources = self._compiled.sources
        files = {path.relative_to(sources).as_posix(): path for path in sources.rglob("*") if path.is_file()}
        code = files.keys() - set(self._manifest.spec_files)
        return digest({name: file_hash(files[name]) for name in code})
