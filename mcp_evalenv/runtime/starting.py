"""Begins, forks and opens the logs of attempts."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from evalenv_common.json import dump_json
from evalenv_common.text import plural
from mcp_evalenv.backends.choice import is_replayable
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.log import Entry
from mcp_evalenv.runtime.log_writer import LogWriter
from mcp_evalenv.runtime.outside_writer import OutsideLogWriter
from mcp_evalenv.store.attempts import AttemptRow, new_token
from mcp_evalenv.store.home import Home
from mcp_evalenv.store.references import new_id


@dataclass(frozen=True)
class AttemptOptions:
    """Where to store an attempt, its labels and its token's lifetime."""

    home: Home | None = None
    ttl: float | None = None
    by_hand: bool = False
    slot: str | None = None
    labels: Mapping[str, Any] = field(default_factory=dict)


def open_log(loaded_env: LoadedEnvironment, row: AttemptRow, home: Home | None, token: str | None = None) -> LogWriter:
    return (LogWriter if loaded_env.backend.rewindable else OutsideLogWriter)(loaded_env, row, home, token)


def begin_log(
    loaded_env: LoadedEnvironment,
    case: str,
    options: AttemptOptions,
    past: Sequence[Entry] = (),
    parent: str | None = None,
) -> LogWriter:
    if options.ttl is not None and not (0 < options.ttl < math.inf):
        raise EvalEnvError(f"the ttl must be a positive number of seconds, and is {options.ttl}")
    if options.ttl is not None and options.home is None:
        raise EvalEnvError("a ttl is for a token, and an attempt in memory has none\n  Give a home as well.")
    if not loaded_env.backend.rewindable:
        past = _inheritable(loaded_env, past)
    now = time.time()
    row = AttemptRow(
        number=0,
        id=new_id(),
        environment=loaded_env.manifest.name,
        case_id=case,
        compiled=loaded_env.compiled.id,
        created=now,
        began=now,
        expires=options.ttl and now + options.ttl,
        by_hand=options.by_hand,
        parent=parent,
        inherited=len(past),
        labels=dump_json(options.labels) if options.labels else "{}",
        slot=options.slot,
    )
    log_writer = open_log(loaded_env, row, options.home, new_token() if options.home else None)
    log_writer.start(past)
    return log_writer


def _inheritable(loaded_env: LoadedEnvironment, past: Sequence[Entry]) -> Sequence[Entry]:
    if not any(entry.is_call for entry in past):
        # What a backend writes as it starts, the new attempt's own will write again.
        return list(takewhile(lambda entry: not entry.pages, past))
    if not is_replayable(loaded_env.compiled):
        raise EvalEnvError(
            f"the backend of {loaded_env.manifest.name} cannot copy its state, "
            "so an attempt cannot start after a call\n"
            "  Start a new attempt."
        )
    return past


def fork_log(parent: LogWriter, at: int | None, options: AttemptOptions | None = None) -> LogWriter:
    with parent.lock:
        log = parent.current()
        if at is not None and not 0 <= at <= len(log.calls):
            made = plural(len(log.calls), "call")
            raise EvalEnvError(
                f"cannot fork at {at}: attempt {parent.row.id} has {made}, so choose from 0 to {len(log.calls)}"
            )
        past = log.before_call((len(log.calls) if at is None else at) + 1)
        options = options or AttemptOptions(parent.home)
        # What went unseen before the fork is unseen in it too.
        unseen = not parent.messages_seen and bool(past)
        return begin_log(
            parent.loaded_env,
            parent.row.case_id,
            replace(options, by_hand=options.by_hand or unseen),
            past,
            parent.row.id,
        )
