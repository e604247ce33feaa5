"""Files are handed over to be saved, and never shown: they are an agent's or an author's, and may hold a script."""

import re
from pathlib import PurePosixPath
from urllib.parse import quote

BYTES = "application/octet-stream"


def attachment_headers(path: str) -> dict[str, str]:
    name = "".join(filter(str.isprintable, PurePosixPath(path.replace("\\", "/")).name)) or "file"
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    return {
        "Content-Disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}",
        "Content-Security-Policy": "default-src 'none'; sandbox",
    }
