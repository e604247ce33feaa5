"""SQLite on a copy-on-write overlay of an immutable template.

A `Catalog` is a template with its entities. A `World` is one case's start on it, a `History` is one attempt's
writes on that, and a `Transaction` adds one. Hold `guard.ENGINE_LOCK` while using any of them.
"""
