"""Which images and PDFs a judge is sent: those that its template names, and those of the attempt."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from evalenv_common.llm.attachments import PDF, Attachment, attachment_of
from evalenv_common.text import printable
from evalenv_judge.prompts import FILE_PLACEHOLDER, TemplateError, template_files

# In base64 these stay under Anthropic's 5 MB for an image and 32 MB for a request.
_MEGABYTE = 1024 * 1024
_IMAGE_BYTES, _PDF_BYTES, _ALL_BYTES = 3.5 * _MEGABYTE, 10 * _MEGABYTE, 20 * _MEGABYTE
_MOST_FILES = 20


def with_absolute_paths(template: str, folder: Path) -> str:
    def absolute(found: re.Match[str]) -> str:
        return "{{file:" + str((folder / found["path"]).absolute()) + "}}"

    return FILE_PLACEHOLDER.sub(absolute, template)


def template_attachments(template: str | None, inside: Path | None = None) -> list[Attachment]:
    """Raises `TemplateError`. With `inside`, paths start at that folder and may not leave it."""
    found: list[Attachment] = []
    for name, label in template_files(template or "").items():
        start, path = f"the judge's prompt names {printable(name)}, which", (inside or Path()) / name
        if inside and not path.resolve().is_relative_to(inside.resolve()):
            raise TemplateError(f"{start} is outside the environment's folder\nCopy the file in.")
        try:
            with path.open("rb") as file:
                attachment = attachment_of(label, file.read(_PDF_BYTES + 1))
        except OSError as error:
            raise TemplateError(f"{start} cannot be read: {error.strerror}\nCheck its path.") from None
        if attachment is None:
            raise TemplateError(f"{start} is no image or PDF\nGive a PNG, JPEG, GIF, WebP or PDF file.")
        if limit := _broken_limit(attachment, found):
            raise TemplateError(f"{start} is past the limit of {limit}\nGive a smaller file, or fewer.")
        found.append(attachment)
    return found


def within_limits(own: Sequence[Attachment], of_attempt: Iterable[Attachment]) -> tuple[list[Attachment], list[str]]:
    """What is sent after the template's `own`, and a note on each other file.

    An attempt's file is left out rather than refused, or an agent could escape its judge by writing a large one.
    """
    sent, notes = list(own), []
    for attachment in of_attempt:
        if limit := _broken_limit(attachment, sent):
            notes.append(f"{attachment.label} is not attached, as it is past the limit of {limit}")
        else:
            sent.append(attachment)
    return sent, notes


def _broken_limit(attachment: Attachment, earlier: Sequence[Attachment]) -> str | None:
    size, is_pdf = len(attachment.content), attachment.media_type == PDF
    if size > (most := _PDF_BYTES if is_pdf else _IMAGE_BYTES):
        return f"{most / _MEGABYTE:g} MB for {'a PDF' if is_pdf else 'an image'}"
    if len(earlier) == _MOST_FILES or size + sum(len(other.content) for other in earlier) > _ALL_BYTES:
        return f"{_MOST_FILES} files and {_ALL_BYTES // _MEGABYTE} MB in all"
    return None
