"""The Python backend: an author's own class, with a process for each attempt.

`guest`, `functions` and `state` run in those processes, under the author's interpreter. They import only the standard
library and `mcp_evalenv.errors`, and pydantic once a schema is to be made from a signature.
"""
