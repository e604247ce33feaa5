"""The /admin routes, by which an operator makes, finishes and audits attempts from afar."""

import asyncio
import hashlib
import hmac
import json
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import IO, Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from evalenv_common.model import Model
from evalenv_common.text import show, suggestion
from mcp_evalenv.errors import AttemptFinished, EvalEnvError, NotFound, StoreError
from mcp_evalenv.limits import MEGABYTE
from mcp_evalenv.runtime.attempt import Attempt, log_writer_of, start_attempt
from mcp_evalenv.runtime.call import plain_reply
from mcp_evalenv.runtime.loaded import LoadedEnvironment
from mcp_evalenv.runtime.manager import AttemptManager
from mcp_evalenv.runtime.starting import AttemptOptions, fork_log
from mcp_evalenv.runtime.view import AttemptView
from mcp_evalenv.runtime.waiting import without_blocking
from mcp_evalenv.server.admin import requests
from mcp_evalenv.server.auth import TokenAuth, bearer_token, idempotency_key
from mcp_evalenv.server.rejections import Rejected, limit_body, read_body
from mcp_evalenv.server.toolbox import tell_operator
from mcp_evalenv.store.attempts import AttemptRow
from mcp_evalenv.store.transfer import write_parcel
from mcp_evalenv.version import PRODUCER

_DEFAULT_TTL = 24 * 3600
# The longest message, however it is escaped.
_BODY_BYTES = 32 * MEGABYTE
_MOST_REPLIES_KEPT = 4096
_PRIVATE = {"Cache-Control": "no-store"}

Handler = Callable[[Request, Any], Response | dict[str, Any]]


@dataclass(frozen=True)
class Admin:
    """The operator's token, and the environments that the /admin routes offer."""

    token: str = field(repr=False)
    loaded_envs: Mapping[str, LoadedEnvironment]
    """By name. No other environment, and no attempt of another, can be reached."""


