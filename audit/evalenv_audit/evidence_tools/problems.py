"""Why a tool has no answer."""

from evalenv_common.json import dump_json

_LONGEST_MESSAGE = 1500


class NoAnswer(Exception):
    """`kind` is `invalid` for a wrong use, and `fault` where the failure is ours."""

    def __init__(self, code: str, message: str, mend: str = "", kind: str = "invalid") -> None:
        cause = message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]}…"
        self.code, self.kind, self.message = code, kind, f"{cause}\n{mend[:_LONGEST_MESSAGE]}".strip()

    @property
    def text(self) -> str:
        """In the form of an attempt's errors over MCP."""
        text = dump_json({"error": {"kind": self.kind, "code": self.code, "message": self.message}})
        return text.encode(errors="replace").decode()
