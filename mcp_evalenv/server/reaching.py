"""What this package's own clients of a remote server share: how they connect, and how they word a failure."""

import ssl
from typing import Any
from urllib.parse import urlsplit

import httpx2

from evalenv_common.text import printable
from mcp_evalenv.errors import EvalEnvError
from mcp_evalenv.server.addresses import is_loopback

RETRY_PAUSES = (0.1, 0.4, 1.5)
_LONGEST_WAIT = 60
_LONGEST_MESSAGE = 500
# The server runs one call at a time, so a reply may wait behind others' slow tools.
_TIMEOUT = httpx2.Timeout(120, connect=5)


class Unanswered(EvalEnvError):
    """The server gave no usable reply. The message follows its name, as in "the server at URL …"."""

    def __init__(self, message: str, status: int | None = None, wait: float = 0, maybe_done: bool = False) -> None:
        super().__init__(message)
        self.status, self.wait, self.maybe_done = status, wait, maybe_done
        self.may_pass = status in (None, 429, 502, 503, 504)

    @classmethod
    def from_error(cls, error: httpx2.HTTPError) -> "Unanswered":
        cause = str(error) or type(error).__name__
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            failure = cls(f"has a certificate that is not trusted ({cause}). SSL_CERT_FILE names those to trust")
            failure.may_pass = False
            return failure
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
            return cls(f"cannot be reached ({cause})")
        return cls(f"did not answer ({cause})", maybe_done=True)

    @classmethod
    def from_response(cls, response: httpx2.Response) -> "Unanswered":
        status, wait = response.status_code, response.headers.get("retry-after", "")
        try:
            said = str(response.json()["error"]["message"])
        except (ValueError, KeyError, TypeError):
            said = "this is no reply of mcp-evalenv's. Check the URL, and any proxy on the way"
        message = f"answered {status}: {printable(said[:_LONGEST_MESSAGE]).rstrip('.')}"
        return cls(message, status, min(float(wait), _LONGEST_WAIT) if wait.isdecimal() else 0, status >= 500)


def client_settings(url: str, token: str) -> dict[str, Any]:
    """Redirects are not followed, so the token goes to this URL alone."""
    try:
        verify = httpx2.create_ssl_context() if url.startswith("https") else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    except OSError as error:
        raise EvalEnvError(f"cannot read the certificates that SSL_CERT_FILE names: {error.strerror}") from None
    return {
        "base_url": url,
        "headers": {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        "verify": verify,
        "timeout": _TIMEOUT,
        "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        # A proxy that the environment names has a loopback of its own.
        "trust_env": not is_loopback(urlsplit(url).hostname or ""),
    }
