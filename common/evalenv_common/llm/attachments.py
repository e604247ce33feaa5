"""Images and PDFs that go to a model with a message."""

import re
from dataclasses import dataclass, field

PDF = "application/pdf"
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF(?s:....)WEBP",
    PDF: rb"%PDF-\d",
}
MEDIA_TYPES = tuple(_SIGNATURES)


@dataclass(frozen=True)
class Attachment:
    """An image or a PDF, with the words that introduce it to the model."""

    label: str
    media_type: str
    content: bytes = field(repr=False)


def attachment_of(label: str, content: bytes) -> Attachment | None:
    """None for any other content. A name or a stated type may be wrong, and providers check the bytes."""
    kind = next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, content)), None)
    return Attachment(label, kind, content) if kind else None