class AdminRoutes:
    """The handlers of the /admin routes."""

    def __init__(self, manager: AttemptManager, auth: TokenAuth, admin: Admin, public_url: str | None) -> None:
        self._manager, self._auth, self._loaded_envs, self._public_url = manager, auth, admin.loaded_envs, public_url
        self._token_hash = _hashed(admin.token)
        self._has_backends = any(loaded_env.manifest.backend for loaded_env in admin.loaded_envs.values())
        self._replies: OrderedDict[tuple[str, bytes, str], asyncio.Task[Response]] = OrderedDict()
        table: dict[str, dict[str, tuple[Handler, type[Model]]]] = {
            "environments": {"GET": (self._environments, Model)},
            "environments/{name:path}/cases": {"GET": (self._cases, Model)},
            "attempts": {"GET": (self._list, requests.ListQuery), "POST": (self._make, requests.NewAttempt)},
            "attempts/{id}": {"GET": (self._show, Model)},
            "attempts/{id}/messages": {"POST": (self._record, requests.NewMessage)},
            "attempts/{id}/user-calls": {"POST": (self._call_as_user, requests.NewUserCall)},
            "attempts/{id}/wait": {"POST": (self._wait, requests.Wait)},
            "attempts/{id}/finish": {"POST": (self._finish, requests.Finish)},
            "attempts/{id}/fork": {"POST": (self._fork, requests.Fork)},
            "attempts/{id}/audit": {"GET": (self._audit, requests.Auditing)},
            "attempts/{id}/parcel": {"GET": (self._parcel, requests.Packing)},
        }
        self.routes = [self._route(path, methods) for path, methods in table.items()]

    def _route(self, path: str, methods: Mapping[str, tuple[Handler, type[Model]]]) -> Route:
        async def answer(request: Request) -> Response:
            if not hmac.compare_digest(_hashed(bearer_token(request)), self._token_hash):
                message = "The operator's token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
                raise Rejected(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})
            limit_body(request, _BODY_BYTES)
            key = idempotency_key(request) if request.method == "POST" else None
            # An attempt's id comes before the key, so that both lead to the worker that has its backend.
            if self._auth.relay and (key or self._has_backends) and (held := request.path_params.get("id") or key):
                self._auth.relay.require_key(held)
            if request.method != "POST":
                handler, model = methods["GET"]
                return await self._run(handler, request, requests.parsed(model, dict(request.query_params)))
            handler, model = methods["POST"]
            body = await read_body(request)
            if not key:
                return await self._run(handler, request, requests.parsed(model, body))
            if (asked := (request.scope["path"], hashlib.sha256(body).digest(), key)) not in self._replies:
                self._replies[asked] = asyncio.create_task(self._run(handler, request, requests.parsed(model, body)))
                if len(self._replies) > _MOST_REPLIES_KEPT:
                    self._replies.popitem(last=False)
            try:
                return await asyncio.shield(self._replies[asked])
            except Exception:
                self._replies.pop(asked, None)
                raise

        return Route(f"/admin/{path}", answer, methods=list(methods))

    async def _run(self, handler: Handler, request: Request, asked: Model) -> Response:
        self._auth.place_lost_calls()
        try:
            reply = await without_blocking(lambda: handler(request, asked))
        except (StoreError, OSError) as error:
            tell_operator("an operator's request failed", StoreError(error))
            raise Rejected(503, "store_failed", str(error)) from None
        except AttemptFinished:
            raise Rejected(409, "attempt_finished", "The attempt is finished. A fork goes on from it.") from None
        except EvalEnvError as error:
            status, code = (404, "not_found") if isinstance(error, NotFound) else (400, "bad_request")
            raise Rejected(status, code, str(error).replace("\n  ", ". ")) from None
        return reply if isinstance(reply, Response) else JSONResponse(reply, headers=_PRIVATE)

    def _environments(self, _: Request, __: Model) -> dict[str, Any]:
        manifests = [loaded_env.manifest for loaded_env in self._loaded_envs.values()]
        listed = [
            {"name": m.name, "description": m.description, "spec_hash": m.spec_hash, "cases": list(m.cases)}
            for m in manifests
        ]
        return {"producer": PRODUCER, "public_url": self._public_url, "environments": listed}

    def _cases(self, request: Request, _: Model) -> dict[str, Any]:
        compiled = self._loaded_env(request.path_params["name"]).compiled
        cases = {name: compiled.case(name) for name in compiled.manifest.cases}
        return {"cases": [{"id": name, "task": case.task, "tags": case.tags} for name, case in cases.items()]}

    def _make(self, request: Request, asked: requests.NewAttempt) -> dict[str, Any]:
        loaded_env = self._loaded_env(asked.environment)
        if asked.spec_hash not in (None, loaded_env.manifest.spec_hash):
            raise Rejected(409, "other_spec", f"This server's {asked.environment} has another spec_hash.")
        return self._introduced(request, start_attempt(loaded_env, asked.case, self._options(asked)))

    def _fork(self, request: Request, asked: requests.Fork) -> dict[str, Any]:
        log_writer = log_writer_of(self._attempt(request))
        options = self._options(asked, json.loads(log_writer.row.labels).get("owner"))
        return self._introduced(request, Attempt(fork_log(log_writer, asked.at, options)))

    def _list(self, _: Request, asked: requests.ListQuery) -> dict[str, Any]:
        labels = asked.model_dump(include={"owner", "run"}, exclude_none=True)
        found = self._manager.home.attempts.page(
            list(self._loaded_envs), labels, is_open=asked.open, before=asked.cursor, limit=asked.limit + 1
        )
        page = found[: asked.limit]
        cursor = str(page[-1][0].number) if len(found) > asked.limit else None
        return {"attempts": [_summary(row, calls) for row, calls in page], "cursor": cursor}

    def _show(self, request: Request, _: Model) -> dict[str, Any]:
        row = self._row(request)
        log_writer = log_writer_of(self._manager.attempt_at(row))
        log = log_writer.latest()
        called = any(entry.kind == "call" for entry in log.entries[row.inherited :])
        return _summary(row, log.call_count) | {
            "stopped": log.stopped,
            "unsaid": list(log.unsaid),
            "spec_hash": log_writer.loaded_env.manifest.spec_hash,
            "compiled": row.compiled,
            "reached": called or self._auth.seconds_since_visit(row.id) is not None,
            "lost_call": log_writer.lost_call or self._manager.home.attempts.lost_calls.cause(row.id),
            "instance": self._auth.visits.instance,
        }

    def _record(self, request: Request, asked: requests.NewMessage) -> dict[str, Any]:
        attempt = self._attempt(request)
        {"agent": attempt.say, "user": attempt.hear, "aside": attempt.aside}[asked.role](asked.text)
        return {"id": attempt.id, "role": asked.role}

    def _call_as_user(self, request: Request, asked: requests.NewUserCall) -> Response:
        call = self._attempt(request).call(asked.tool, asked.args, by="user")
        return Response(plain_reply(call), headers=_PRIVATE, media_type="application/json")

    def _wait(self, request: Request, asked: requests.Wait) -> dict[str, Any]:
        attempt = self._attempt(request)
        attempt.wait(asked.duration)
        return {"id": attempt.id}

    def _finish(self, request: Request, asked: requests.Finish) -> dict[str, Any]:
        attempt = self._attempt(request)
        with log_writer_of(attempt).about_to_end(has_failed=bool(asked.error)):
            if asked.error and asked.reply is None and asked.stopped is None and not attempt.finished:
                log_writer_of(attempt).abandon(asked.error)
            else:
                attempt.finish(asked.reply, asked.stopped, error=asked.error)
        attempt.close()
        return {"id": attempt.id, "open": False}

    def _audit(self, request: Request, asked: requests.Auditing) -> Response:
        report = self._attempt(request).audit(strict=asked.strict)
        return Response(report.model_dump_json(), headers=_PRIVATE, media_type="application/json")

    def _parcel(self, request: Request, asked: requests.Packing) -> Response:
        attempt = self._attempt(request)
        log_writer_of(attempt).current()
        file = tempfile.SpooledTemporaryFile(MEGABYTE)  # noqa: SIM115 - the reply closes it
        write_parcel(self._manager.home, [attempt.id], file, environments=asked.environment)
        headers = _PRIVATE | {"Content-Length": str(file.tell())}
        return StreamingResponse(_chunks(file), headers=headers, media_type="application/zip")

    def _loaded_env(self, name: str) -> LoadedEnvironment:
        if name not in self._loaded_envs:
            raise NotFound(
                f"This server has no environment {show(name)}. {suggestion(name, self._loaded_envs, 'It has')}"
            )
        return self._loaded_envs[name]

    def _row(self, request: Request) -> AttemptRow:
        row = self._manager.home.attempts.with_id(request.path_params["id"])
        if row is None or row.environment not in self._loaded_envs:
            raise NotFound("This server has no such attempt. Give its whole id.")
        return row

    def _attempt(self, request: Request) -> Attempt:
        return self._manager.attempt_at(self._row(request))

    def _options(self, asked: requests.Opening, owner: str | None = None) -> AttemptOptions:
        if {"owner", "run"} & asked.labels.keys():
            raise EvalEnvError("Give owner and run beside labels, not among them.")
        named = {name: value for name, value in (("owner", asked.owner or owner), ("run", asked.run)) if value}
        ttl = asked.ttl or self._auth.limits.ttl or _DEFAULT_TTL
        return AttemptOptions(self._manager.home, ttl, by_hand=not asked.all_messages, labels=named | asked.labels)

    def _introduced(self, request: Request, attempt: Attempt) -> dict[str, Any]:
        url = self._public_url or str(request.base_url).rstrip("/")
        return {
            "id": attempt.id,
            "token": attempt.token,
            "task": attempt.task,
            "policy": attempt.policy,
            "url": url,
            "mcp_url": f"{url}/mcp",
            "sse_url": f"{url}/sse",
            "tools_url": f"{url}/attempts/{attempt.id}/tools",
            "expires": _moment(AttemptView(attempt).row.expires),
            "instance": self._auth.visits.instance,
        }


def _summary(row: AttemptRow, calls: int) -> dict[str, Any]:
    labels = json.loads(row.labels)
    return {
        "id": row.id,
        "environment": row.environment,
        "case": row.case_id,
        "open": row.finished is None,
        "calls": calls,
        "created": _moment(row.created),
        "parent": row.parent,
        "expires": _moment(row.expires),
        "owner": labels.pop("owner", None),
        "run": labels.pop("run", None),
        "labels": labels,
    }


def _moment(seconds: float | None) -> str | None:
    # A ttl given on the command line may reach past the calendar's end.
    return None if seconds is None else f"{datetime.fromtimestamp(min(seconds, 1e11), UTC):%Y-%m-%dT%H:%M:%SZ}"


def _hashed(token: str) -> bytes:
    """So that comparing takes the same time whatever the length."""
    return hashlib.sha256(token.encode()).digest()


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(MEGABYTE):
            yield chunk
