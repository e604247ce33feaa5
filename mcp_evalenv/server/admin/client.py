"""An operator's connection to a server's /admin routes."""

import asyncio
import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

import httpx2

from mcp_evalenv.server.reaching import RETRY_PAUSES, Unanswered


class AdminClient:
    """Sends requests to a server's /admin routes."""

    def __init__(self, url: str, http: httpx2.AsyncClient) -> None:
        self.url, self._http = url, http

    async def ask(
        self,
        path: str,
        body: Any = None,
        *,
        token: str | None = None,
        into: IO[bytes] | None = None,
        pauses: Sequence[float] = RETRY_PAUSES,
    ) -> Any:
        """POST the body, or GET without one. All tries share a key, so nothing is done twice. Raises `Unanswered`."""
        headers = {"Idempotency-Key": secrets.token_hex(16)} | ({"Authorization": f"Bearer {token}"} if token else {})
        content = None if body is None else json.dumps(body, default=str)
        for pause in pauses:
            try:
                return await self._try(path, content, headers, into)
            except Unanswered as failure:
                if not failure.may_pass:
                    raise
                await asyncio.sleep(max(pause, failure.wait))
        return await self._try(path, content, headers, into)

    def told(self, failure: Exception | str) -> str:
        return f"the server at {self.url} {failure}"

    async def _try(self, path: str, content: str | None, headers: dict[str, str], into: IO[bytes] | None) -> Any:
        try:
            async with self._http.stream("POST" if content else "GET", path, content=content, headers=headers) as reply:
                if into and reply.is_success:
                    into.seek(0)
                    into.truncate()
                    async for chunk in reply.aiter_bytes():
                        into.write(chunk)
                    return None
                await reply.aread()
        except httpx2.HTTPError as error:
            raise Unanswered.from_error(error) from None
        with suppress(ValueError):
            if reply.is_success and isinstance(document := reply.json(), dict):
                return document
        raise Unanswered.from_response(reply)
