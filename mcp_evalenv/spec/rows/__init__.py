"""Rows for an entity, written in place or kept in a file."""

from mcp_evalenv.spec.rows.row_file import RowFile
from mcp_evalenv.spec.rows.source import RowSource, row_source

__all__ = ["RowFile", "RowSource", "row_source"]
