"""Takes this machine's paths, and any token or key, out of what leaves it."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from evalenv_common.text import listing
from mcp_evalenv.agents.secrets import KEY_FIELD, Redactor, without_keys
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.results.records import Result, Run
from mcp_evalenv.store.attempts import TOKEN_PREFIX
from mcp_evalenv.store.home import Home

T = TypeVar("T")

_TOKEN = re.compile(rf"{TOKEN_PREFIX}[\w-]{{32}}")
_SECRET_HEADER = re.compile(r"authorization|cookie|x-.*(key|token)", re.IGNORECASE)
_NAME = r"""[^\s/\\"'`:;,()<>\[\]{}]+"""


class Scrubber:
    """Takes this machine's paths, and tokens and keys, out of what is exported.

    A path keeps only its last name: `/srv/bots/agent.py` becomes `…/agent.py`.
    """

    def __init__(self, home: Path, run: Run | None = None) -> None:
        folders = {home, Path(sys.prefix), Path(tempfile.gettempdir())}
        folders |= {Path(e.source).parent for e in run.experiments if e.source} if run else set()
        tops: list[str] = []
        with suppress(OSError, RuntimeError):
            folders |= {Path.cwd(), Path.home()}
        with suppress(OSError):
            tops = [str(top) for top in Path(os.sep).iterdir() if top.is_dir()]
        # Those that are known may have spaces in them. Any other path is told by its first folder.
        known = {str(up) for folder in folders for up in (folder, *folder.parents) if up.is_absolute() and up.name}
        starts = "|".join(map(re.escape, sorted({*known, *tops}, key=len, reverse=True)))
        self._path = re.compile(
            rf"(?:(?<=file://)|(?<![\w/.~…-]))(?:{starts})(?![\w-])(?:[/\\]{_NAME})*?([/\\]{_NAME})?(?![/\\]?{_NAME})"
        )
        self._redact = Redactor()

    def __call__(self, data: T) -> T:
        """Text or JSON data."""
        return cast(T, self._clean(self._redact(data)))

    def finds_in(self, text: str) -> bool:
        return self(text) != text

    def run(self, run: Run) -> Run:
        experiments, ids = [], dict[str, str]()
        for experiment in run.experiments:
            name, agent = (self(without_keys(text)) for text in (experiment.id, experiment.agent))
            # Two agents may differ only in a folder.
            suffix = f" ({len(ids) + 1})" if name in ids.values() else ""
            ids[experiment.id] = name + suffix
            shared = {"id": name + suffix, "agent": agent + suffix, "agent_version": self(experiment.agent_version)}
            settings = self(_without_keys(experiment.settings))
            experiments.append(experiment.model_copy(update=shared | {"settings": settings, "source": None}))
        results = [self._result(result, ids[result.experiment]) for result in run.results]
        return run.model_copy(update={"name": self(run.name), "experiments": experiments, "results": results})

    def _result(self, result: Result, experiment: str) -> Result:
        texts = self(result.model_dump(include={"error", "cause", "retries", "judgment", "review"}))
        return Result.model_validate(dict(result) | texts | {"experiment": experiment})

    def _clean(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {self._clean(key): self._clean(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self._clean(item) for item in data]
        if not isinstance(data, str):
            return data
        return self._path.sub(lambda found: f"…{found[1] or ''}", _TOKEN.sub("[EVALENV_TOKEN]", data))


def refuse_keys(home: Home, attempts: Iterable[str]) -> None:
    """Evidence is exported unaltered, so it must not hold the value of one of this process's secret variables."""
    redact = Redactor()
    for attempt in attempts:
        texts = [entry.body for entry in home.attempts.log(attempt)]
        texts += [(output.content or b"").decode(errors="replace") for output in home.outputs.of(attempt)]
        if names := redact.names_in("\n".join(texts)):
            raise EvalEnvError(
                f"the log or the outputs of attempt {attempt} hold the value of {listing(names)}\n"
                "  Nothing was exported. If its readers may see that value, add --with-keys."
            )


def _without_keys(data: Any, name: str = "") -> Any:
    if isinstance(data, dict):
        return {key: _without_keys(value, key) for key, value in data.items()}
    if isinstance(data, list):
        return [_without_keys(item) for item in data]
    if not isinstance(data, str):
        return data
    return "[hidden]" if KEY_FIELD.fullmatch(name) or _SECRET_HEADER.fullmatch(name) else without_keys(data)
