"""Pages as one blob. The first byte names the encoding, so that a later one can stand beside this."""

import struct
import zlib

from mcp_evalenv.engine.overlay import PAGE_SIZE, Pages, Template

_DEFLATED = b"z"


def pack_pages(pages: Pages) -> bytes:
    numbers = struct.pack(f"<{len(pages)}I", *pages)
    return _DEFLATED + zlib.compress(b"".join([numbers, *pages.values()]), 1)


def unpack_pages(blob: bytes) -> Pages:
    """Raises `ValueError` if the blob is damaged."""
    try:
        data = zlib.decompress(blob[1:])
    except zlib.error as error:
        raise ValueError(f"damaged pages: {error}") from None
    count, rest = divmod(len(data), PAGE_SIZE + 4)
    if rest or blob[:1] != _DEFLATED:
        raise ValueError("damaged pages")
    starts = range(4 * count, len(data), PAGE_SIZE)
    numbers = struct.unpack_from(f"<{count}I", data)
    return {number: data[start : start + PAGE_SIZE] for number, start in zip(numbers, starts, strict=True)}


def against_template(pages: Pages, template: Template) -> Pages:
    """Each page XOR the template's, which is mostly zeros and so packs fast and small. Done twice, it is undone."""
    return {
        number: (_bits(page) ^ _bits(template[number * PAGE_SIZE : (number + 1) * PAGE_SIZE])).to_bytes(
            PAGE_SIZE, "little"
        )
        for number, page in pages.items()
    }


def _bits(page: bytes) -> int:
    return int.from_bytes(page, "little")
