"""Sets other people's text apart from our own in a prompt."""

from hashlib import sha256

_MARK_LENGTH = 16


def encodable(text: str) -> str:
    """Half of a surrogate pair can be neither sent nor stored."""
    return text.encode("utf-8", "backslashreplace").decode()


def quote(label: str, text: str) -> str:
    """The tags carry a digest of the text, so the text cannot hold the tag that closes it."""
    text = encodable(text)
    tag = f"{label}-{sha256(text.encode()).hexdigest()[:_MARK_LENGTH]}"
    return f"<{tag}>\n{text}\n</{tag}>"
