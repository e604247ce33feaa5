"""More tokens for an attempt. The first cannot be shown again, and its holder must not be locked out."""

import re
import time

from mcp_evalenv.store.attempts import AttemptRow, AttemptTable, new_token, token_hash

_TOKEN = re.compile(rb"(?=(evt_[\w-]{32}))")


class AttemptsWithFurtherTokens(AttemptTable):
    def issue_token(self, attempt: str) -> str:
        """It opens what the first one opens, for as long as that does."""
        token = new_token()
        self._store.rows("insert into further_tokens values (?, ?)", [token_hash(token), attempt])
        return token

    def opened_by(self, token: str) -> AttemptRow | None:
        if row := super().opened_by(token):
            return row
        sql = (
            "select id from further_tokens join attempts on id = attempt "
            "where hash = ? and token_hash is not null and (expires is null or expires > ?)"
        )
        found = self._store.existing_rows(sql, [token_hash(token), time.time()])
        return self.find(found[0][0]) if found else None

    def tokens_in(self, attempt: str, data: bytes) -> set[str]:
        """Those of an unfinished attempt's tokens that stand in the data, expired or not."""
        sql = "select token_hash from attempts where id = ?1 union select hash from further_tokens where attempt = ?1"
        hashes = {digest for (digest,) in self._store.existing_rows(sql, [attempt])}
        candidates = {match[1].decode() for match in _TOKEN.finditer(data)}
        return {token for token in candidates if token_hash(token) in hashes}
